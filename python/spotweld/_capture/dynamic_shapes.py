"""`dynamic_shapes`, in the notation of torch.export: which sizes of a captured function's arguments may change."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

import sympy
import torch
from torch.export import Dim

from spotweld._base.errors import GuardError
from spotweld._calling import binding, containers
from spotweld._calling.trees import Kind, Tree
from spotweld._torch.patches.shapes import DimHint


@dataclasses.dataclass(frozen=True)
class Dimension:
    """scale*root + offset, where all dimensions that name the same root share its value."""

    root: object
    name: str | None  # The user's.
    lowest: int
    highest: int | None
    scale: int = 1
    offset: int = 0
    must_vary: bool = True  # A function that works for only one value of it is an error.
    is_exported: bool = False  # Its range is from torch.export, which has not tried the sizes 0 and 1.


@dataclasses.dataclass(frozen=True)
class Hints:
    """Sizes to trace for, in place of those that the arguments have."""

    values: Mapping[object, int]  # By the root.
    fixed: Container[object] = ()  # The roots that are constants in the trace.
    takes_shortcuts: bool = True  # If not, operators ask whether sizes are 0 or 1.


Marks = Mapping[int | None, Dimension]  # By the number of a tensor's dimension. None stands for an integer itself.


class MarksByName(dict[str, Marks]):
    """By the name of a tensor or an integer among the arguments."""


def where(name: str, dim: int | None) -> str:
    return f"argument {name!r}" if dim is None else f"dimension {dim} of {name!r}"


def size_of(value: Any, dim: int | None) -> int:
    return value if dim is None else value.shape[dim]  # type: ignore[no-any-return]


def _note(items: list[Any], item: Any) -> Tree:
    items.append(item)
    return Tree(Kind.TENSOR)


def by_name(signature: inspect.Signature, arguments: Sequence[Any]) -> list[tuple[str, Any]]:
    """All that is no container among the arguments."""
    parts = _parts(signature, arguments)
    return [
        (leaf, item) for tree, name, items in parts for (leaf, _), item in zip(tree.leaves(name), items, strict=True)
    ]


def _parts(signature: inspect.Signature, arguments: Sequence[Any]) -> Iterator[tuple[Tree, str, list[Any]]]:
    """For each parameter: how it nests, its name, and all that is no container in it."""
    for name, value in zip(binding.names_of(signature), arguments, strict=True):
        items: list[Any] = []
        yield containers.describe(value, functools.partial(_note, items), is_argument=True), name, items


def _bound(limit: Any) -> int | None:
    return int(limit) if isinstance(limit, int | sympy.Integer) else None


def _dimension(entry: Any, size: int, place: str) -> Dimension | None:
    if isinstance(entry, DimHint):
        kind = entry.type.name
        return None if kind == "STATIC" else Dimension(place, None, entry.min or 0, entry.max, must_vary=kind != "AUTO")
    fixed = getattr(entry, "value", None) if isinstance(entry, Dim) else entry
    if type(fixed) is int and fixed != size:
        raise ValueError(f"dynamic_shapes gives {place} the size {fixed}, but it is {size}")
    if entry is None or type(fixed) is int:
        return None
    if not isinstance(entry, Dim):
        raise TypeError(f"dynamic_shapes marks {place} with {entry!r}; use a torch.export.Dim, an int or None")
    root, derive = getattr(entry, "root", entry), getattr(entry, "fn", lambda x: x)
    return Dimension(
        (root.__name__,), entry.__name__, int(root.min), _bound(root.max), int(derive(1) - derive(0)), int(derive(0))
    )


def _marks(spec: Any, value: Any, name: str) -> Marks:
    entries: dict[int | None, Any] = {}
    if type(value) is int and not isinstance(spec, Mapping | list | tuple):
        entries[None] = spec
    elif not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        raise ValueError(f"dynamic_shapes has {spec!r} for {name!r}, which is no dense tensor; use None")
    elif isinstance(spec, Mapping):
        for dim, entry in spec.items():
            if type(dim) is not int or not -value.dim() <= dim < value.dim():
                raise ValueError(f"dynamic_shapes marks dimension {dim!r} of {name!r}, which has {value.dim()}")
            entries[dim % value.dim()] = entry
    elif isinstance(spec, list | tuple) and len(spec) == value.dim():
        entries = dict(enumerate(spec))
    else:
        raise ValueError(
            f"dynamic_shapes has {spec!r} for {name!r}; use None, a dict by dimension, or {value.dim()} entries"
        )
    found = {dim: _dimension(entry, size_of(value, dim), where(name, dim)) for dim, entry in entries.items()}
    return {dim: dimension for dim, dimension in found.items() if dimension is not None}


def _leaf_specs(tree: Tree, spec: Any, name: str) -> Iterator[Any]:
    if tree.is_leaf or tree.is_array:
        yield spec
        return
    specs: Sequence[Any]
    if spec is None:
        specs = [None] * len(tree.children)
    elif isinstance(spec, Mapping) and tree.keys and set(spec) <= set(tree.keys):
        specs = [spec.get(key) for key in tree.keys]
    elif isinstance(spec, list | tuple) and len(spec) == len(tree.children):
        specs = spec
    else:
        wanted = f"the keys {list(tree.keys)}" if tree.keys else f"{len(tree.children)} items"
        raise ValueError(f"dynamic_shapes has {spec!r} for {name or '**kwargs'!r}, which has {wanted}")
    for child, own, child_name in zip(tree.children, specs, tree.child_names(name), strict=True):
        yield from _leaf_specs(child, own, child_name)


def _by_parameter(spec: Any, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A sequence follows the arguments as they were given, or else the parameters that they went to."""
    given = signature.bind(*args, **kwargs).arguments
    if isinstance(spec, list | tuple):
        if len(spec) == len(args) + len(kwargs) and not (len(spec) == len(given) == 1 and _nests(spec[0], args, given)):
            ordered = [name for name in signature.parameters if name in kwargs]
            names = [*ordered, *(name for name in kwargs if name not in ordered)]
            return signature.bind(*spec[: len(args)], **dict(zip(names, spec[len(args) :], strict=True))).arguments
        if len(spec) != len(given):
            raise ValueError(f"dynamic_shapes has {len(spec)} entries for {len(args) + len(kwargs)} arguments")
        return dict(zip(given, spec, strict=True))
    if not isinstance(spec, Mapping):
        raise TypeError(f"dynamic_shapes must be a dict by argument name or a tuple, not a {type(spec).__name__}")
    found = {name: own for name, own in spec.items() if name in signature.parameters}
    others = {name: own for name, own in spec.items() if name not in found}
    if unknown := [name for name in others if name not in kwargs]:
        raise ValueError(f"dynamic_shapes names {unknown}, but the arguments are {list(given)}")
    rest = (name for name, p in signature.parameters.items() if p.kind is Parameter.VAR_KEYWORD)
    return found | {name: others for name in rest if others}


def _nests(spec: Any, args: Sequence[Any], given: Mapping[str, Any]) -> bool:
    """Whether the one entry is for `*args` as a whole, which holds one tensor, and not for that tensor."""
    (value,) = given.values()
    packed = len(args) == 1 and value is not args[0] and isinstance(args[0], torch.Tensor)
    return packed and isinstance(spec, list | tuple) and len(spec) == 1 and isinstance(spec[0], Mapping | list | tuple)


class DynamicShapes:
    def __init__(
        self,
        spec: Any,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.marks = spec if isinstance(spec, MarksByName) else MarksByName()
        if spec is None:
            return
        arguments = binding.bind(signature, args, kwargs)
        if hasattr(spec, "dynamic_shapes"):  # A ShapesCollection, or AdditionalInputs.
            spec = spec.dynamic_shapes(function, args, kwargs)
        if spec is not self.marks:
            self._read(_by_parameter(spec, signature, args, kwargs), signature, arguments)
        self._check_roots()
        try:
            self.solve(dict(by_name(signature, arguments)))
        except GuardError as error:
            raise ValueError(f"the examples do not fit dynamic_shapes: {str(error).splitlines()[0]}") from None

    def _read(self, specs: Mapping[str, Any], signature: inspect.Signature, arguments: Sequence[Any]) -> None:
        for parameter, (tree, name, items) in zip(signature.parameters, _parts(signature, arguments), strict=True):
            for (leaf, _), own, item in zip(
                tree.leaves(name), _leaf_specs(tree, specs.get(parameter), name), items, strict=True
            ):
                if own is not None and (marks := _marks(own, item, leaf)):
                    self.marks[leaf] = marks

    def _check_roots(self) -> None:
        dimensions = [dimension for marks in self.marks.values() for dimension in marks.values()]
        for a, b in itertools.combinations(dimensions, 2):
            if a.root == b.root and (a.lowest, a.highest) != (b.lowest, b.highest):
                raise ValueError(f"dynamic_shapes has two different Dims for {a.name!r}")

    def solve(self, arguments: Mapping[str, Any]) -> dict[object, int]:
        """The value of each root, for the marked arguments by name. Raises GuardError if they break a mark."""
        found: dict[object, tuple[int, str]] = {}
        for name, marks in self.marks.items():
            value = arguments[name]
            for dim, mark in marks.items():
                root, rest = divmod(size_of(value, dim) - mark.offset, mark.scale)
                first, source = found.setdefault(mark.root, (root, where(name, dim)))
                if first != root:
                    demand = f"{first * mark.scale + mark.offset}, to match {source}"
                elif rest or root < mark.lowest or (mark.highest is not None and root > mark.highest):
                    low, high = (x if x is None else x * mark.scale + mark.offset for x in (mark.lowest, mark.highest))
                    demand = f"at least {low}" if high is None else f"between {low} and {high}"
                    demand += f", in steps of {mark.scale}" * (mark.scale != 1)
                else:
                    continue
                given = f"is {value}, but it" if dim is None else f"has shape {list(value.shape)}, but dimension {dim}"
                label = f" ({mark.name})" if mark.name else ""
                raise GuardError(
                    f"argument {name!r} {given}{label} must be {demand}.\nCapture it again with other dynamic_shapes."
                )
        return {root: value for root, (value, _) in found.items()}
