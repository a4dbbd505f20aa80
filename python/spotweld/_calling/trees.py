"""How arguments and results nest. It needs no PyTorch, because loaded programs use it too."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from spotweld import _core

MAX_DEPTH = 64


class Kind(enum.Enum):
    """In the order of python/bindings/tree.h."""

    TENSOR = 0
    NUMBER = 1
    CONSTANT = 2
    TUPLE = 3
    LIST = 4
    DICT = 5
    OTHER = 6


class Style(enum.Enum):
    """How a container's children are reached."""

    POSITIONS = "positions"
    KEYS = "keys"
    ATTRIBUTES = "attributes"


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    kind: Kind
    types: tuple[type, ...] = ()  # The object has exactly one of these, if there are any.
    children: tuple["Tree", ...] = ()
    style: Style = Style.POSITIONS
    keys: tuple[Any, ...] = ()  # One for each child, unless the style is POSITIONS.
    ordered: bool = True  # Whether a DICT's keys must come in this order.
    value: Any = None  # Of a CONSTANT, or of a NUMBER that must keep it. For a registered container, its context.
    by_identity: bool = False  # Whether an equal object will not do for the CONSTANT.
    split: Callable[[Any], Sequence[Any] | None] | None = None  # Gives an OTHER's children, or None if its keys differ.
    make: Callable[[list[Any]], Any] | None = None
    family: str = ""  # Of an OTHER, for a saved file: "sequence", "named tuple", "record", "mapping"...
    probes: tuple[tuple[Callable[[Any], object], object], ...] = ()  # Functions of a leaf, and what they must return.

    @property
    def is_leaf(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.NUMBER)

    @property
    def is_array(self) -> bool:
        """A NumPy array. Its one child is a tensor, which takes its name, and its place in a saved file."""
        return self.family == "array"

    def child_names(self, name: str) -> list[str]:
        if self.is_array:
            return [name]
        if self.style is Style.POSITIONS:
            return [f"{name}[{position}]" for position in range(len(self.children))]
        if self.style is Style.ATTRIBUTES or not name:
            return [f"{name}.{key}" if name else str(key) for key in self.keys]
        return [f"{name}[{key!r}]" for key in self.keys]

    def leaves(self, name: str) -> Iterator[tuple[str, "Tree"]]:
        if self.is_leaf:
            yield name, self
        for child_name, child in zip(self.child_names(name), self.children, strict=True):
            yield from child.leaves(child_name)

    def arrays(self, name: str) -> Iterator[str]:
        if self.is_array:
            yield name
        for child_name, child in zip(self.child_names(name), self.children, strict=True):
            yield from child.arrays(child_name)

    def map_leaves(self, function: Callable[["Tree"], "Tree"]) -> "Tree":
        if self.is_leaf:
            return function(self)
        return dataclasses.replace(self, children=tuple(child.map_leaves(function) for child in self.children))

    def flatten(self, value: object) -> list[Any] | None:
        """None if it is nested otherwise, or a constant differs."""
        return _core.Tree(self).flatten(value)

    def build(self, leaves: Sequence[Any]) -> Any:
        return _core.Tree(self).build(leaves)


def constant(value: object) -> Tree:
    """An object that may change, or that cannot be compared, must be the very same."""
    comparable = (type(value).__hash__ is not None and not hasattr(value, "__dict__")) or isinstance(value, slice)
    return Tree(Kind.CONSTANT, value=value, by_identity=not comparable)


def sequence(cls: type, children: Sequence[Tree], make: Callable[[list[Any]], Any] | None = None) -> Tree:
    kind = Kind.TUPLE if cls is tuple else Kind.LIST if cls is list else Kind.OTHER
    return Tree(kind, (cls,), tuple(children), split=tuple, make=make or cls, family="sequence")


def named_tuple(cls: Any, children: Sequence[Tree]) -> Tree:
    tree = sequence(cls, children, cls._make)
    return dataclasses.replace(tree, style=Style.ATTRIBUTES, keys=tuple(cls._fields), family="named tuple")


def attribute_names(value: object) -> tuple[str, ...]:
    if hasattr(value, "__dict__"):
        return tuple(vars(value))
    return tuple(field.name for field in dataclasses.fields(value))  # type: ignore[arg-type]


def record(cls: type, keys: Sequence[str], children: Sequence[Tree]) -> Tree:
    """An object that is its attributes, such as a dataclass. Building one runs none of its code."""
    names = set(keys)

    def split(value: object) -> list[Any] | None:
        return [getattr(value, key) for key in keys] if set(attribute_names(value)) == names else None

    def make(items: list[Any]) -> Any:
        made: Any = object.__new__(cls)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(made, key, item)
        return made

    return Tree(
        Kind.OTHER, (cls,), tuple(children), Style.ATTRIBUTES, tuple(keys), split=split, make=make, family="record"
    )


def mapping(cls: type, keys: Sequence[Any], children: Sequence[Tree]) -> Tree:
    """A UserDict, such as a tokenizer's result. One that is built has only the items, and no other attribute."""

    def split(value: Any) -> list[Any] | None:
        return list(value.data.values()) if list(value.data) == list(keys) else None

    def make(items: list[Any]) -> Any:
        made: Any = object.__new__(cls)
        vars(made)["data"] = dict(zip(keys, items, strict=True))
        return made

    return Tree(Kind.OTHER, (cls,), tuple(children), Style.KEYS, tuple(keys), split=split, make=make, family="mapping")


class Pair(NamedTuple):
    name: str
    tree: Tree
    value: Any


class Mismatch(Exception):
    """Worded to follow the argument's name."""

    def __init__(self, name: str, given: str, expected: str) -> None:
        super().__init__(f"argument {name!r} {given}, but the program was captured for {expected}")


def _brief(value: object) -> str:
    text = repr(value) if type(value).__repr__ is not object.__repr__ and not hasattr(value, "shape") else ""
    return text if 0 < len(text) <= 80 and "\n" not in text else f"a {type(value).__name__}"


def pair_leaves(tree: Tree, value: Any, name: str) -> Iterator[Pair]:
    """Each leaf with what `value` has in its place, whatever the order of a dict's keys. Raises Mismatch."""
    if tree.kind is Kind.CONSTANT or (tree.kind is Kind.NUMBER and tree.value is not None):
        if tree.flatten(value) is None:
            given, expected = _brief(value), _brief(tree.value)
            raise Mismatch(name, f"is {given}", expected if given != expected else "another one")
        if tree.kind is Kind.CONSTANT:
            return
    if tree.kind is Kind.TENSOR:
        yield Pair(name, tree, value)
        return
    if tree.types and type(value) not in tree.types:
        raise Mismatch(name, f"is of type {type(value).__name__}", f"type {tree.types[0].__name__}")
    if tree.kind is Kind.NUMBER:
        yield Pair(name, tree, value)
        return
    items: Sequence[Any] | None
    if tree.kind is Kind.DICT:
        if set(value) != set(tree.keys):
            raise Mismatch(name or "**kwargs", f"has the keys {list(value)}", str(list(tree.keys)))
        items = [value[key] for key in tree.keys]
    else:
        assert tree.split is not None
        items = tree.split(value)
    if items is None and tree.family == "sparse":
        layout, shape, is_coalesced = tree.value
        raise Mismatch(name, "has another form", f"{'a coalesced' if is_coalesced else 'a'} {layout} matrix {[*shape]}")
    if items is None and tree.is_array:
        raise Mismatch(name, f"has dtype {value.dtype}", "another")
    if items is None:
        raise Mismatch(name, "has other fields", str(list(tree.keys)))
    if len(items) != len(tree.children):
        raise Mismatch(name, f"has length {len(items)}", f"length {len(tree.children)}")
    for child_name, child, item in zip(tree.child_names(name), tree.children, items, strict=True):
        yield from pair_leaves(child, item, child_name)
