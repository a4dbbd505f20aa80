"""Reads and writes at positions that only the data knows, such as a loop's counter, as gathers and scatters.

`x[i]` and `x[i : i + 4]` are views at an unknown offset, so they are read as copies.
"""

from typing import Any

import torch

from spotweld._importer.builder import Builder
from spotweld._importer.propagation import Results
from spotweld._importer.sites import Site
from spotweld._importer.values import NumberValue, TensorValue, Value

aten = torch.ops.aten

# The argument that gives the position.
_READS = {aten.select.int: "index", aten.slice.Tensor: "start"}
_WRITES = {aten.select_scatter.default: "index", aten.slice_scatter.default: "start"}


def is_placed_by_data(site: Site, traced: Any) -> bool:
    name = _READS.get(site.target) or _WRITES.get(site.target)
    if name is None or not all(isinstance(x, TensorValue | NumberValue) for x in site.operands):
        return False
    position = site.arguments[name]
    if not isinstance(position, NumberValue) or position.handle is not None:
        return False
    return name == "index" or (site.arguments["step"] == 1 and type(_length(site, traced)) is int)


def _length(site: Site, traced: Any) -> Any:
    """Of a slice. PyTorch knows it only if it has proved that the slice lies within the tensor."""
    part = site.arguments["src"].traced if site.target in _WRITES else traced
    return part.shape[site.arguments["dim"]] if isinstance(part, torch.Tensor) else None


def gather_or_scatter(builder: Builder, site: Site, traced: Any) -> Value:
    fakes = builder.propagator.fakes
    source = site.arguments["self"]
    axis = site.arguments["dim"] % source.fake.dim()

    def add(target: Any, args: tuple[Any, ...], fake: torch.Tensor, was: Any = None, **kwargs: Any) -> Value:
        results = Results([fake if was is None else was], [fake], [-1])
        return builder.define(Site(target, args, kwargs, site.stack), results)[0]

    sliced = "start" in site.arguments
    first = site.arguments["start" if sliced else "index"]
    lengths = [_length(site, traced)] if sliced else []
    index = fakes.make(torch.int64, lengths, [1] * len(lengths), 0)
    if sliced:
        positions = add(aten.add.Tensor, (add(aten.arange.default, tuple(lengths), index), first), index)
    else:
        positions = add(aten.scalar_tensor.default, (first,), index, dtype=torch.int64)
    indices = [None] * axis + [positions]
    if site.target in _WRITES:
        whole = builder.propagator.fake_for(source.fake, traced)
        return add(aten.index_put.default, (source, indices, site.arguments["src"]), whole, traced)
    shape, strides = list(source.fake.shape), list(source.fake.stride())
    shape[axis : axis + 1] = lengths
    strides[axis : axis + 1] = strides[axis : axis + len(lengths)]
    return add(aten.index.Tensor, (source, indices), fakes.make(source.fake.dtype, shape, strides, 0), traced)
