"""Turns captured programs into the entries of one file."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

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


def _without_gaps(source: Source) -> Source:
    """An example such as `ids[:, :8]` has room for only so many elements in a row. A dense one has room for any."""
    call, trace = source.call, source.general
    parameters = sequence(list, trace.parameters)
    leaves = parameters.flatten(binding.bind(call.signature, call.args, call.kwargs)) or []
    kept, changed = {layout.position for layout in _addressed(trace)}, False
    for position, (name, x) in enumerate(zip(trace.argument_names, leaves, strict=True)):
        may_change = name in call.shapes.marks and isinstance(x, torch.Tensor) and position not in kept
        if may_change and extent(x.shape, x.stride()) > x.numel() and not may_overlap_itself(x.shape, x.stride()):
            leaves[position], changed = torch.empty_like(x, requires_grad=x.requires_grad), True
    if not changed:
        return source
    args, kwargs = binding.unbind(call.signature, parameters.build(leaves), len(call.args), call.kwargs)
    return dataclasses.replace(source, call=dataclasses.replace(call, args=args, kwargs=kwargs))


def _variants(given: Source, effects: Effects) -> list[Variant]:
    source = _without_gaps(given)
    call = source.call
    examples = call.shapes.solve(dict(by_name(call.signature, binding.bind(call.signature, call.args, call.kwargs))))
    variants = Coverage(source, examples, functools.partial(effects.draft, source)).variants(source is given)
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
