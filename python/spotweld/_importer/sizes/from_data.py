"""Imports what makes a size depend on data: a number taken from a tensor, a mask, or an operator that eager runs."""

from typing import Any

import torch

from spotweld._base.nests import leaves
from spotweld._core import Size, operator_names
from spotweld._importer.builder import Builder
from spotweld._importer.propagation import Results
from spotweld._importer.sites import NUMBER_CHECKS, Site, locate
from spotweld._importer.sizes.symbols import Sizes, layout_of, symbols_in
from spotweld._importer.values import NumberValue, TensorValue, Value
from spotweld._runtime import host
from spotweld._torch.api import symints
from spotweld._torch.api.tensors import is_mask
from spotweld._torch.patches.shapes import expression

aten = torch.ops.aten
_MEASURED = frozenset(name.removesuffix(".length") for name in operator_names() if name.endswith(".length"))


class _Length(Site):
    """Gives the length of the first result that its operator would give. Only the compiler has such a call."""

    @property
    def name(self) -> str:
        return f"{self.target}.length"


def is_used_as_size(node: torch.fx.Node) -> bool:
    """Whether the node's number, or one computed from it, is a size or an index, or is checked as one."""
    seen, pending = {node}, [node]
    while pending:
        number = pending.pop()
        for user in number.users.keys() - seen:
            if user.target in NUMBER_CHECKS or Site(user.target, user.args, user.kwargs).takes_as_index(number):
                return True
            result = user.meta.get("val")
            if isinstance(result, torch.Tensor) and symbols_in([result]) & symbols_in([number.meta.get("val")]):
                return True
            if isinstance(result, symints.Symbolic):
                seen.add(user)
                pending.append(user)
    return False


def _from_the_start(position: Size, size: Size) -> Size:
    return position + (-position).max(0).min(1) * size


class DataSizes:
    """Each method adds what must run before, or after, one site."""

    def __init__(self, builder: Builder, sizes: Sizes) -> None:
        self._builder = builder
        self._sizes = sizes

    def _settle(self, number: int | torch.SymInt, size: Size, site: Site) -> None:
        """The trace's `number` is `size`. It may have assumed more of it, which is then checked."""
        self._sizes.learn(number, size)
        if (assumed := self._sizes.of(number)) is None:
            return
        lowest, highest = self._sizes.symbols.bounds(expression(number)) if symints.symbols(number) else (None, None)
        margins = [size - assumed, assumed - size]
        margins += [size - lowest] if lowest is not None and lowest > -(2**62) else []
        margins += [-size + highest] if highest is not None and highest < 2**62 else []
        for margin in margins:
            self._builder.graph.require(
                margin, f"a size that depends on data is not {number}", False, *locate(site.stack)
            )

    def read(self, value: Value, number: int | torch.SymInt, site: Site, is_index: bool = False) -> None:
        """`value`, an integer that a kernel or eager gives, is what the trace calls `number`."""
        size = self._sizes.new_for(number)
        self._builder.graph.read_size(value.id, size, is_index, *locate(site.stack))
        self._settle(number, size, site)

    def check(self, site: Site) -> bool:
        """For an assertion on sizes. False if it is on anything else."""
        subject = site.args[0].traced if isinstance(site.args[0], NumberValue) else site.args[0]
        if not isinstance(subject, int | torch.SymInt | torch.SymBool) or (size := self._sizes.of(subject)) is None:
            return False
        margins, message = [size], site.arguments.get("assert_msg", f"{subject} is out of its range")
        if site.target is not aten._assert_scalar.default:
            lowest, highest = site.arguments["min"], site.arguments["max"]
            lowest = 0 if lowest is None and site.target is aten.sym_constrain_range_for_size.default else lowest
            margins = [size - lowest] if lowest is not None else []
            margins += [-size + highest] if highest is not None and highest < 2**62 else []
        for margin in margins:
            self._builder.graph.require(margin, message, False, *locate(site.stack))
        return True

    def prepare(self, site: Site, traced: Any, may_read: bool) -> None:
        """Finds the sizes of the site's result, where they follow from its operands."""
        if may_read and site.name in _MEASURED:
            self._measure(site, leaves(traced)[0])
        if not host.is_native(traced) or not all(isinstance(x, TensorValue) for x in site.operands):
            return
        if site.target in (aten.slice.Tensor, aten.select.int):
            self._place(site, traced)
        elif not may_read:
            return
        elif site.target is aten.nonzero.default:
            self._count(site.args[0], traced.shape[0], site)
        elif site.target is aten.masked_select.default:
            self._count_broadcast(site, traced.shape[0])
        elif site.target is aten.index.Tensor:
            indices = [(dim, index) for dim, index in enumerate(site.args[1]) if index is not None]
            if len(indices) == 1 and is_mask(indices[0][1].fake):
                self._count(indices[0][1], traced.shape[indices[0][0]], site)

    def _measure(self, site: Site, traced: torch.Tensor) -> None:
        """If the compiler refuses, eager runs the operator, and `adopt` finds the size."""
        dim = site.arguments.get("dim") or 0
        if site.arguments.get("output_size") is not None or not symints.symbols(traced.shape[dim]):
            return
        fake = self._builder.propagator.fakes.make(torch.int64, (), (), 0)
        length = self._builder.add_native(
            _Length(site.target, site.args, site.kwargs, site.stack), Results([fake], [fake], [-1])
        )
        if not isinstance(length, str):
            self.read(Value(length[0], None), traced.shape[dim], site)

    def _count(self, mask: Value, number: int | torch.SymInt, site: Site) -> None:
        fake = self._builder.propagator.fakes.make(torch.int64, (), (), 0)
        counting = Site(aten.count_nonzero.default, (mask,), {}, site.stack)
        self.read(self._builder.define(counting, Results([fake], [fake], [-1]))[0], number, site)

    def _count_broadcast(self, site: Site, number: int | torch.SymInt) -> None:
        source, mask = site.args
        shape = torch.broadcast_shapes(source.fake.shape, mask.fake.shape)
        wide = self._builder.propagator.fakes.run(aten.expand.default, (mask.fake, shape), {})
        expanding = Site(aten.expand.default, (mask, list(shape)), {}, site.stack)
        results = self._builder.propagator.results(expanding, [wide])
        self._count(self._builder.define(expanding, results)[0], number, site)

    def _place(self, site: Site, traced: torch.Tensor) -> None:
        """PyTorch gives a new symbol to the offset and the length of a slice whose bounds may count from the end."""
        sizes, arguments = self._sizes, site.arguments
        source = arguments["self"].traced
        numbers = [arguments.get(name) for name in ("index", "start", "end", "step")]
        if source is None or not any(map(sizes.unknown, (*traced.shape, traced.storage_offset()))):
            return
        if not sizes.describes([*layout_of(source), source.storage_offset(), *(x for x in numbers if x is not None)]):
            return
        dim = arguments["dim"]
        extent = sizes[source.shape[dim]]

        def clamped(position: Any, absent: Size) -> Size:
            if position is None or (type(position) is int and abs(position) > 2**61):
                return absent if position is None else extent * (position > 0)
            return _from_the_start(sizes[position], extent).max(0).min(extent)

        if site.target is aten.select.int:
            first = _from_the_start(sizes[arguments["index"]], extent)
        else:
            first, step = clamped(arguments["start"], Size(0)), sizes[arguments["step"]]
            length = ((clamped(arguments["end"], extent) - first).max(0) + step - 1) // step
            self._settle(traced.shape[dim], length, site)
        sizes.learn(traced.storage_offset(), sizes[source.storage_offset()] + first * sizes[source.stride(dim)])

    def adopt(self, value: Value, site: Site) -> Value:
        """Asks a tensor that eager has made for its sizes, so that kernels can go on with it."""
        traced, builder = value.traced, self._builder
        if type(value) is not Value or not host.is_native(traced):
            return value
        for dim, number in enumerate(traced.shape):
            if self._sizes.unknown(number):
                asking = Site(aten.sym_size.int, (value, dim), {}, site.stack)
                self.read(builder.define(asking, Results([number], [number], [-1]))[0], number, site)
        if not self._sizes.describes([*layout_of(traced), traced.storage_offset()]):
            return value
        return builder.define_opaque(Site(_itself, (value,), {}, site.stack), Results([traced], [traced], [-1]))[0]


def _itself(value: object) -> object:
    return value
