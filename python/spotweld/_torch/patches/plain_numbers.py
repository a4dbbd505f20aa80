"""Makes a trace's symbolic numbers pass for Python's own, in all code but PyTorch's."""

import builtins
import math
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import sympy
import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from spotweld._base.bytecode import is_making_a_message, uses_of
from spotweld._torch.api.symints import example, expression, has_example
from spotweld._torch.patches.patching import is_patching_thread, state
from spotweld._torch.patches.shadows import Shadows

PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# The functions through which Python code takes a number's value.
_CONVERSIONS = re.compile(r"__(bool|float|int|hash)__|number_(attribute|text|hash|r?divmod|compare|is_integer)")


class ReadsData(Exception):
    """A tensor's elements would have left PyTorch."""


def is_pytorchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "spotweld", "sympy", "logging")


def python_is_asking() -> bool:
    """Whether the user's code is converting a symbolic number, as opposed to calling an operator with it."""
    frame = sys._getframe()
    while frame.f_back and is_pytorchs(frame.f_back):
        frame = frame.f_back
    return _CONVERSIONS.fullmatch(frame.f_code.co_name) is not None


class _TypeMeta(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Type:  # A metaclass that was derived from it meanwhile.
            return super().__call__(*args, **kwargs)
        found = type(*args, **kwargs)
        if is_patching_thread():
            found = torch.Tensor if found is FunctionalTensor else PLAIN_TYPES.get(found, found)
        return cls if found is type and sys._getframe(1).f_globals.get("type") is cls else found

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is Type else super().__instancecheck__(value)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type) if cls is Type else super().__subclasscheck__(other)

    def __getitem__(cls, item: Any) -> Any:
        return builtins.type[item]


class Type(type, metaclass=_TypeMeta):
    """Stands for the builtin `type`, the one test of a class that no object can answer for itself."""


def sqrt(x: Any, /) -> Any:
    """Stands for `math.sqrt`, which would take a size's value."""
    return torch.sym_sqrt(torch.sym_float(x)) if isinstance(x, torch.SymInt) and is_patching_thread() else math.sqrt(x)


class PlainNumbers:
    """For one trace."""

    def __init__(self) -> None:
        self.conditions: list[Any] = []  # That the sizes which Python has made text of keep their values.
        self.shadows = Shadows()


def _asker() -> FrameType | None:
    """The frame that has called the caller, unless it is PyTorch's."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") == "abc":
        frame = frame.f_back
    return None if is_pytorchs(frame) else frame


def _value(number: Any) -> Any:
    """With a guard. For a size that is one of our own, so that another size takes a trace and is no error."""
    if isinstance(number, torch.SymInt) and has_example(number):
        state(PlainNumbers).conditions.append(sympy.Eq(expression(number, original=True), example(number)))
        return example(number)
    return number.node.pytype(number)


def _plain_type(number: Any) -> type:
    return next(plain for symbolic, plain in PLAIN_TYPES.items() if issubclass(type(number), symbolic))


def number_class(usual: Callable[[Any, str], Any], number: Any, name: str) -> Any:
    return _plain_type(number) if name == "__class__" and _asker() else usual(number, name)


def no_attribute(number: Any, name: str) -> Any:
    raise AttributeError(f"{type(number).__name__!r} object has no attribute {name!r}")


def number_attribute(number: Any, name: str) -> Any:
    is_plains = not name.startswith("_") and hasattr(_plain_type(number), name)
    return getattr(_value(number), name) if is_plains and _asker() else no_attribute(number, name)


def number_text(usual: Callable[..., str], number: Any, *specification: str) -> str:
    if (frame := _asker()) is None:
        return repr(number) if specification else usual(number)
    is_message = has_example(number) and is_making_a_message(frame)  # Printing must not fix a size.
    return format(_plain_type(number)(example(number)) if is_message else _value(number), *specification)


def number_hash(usual: Callable[[Any], int], number: Any) -> int:
    return hash(_value(number)) if _asker() else usual(number)


def number_is_integer(usual: Callable[[Any], Any], number: Any) -> bool:
    return bool(usual(number))


def no_inverse(_number: Any) -> Any:
    raise TypeError("bad operand type for unary ~: 'SymInt'")


def number_divmod(a: Any, b: Any) -> Any:
    if any(isinstance(x, float | torch.SymFloat) for x in (a, b)):
        return divmod(float(a), float(b))
    return a // b, a % b


def number_rdivmod(b: Any, a: Any) -> Any:
    return number_divmod(a, b)


def number_compare(usual: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    result, frame = usual(a, b), _asker()
    tests_identity = frame is not None and uses_of(frame.f_code).tests_bool_identity
    return bool(result) if tests_identity and has_example(result) else result


def tensor_text(usual: Callable[[Any], str], tensor: Any) -> str:
    if (frame := _asker()) is not None and not is_making_a_message(frame):
        raise ReadsData
    return usual(tensor)
