"""What each kind of Python object holds, read without running its class's code."""

import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import io
import logging
import operator
import pickle
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from spotweld._base.locations import Author, author_of, author_of_module
from spotweld._calling.routes import Access
from spotweld._capture.state.places import ABSENT
from spotweld._torch.api import sparse
from spotweld._torch.api.dtensors import LOCAL_TENSOR, is_dtensor_type

_ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device))
_SEQUENCES = (list, tuple, collections.deque)
_OPAQUE = (
    *(logging.Logger, io.IOBase, types.FrameType, dataclasses.Field),
    *(threading.Condition, threading.Thread, threading.Barrier),
)
# Their instances hold nothing beyond what this module reads.
_TRANSPARENT = frozenset(
    (
        *(object, dict, set, bytearray, *_SEQUENCES, collections.OrderedDict, collections.defaultdict),
        *(types.SimpleNamespace, types.MethodType, functools.partial),
    )
)
_FIELDS: dict[type, tuple[str, ...]] = {
    types.CellType: ("cell_contents",),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    collections.defaultdict: ("default_factory",),
    slice: ("start", "stop", "step"),
}
_VIEWS = (types.MappingProxyType, *(type(view) for view in (_FIELDS.keys(), _FIELDS.values(), _FIELDS.items())))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
GRADIENT_FIELDS = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """Something that an object holds, and that is neither an attribute nor an item."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object] | None = None
    gives_namespace: bool = False
    is_guarded: bool = True

    def __call__(self, owner: Any) -> Any:
        return self.read(owner)


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _write_elements(target: Any, saved: tuple[Any, ...]) -> None:
    if target.flags.writeable and not target.dtype.hasobject:
        target[...] = sys.modules["numpy"].frombuffer(saved[-1], target.dtype).reshape(target.shape)


def _bit_generator(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)


def _write_random_state(generator: Any, saved: bytes) -> None:
    state = pickle.loads(saved)
    generator.set_state(state) if "gauss" in state else setattr(_bit_generator(generator), "state", state)


def _read_random_state(generator: Any) -> bytes:
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else _bit_generator(generator).state)


ALL_ITEMS = Reading(list, _refill)
CLASS_DICT = Reading(lambda cls: gc.get_referents(vars(cls))[0], gives_namespace=True, is_guarded=False)  # Held.
RANDOM_STATE = Reading(_read_random_state, _write_random_state, is_guarded=False)
_ELEMENTS = Reading(lambda x: (x.dtype.str, x.shape, x.strides, x.tobytes()), _write_elements)
_SPARSE_PARTS = [Reading(functools.partial(sparse.part_of, position)) for position in range(3)]
_READINGS: dict[Any, Reading] = {
    type: CLASS_DICT,
    set: Reading(frozenset, _refill),
    bytearray: Reading(bytes, _refill),
    array.array: Reading(bytes, lambda x, saved: x.__setitem__(slice(None), array.array(x.typecode, saved))),
    threading.local: Reading(vars, gives_namespace=True),
    weakref.ref: Reading(weakref.ref.__call__),
    contextvars.ContextVar: Reading(lambda x: x.get(None), contextvars.ContextVar.set),
    **dict.fromkeys(_VIEWS, Reading(lambda view: gc.get_referents(view)[0])),
}


def is_constant(value: object) -> bool:
    """Whether it cannot change, so that an equal one will do."""
    cls = type(value)
    if cls in _ATOMS:
        return True
    if cls is tuple or cls is torch.Size or cls is frozenset:
        return all(type(item) in _ATOMS for item in value)  # type: ignore[attr-defined]
    return cls.__module__ == "numpy" and issubclass(cls, sys.modules["numpy"].number | sys.modules["numpy"].bool_)


def is_same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float):
        return struct.pack("d", a) == struct.pack("d", b)
    if type(a) is tuple and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return (type(a) is frozenset or (is_constant(a) and is_constant(b))) and bool(a == b)


@dataclasses.dataclass(frozen=True)
class Kind:
    """What the instances of one class hold."""

    author: Author
    fields: tuple[str | Reading, ...]  # Those that any use of an instance may read.
    slots: tuple[str, ...]  # Like attributes, they matter only if code names them.
    is_dict: bool
    is_sequence: bool
    is_pinned: bool  # Another instance may differ in what cannot be read, so it must be the same one.


def is_written_in_python(cls: type) -> bool:
    is_mutable = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_mutable and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def kind_of(cls: type) -> Kind:
    author = author_of_module(cls.__module__)
    if issubclass(cls, torch.Tensor):
        wrapped = [LOCAL_TENSOR] * is_dtensor_type(cls)
        return Kind(author, ("__dict__", *wrapped), (), False, False, False)
    is_internal = author is Author.TRACER and not issubclass(cls, torch.nn.Module | types.ModuleType | type)
    if is_internal or issubclass(cls, _OPAQUE):
        return Kind(author, (), (), False, False, True)
    fields: list[str | Reading] = [name for base in cls.__mro__ for name in _FIELDS.get(base, ())]
    fields += [_READINGS[base] for base in cls.__mro__ if base in _READINGS]
    bases = {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__}
    fields += [_ELEMENTS] * ("numpy.ndarray" in bases)
    fields += [RANDOM_STATE] * bool(bases & {"numpy.RandomState", "numpy.Generator", "numpy.BitGenerator"})
    fields += ["__dict__"] * (cls.__dictoffset__ != 0 and not issubclass(cls, type | threading.local))
    in_python = [base for base in cls.__mro__ if is_written_in_python(base)]
    slots = [name for base in in_python for name, x in vars(base).items() if type(x) is types.MemberDescriptorType]
    is_transparent = cls is not object and all(base in _TRANSPARENT or base in in_python for base in cls.__mro__)
    is_pinned = not (is_transparent or "numpy.ndarray" in bases) or issubclass(cls, enum.Enum)
    if cls is collections.OrderedDict:
        fields = []
    return Kind(author, tuple(fields), tuple(slots), issubclass(cls, dict), issubclass(cls, _SEQUENCES), is_pinned)


def access_to(field: str | Reading) -> Access:
    return Access.CALL if isinstance(field, Reading) else Access.DICT if field == "__dict__" else Access.ATTRIBUTE


def _base_of(value: Any) -> Any:
    return next(base for base in (dict, *_SEQUENCES) if issubclass(type(value), base))


def size_of(value: Any, kind: Kind) -> int:
    """In values, where 64 bytes of an array count as one."""
    if kind.is_dict or kind.is_sequence:
        return 1 + int(_base_of(value).__len__(value))
    if _ELEMENTS in kind.fields:
        return 1 + int(value.nbytes) // 64
    return 1 + len(value) if type(value) is set else 1


def items_of(value: Any, kind: Kind) -> dict[Any, Any]:
    if kind.is_dict:
        items = dict.copy(value) if type(value) is dict else dict(list(dict.items(value)))
        if issubclass(type(value), collections.OrderedDict) and len(items) > 1:
            return {key: items[key] for key in list(collections.OrderedDict.keys(value)) if key in items}
        return items
    return dict(enumerate(list(_base_of(value).__iter__(value)))) if kind.is_sequence else {}


def fields_of(value: Any, kind: Kind) -> dict[str | Reading, Any]:
    """One that is not set is ABSENT."""
    cls, names = type(value), [*kind.fields, *kind.slots]
    if issubclass(cls, torch.Tensor):
        names += ["requires_grad", *GRADIENT_FIELDS] if value.is_leaf and not value.is_inference() else []
        names += _SPARSE_PARTS * (sparse.layout_of(value) is not None)
    elif cls is types.FunctionType:
        is_own = author_of(value.__code__.co_filename) is Author.USER
        names = ["__dict__", "__code__", "__defaults__", "__kwdefaults__"] if is_own else []
    elif cls is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType | type | None):
        names = ["__self__"]
    elif issubclass(cls, type) and not is_written_in_python(value):
        names = []
    fields = dict.fromkeys(names, ABSENT)
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):
            fields[name] = name(value) if isinstance(name, Reading) else object.__getattribute__(value, name)
    return fields


def names_read_by(value: Any) -> list[str]:
    """The attributes that calling an `attrgetter` or a `methodcaller` reads."""
    if type(value) not in (operator.attrgetter, operator.methodcaller):
        return []
    return [name for text in value.__reduce__()[1] if isinstance(text, str) for name in text.split(".")]
