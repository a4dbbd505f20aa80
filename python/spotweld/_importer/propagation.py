"""Finds the sizes and strides of each result.

PyTorch's trace is used as it is while it describes the arguments. Past a corrected stride, or a symbolic size that is
not to stay one, operators run again on fake tensors.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base.nests import leaves
from spotweld._importer.sites import Site
from spotweld._importer.sizes.symbols import Sizes, symbols_in
from spotweld._importer.specialization import Specialization
from spotweld._importer.values import Number, NumberValue, TensorValue, Value, type_of
from spotweld._runtime import host
from spotweld._torch.api import symints
from spotweld._torch.api.fakes import DataDependent, Fakes
from spotweld._torch.api.operators import is_operator
from spotweld._torch.api.tensors import is_mask, storage_id, suggests_channels_last
from spotweld._torch.patches.shapes import example_has_view, expression
from spotweld._torch.strides.results import corrections

aten = torch.ops.aten


@dataclasses.dataclass
class Results:
    traced: list[Any]
    known: list[Any]  # For each: a fake tensor that kernels can read, a number (maybe symbolic), or else None.
    aliases: list[int]  # For each: the position of the operand whose memory it shares, or -1.
    error: str | None = None  # Why eager is going to raise.


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def _is_concrete(traced: object) -> bool:
    return not host.is_native(traced) or all(type(size) is int for size in _geometry(traced))  # type: ignore[arg-type]


def _is_as_traced(tensor: Any, traced: Any) -> bool:
    if (
        not host.is_native(tensor)
        or not host.is_native(traced)
        or (traced.dtype, traced.device) != (tensor.dtype, tensor.device)
    ):
        return False
    return [*map(expression, _geometry(traced))] == [*map(expression, _geometry(tensor))]


def _aliases(results: Sequence[object], operands: Sequence[object]) -> list[int]:
    storages = [storage_id(operand) for operand in operands]
    shared = (storage_id(result) for result in results)
    return [storages.index(storage) if storage is not None and storage in storages else -1 for storage in shared]


class Propagator:
    """With `sizes`, the trace's symbolic sizes stay symbolic. Without, they take the arguments' values."""

    def __init__(self, fakes: Fakes, sizes: Sizes | None, specialization: Specialization) -> None:
        self.fakes = fakes
        self.sizes = sizes
        self._specialization = specialization
        self._symbols: dict[Any, int | float] = {}
        self._substituted: dict[Any, int | None] = {}

    def bind(self, traced: object, given: Any) -> None:
        """Learns the symbols' values from a tensor among the arguments, or from a number that has been guarded."""
        if self.sizes is not None:
            if isinstance(given, Number):
                self.sizes.fix(traced, given)
            return
        pairs: Any = [(traced, given)]
        if isinstance(traced, torch.Tensor) and isinstance(given, torch.Tensor) and not given.is_nested:
            strided = given.layout == torch.strided
            pairs = zip(*((_geometry(t) if strided else t.shape) for t in (traced, given)), strict=False)
        for number, value in pairs:
            if (symbol := symints.as_symbol(number)) is not None:
                self._symbols[symbol] = value

    def substitute(self, number: int | torch.SymInt) -> int | torch.SymInt | None:
        """None if it depends on data that no size holds."""
        if self.sizes is not None:
            return number if self.sizes.of(number) is not None else None
        return symints.substitute(number, self._symbols, self._substituted)

    def spell(self, number: Any) -> Any:
        return number if self.sizes is None or not isinstance(number, torch.SymInt) else self.sizes[number]

    def type_of(self, known: object) -> _core.Type:
        return type_of(known, self.spell)

    def _usable(self, result: Any) -> Any:
        if not host.is_native(result):
            return result if isinstance(result, Number | symints.Symbolic) else None
        return result if self.sizes is None or self.sizes.describes(_geometry(result)) else None

    def _may_stand_for(self, tensor: Any, traced: Any) -> bool:
        """Without `sizes` no symbol may remain, not even one that the trace has found to be a constant."""
        return _is_as_traced(tensor, traced) and (self.sizes is not None or _is_concrete(traced))

    def fake_for(self, given: torch.Tensor, traced: Any = None) -> torch.Tensor:
        """A fake tensor like `given`: `traced` itself, if it is like it."""
        if self._may_stand_for(given, traced):
            return traced  # type: ignore[no-any-return]
        room = given.untyped_storage().nbytes()
        offset = given.storage_offset()
        return self.fakes.make(
            given.dtype, given.shape, given.stride(), offset, room if type(room) is int else 0, given.device
        )

    def own_fake(self, value: TensorValue) -> torch.Tensor:
        return value.fake if self.fakes.owns(value.fake) else self.fake_for(value.fake)

    def examples(self, site: Site, traced: Sequence[Any]) -> dict[Value, Any]:
        """What stands for each operand when the operator runs on fake tensors, or None."""

        def example(value: Value) -> Any:
            if isinstance(value, NumberValue):
                return self._number(site, value, traced)
            return self.own_fake(value) if isinstance(value, TensorValue) else None

        return {operand: example(operand) for operand in site.operands}

    def _number(self, site: Site, number: NumberValue, traced: Sequence[Any]) -> Any:
        """Its value, if the results' layouts may depend on that. For any other the trace's example does as well."""
        if number.handle is None:
            return None
        in_layouts = symbols_in(n for x in traced if host.is_native(x) for n in _geometry(x))
        steers = symints.symbols(number.traced) & in_layouts or (site.may_compile and site.takes_as_index(number))
        example = symints.example(number.traced)
        return self._specialization.value_of(number.handle) if steers or example is None else example

    def results(self, site: Site, traced: list[Any]) -> Results:
        as_traced = all(x.fake is x.traced for x in site.operands if isinstance(x, TensorValue))
        if (as_traced and (self.sizes is not None or all(map(_is_concrete, traced)))) or self._sizes_from_data(site):
            results = Results(
                traced, [self._usable(x) for x in traced], _aliases(traced, [x.traced for x in site.operands])
            )
        else:
            results = self._run_again(site, traced)
        self._correct_strides(site, results)
        if self.sizes is not None and site.target is aten.roll.default:
            self._guard_roll(site)
        return results

    def _sizes_from_data(self, site: Site) -> bool:
        """Running such an operator again would give its result other symbols."""
        if self.sizes is None or torch.Tag.dynamic_output_shape not in getattr(site.target, "tags", ()):
            return False
        indices = [x for x in site.operands[1:] if isinstance(x, TensorValue)]
        return site.target is not aten.index.Tensor or any(is_mask(x.fake) for x in indices)

    def _run_again(self, site: Site, traced: list[Any]) -> Results:
        examples = self.examples(site, traced)
        error = None
        makes_tensors = any(isinstance(x, torch.Tensor) for x in traced)
        if makes_tensors and is_operator(site.target) and all(x is not None for x in examples.values()):
            call = site.replace(examples.__getitem__)
            target = site.target
            try:
                # The trace chose `view` for the strides that it saw. With corrected ones, eager's `reshape` may copy.
                # But on symbolic sizes it also copies where it merely cannot prove a view.
                if target in (aten.view.default, aten._unsafe_view.default):
                    target = aten.view.default if example_has_view(*call.args) else aten.reshape.default
                results = leaves(self.fakes.run(target, call.args, call.kwargs))
                aliases = _aliases(results, list(examples.values()))
                if max(aliases) < 0 and len(results) == len(traced) and all(map(self._may_stand_for, results, traced)):
                    results = traced  # The trace holds again, so what follows need not run again.
                return Results(traced, [self._usable(x) for x in results], aliases)
            except DataDependent:
                pass
            except Exception as raised:
                error = str(raised).partition("\n")[0]
        return Results(
            traced,
            [self._substitute_sizes(x) for x in traced],
            _aliases(traced, [x.traced for x in site.operands]),
            error,
        )

    def _substitute_sizes(self, traced: Any) -> Any:
        if not host.is_native(traced) or self.sizes is not None:
            return self._usable(traced)
        sizes = [size for size in map(self.substitute, _geometry(traced)) if size is not None]
        rank = traced.dim()
        if len(sizes) <= 2 * rank:
            return None
        return self.fakes.make(traced.dtype, sizes[:rank], sizes[rank:-1], sizes[-1], device=traced.device)

    def _correct_strides(self, site: Site, results: Results) -> None:
        if not all(isinstance(x, TensorValue | NumberValue) for x in site.operands):
            return

        def describe(leaf: object) -> object:
            if isinstance(leaf, NumberValue):
                leaf = leaf.traced if leaf.handle is None else self._number(site, leaf, results.traced)
            return self._sample(leaf.fake if isinstance(leaf, TensorValue) else leaf)

        fakes = [x if isinstance(x, torch.Tensor) else None for x in results.known]
        for position, strides in corrections(site.target, site.arguments, fakes, describe):
            fake = results.known[position]
            geometry = fake.shape, strides, fake.storage_offset()
            if results.aliases[position] >= 0 and self.fakes.owns(fake):  # A view must keep its storage.
                results.known[position] = self.fakes.view(fake, *geometry)
            else:
                results.known[position] = self.fakes.make(fake.dtype, *geometry, device=fake.device)

    def _guard_roll(self, site: Site) -> None:
        """Eager keeps the memory format only if both parts of the tensor have elements."""
        source, shifts, dims = site.arguments.values()
        if isinstance(source, TensorValue) and suggests_channels_last(self._sample(source.fake)):
            for shift, dim in zip(shifts, dims, strict=False):
                if isinstance(shift, NumberValue):
                    shift = self._number(site, shift, ())
                if shift is not None and symints.has_example(rest := shift % source.fake.shape[dim]):
                    bool(rest == 0)

    def _sample(self, value: Any) -> Any:
        """With typical values for symbolic sizes, on which the rules for strides can branch freely."""
        if self.sizes is None:
            return value
        if isinstance(value, torch.Tensor) and not _is_concrete(value):
            shape, strides = ([*map(self.sizes.sample, numbers)] for numbers in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        return self.sizes.sample(value) if isinstance(value, torch.SymInt) else value
