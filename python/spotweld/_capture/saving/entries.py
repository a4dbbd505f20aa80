"""Turns captured programs into the entries of one file."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spotweld._base.errors import CaptureError, UnsupportedError
from spotweld._base.layouts import extent, may_overlap_itself
from spotweld._calling import binding
from spotweld._calling.convention import Convention, write
from spotweld._calling.required_layouts import Addressed
from spotweld._calling.trees import sequence
from spotweld._capture.dynamic_shapes import by_name
from spotweld._capture.saving import settings, writing
from spotweld._capture.saving.addressing import addressed_arguments
from spotweld._capture.saving.coverage import Coverage, Variant
from spotweld._capture.saving.effects import Effects
from spotweld._capture.saving.naming import Tensors
from spotweld._capture.saving.results import common_result, conform
from spotweld._capture.saving.source import Source
from spotweld._capture.trace import Trace, bake
from spotweld._runtime import contents


def _addressed(trace: Trace) -> Iterator[Addressed]:
    return addressed_arguments(trace.module, len(trace.argument_names), trace.needs_strides)


def _leaves(source: Source) -> list[Any]:
    call = source.call
    return sequence(list, source.general.parameters).flatten(binding.bind(call.signature, call.args, call.kwargs)) or []


def _with_gaps(source: Source) -> set[int]:
    """The positions of the dynamic examples, such as `ids[:, :8]`, whose rows have room for only so many elements."""
    named = enumerate(zip(source.general.argument_names, _leaves(source), strict=True))
    dynamic = ((k, x) for k, (name, x) in named if name in source.call.shapes.marks and isinstance(x, torch.Tensor))
    return {
        k for k, x in dynamic if extent(x.shape, x.stride()) > x.numel() and not may_overlap_itself(x.shape, x.stride())
    }


def _with_dense(source: Source, positions: set[int]) -> Source:
    call, leaves = source.call, _leaves(source)
    for k in positions:
        leaves[k] = torch.empty_like(leaves[k], requires_grad=leaves[k].requires_grad)
    arguments = sequence(list, source.general.parameters).build(leaves)
    args, kwargs = binding.unbind(call.signature, arguments, len(call.args), call.kwargs)
    return dataclasses.replace(source, call=dataclasses.replace(call, args=args, kwargs=kwargs))


def _cover(given: Source, effects: Effects) -> list[Variant]:
    """A dense example takes the place of one with gaps, unless some variant depends on its layout."""
    dense = _with_gaps(given) - {layout.position for layout in _addressed(given.general)}
    while True:
        source = _with_dense(given, dense) if dense else given
        call = source.call
        arguments = dict(by_name(call.signature, binding.bind(call.signature, call.args, call.kwargs)))
        coverage = Coverage(source, call.shapes.solve(arguments), functools.partial(effects.draft, source))
        variants = coverage.variants(source is given)
        if dense.isdisjoint(addressed := {x.position for each in variants for x in _addressed(each.draft.trace)}):
            return variants
        dense -= addressed


def _variants(source: Source, effects: Effects) -> list[Variant]:
    variants = _cover(source, effects)
    result = common_result([variant.draft.result for variant in variants])
    for variant in variants:
        if conform(variant.draft, result):
            variant.builder, _ = variant.draft.imported()
    return variants


def _layouts(variants: Sequence[Variant]) -> dict[int, Addressed]:
    """An argument keeps its layout if any variant depends on that. The first has the formulas for its strides."""
    offsets: dict[int, int | None] = {}
    for layout in (layout for variant in variants for layout in _addressed(variant.draft.trace)):
        offsets[layout.position] = layout.offset if layout.offset is not None else offsets.get(layout.position)
    first = variants[0].draft.trace
    layouts = addressed_arguments(first.module, len(first.argument_names), offsets)
    return {layout.position: layout._replace(offset=offsets[layout.position]) for layout in layouts}


def _entry(variants: Sequence[Variant], file: writing.File) -> contents.Entry:
    draft = variants[0].draft
    trace, count = draft.trace, len(draft.trace.argument_names)
    defaults = {position: value for position, value in draft.floats.items() if position >= count}
    fixed, excluded = settings.assumed_floats([variant.draft for variant in variants])
    fixed = fixed.union(*(variant.builder.baked for variant in variants))
    signature, parameters = settings.with_settings(trace, list(defaults.values()))
    parameters = bake(parameters, draft.floats, fixed)
    layouts = _layouts(variants)
    names = [*trace.argument_names, *settings.flat_setting_names(trace)]
    values = [leaf.value for tree in parameters for _, leaf in tree.leaves("")]
    arguments = []
    for k, (name, value) in enumerate(zip(names, values, strict=True)):
        offset = layouts[k].offset if k in layouts else None
        arguments.append(contents.Argument(name, value, defaults.get(k), k in layouts, offset, sorted(excluded[k])))
    return contents.Entry(
        draft.source.name,
        arguments,
        [name for name, _ in draft.result.leaves("" if draft.result.keys else "output")],
        write(Convention(signature, parameters, draft.result, list(layouts.values()))),
        [file.variant(x.builder, x.draft.tensors) for x in variants],
    )


def gather(sources: Sequence[Source]) -> writing.File:
    """The Python state must not change meanwhile."""
    effects = Effects({id(x) for source in sources for x in source.inputs(source.general)})
    entries = []
    for source in sources:
        try:
            entries.append(_variants(source, effects))
        except (CaptureError, UnsupportedError) as error:
            if len(sources) == 1:
                raise
            raise type(error)(f"{error}\nThat is in the entry {source.name!r}.") from None
    drafts = [variant.draft for variants in entries for variant in variants]
    effects.check(drafts)
    file = writing.File(Tensors(drafts), effects.blank)
    file.entries += [_entry(variants, file) for variants in entries]
    return file
