"""One use of an operator, and how it is spelled for the compiler or run in eager."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from spotweld import _core
from spotweld._base.nests import leaves, map_leaves
from spotweld._importer import decompositions
from spotweld._importer.values import NumberValue, Value, fits_int64
from spotweld._runtime import host
from spotweld._torch.api import symints
from spotweld._torch.api.operators import bind, is_higher_order, is_operator, mutates, parameters

aten = torch.ops.aten

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_ARITHMETIC = ("operator.", "math.", "builtins.round", "torch.sym_", "torch._sym_")
NUMBER_CHECKS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def addresses_storage(target: object) -> bool:
    """Whether what it does depends on where in their storage its operands start."""
    return any(name in str(target) for name in ("as_strided", "sym_storage_offset", "_reshape_alias"))


def makes_view(target: object) -> bool:
    """Whether it gives views of its first argument, or picks one from a list."""
    return target is operator.getitem or getattr(target, "is_view", False)


class Inexpressible(Exception):
    """An argument has no spelling in the compiler's graph."""


@dataclasses.dataclass
class Site:
    """The arguments are Values and Python constants, nested as the operator takes them."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    stack: str | None = None

    @functools.cached_property
    def operands(self) -> list[Value]:
        return list(dict.fromkeys(leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Value)))

    def replace(self, function: Callable[[Value], Any]) -> "Site":
        args, kwargs = map_leaves(lambda x: function(x) if isinstance(x, Value) else x, (self.args, self.kwargs))
        return Site(self.target, args, kwargs, self.stack)

    @functools.cached_property
    def symbolic(self) -> list[symints.Symbolic]:
        """Its arguments that are constants but for the sizes in them."""
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, symints.Symbolic)]

    def replace_symbolic(self, function: Callable[[Any], Any]) -> "Site":
        if not self.symbolic:
            return self
        nest = self.args, self.kwargs
        args, kwargs = map_leaves(lambda x: function(x) if isinstance(x, symints.Symbolic) else x, nest)
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def run(self) -> Any:
        return self.target(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        if is_higher_order(self.target):
            wrapped = [argument for argument in self.args[:2] if is_operator(argument)]
            return str(wrapped[0]) if wrapped else f"higher_order.{self.target.name()}"
        if is_operator(self.target):
            return str(self.target)
        if self.target is torch.sym_float:
            return "operator.float"
        module = getattr(self.target, "__module__", None) or "builtins"
        return f"{module.lstrip('_')}.{getattr(self.target, '__name__', type(self.target).__name__)}"

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it is Python's work on numbers and sizes, which is no loss to leave to Python."""
        if is_operator(self.target):
            return self.target in NUMBER_CHECKS or self.target in SIZE_QUERIES
        is_arithmetic = self.name.startswith(_ARITHMETIC)
        return is_arithmetic and not any(isinstance(operand.traced, torch.Tensor) for operand in self.operands)

    @property
    def may_compile(self) -> bool:
        return is_operator(self.target) and decompositions.may_compile(self.target)

    @property
    def differs_in_kernels(self) -> bool:
        """Kernels have no ZeroDivisionError or OverflowError, and their math functions may differ in the last bit."""
        divides = self.target in (operator.truediv, operator.floordiv, operator.mod)
        is_inexact = self.name.startswith("torch._sym_") and self.name != "torch._sym_sqrt"
        return self.target is operator.pow or is_inexact or (divides and isinstance(self.args[1], Value))

    def has_effect(self, result_count: int) -> bool:
        if not is_operator(self.target):
            return not self.is_bookkeeping
        declared = torch.Tag.nondeterministic_seeded in self.target.tags or mutates(self.target)
        # A custom operator may draw random numbers without saying so.
        return declared or result_count == 0 or self.target.namespace not in ("aten", "prims")

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        """Every argument of the schema by name, in the schema's own types."""
        if not is_operator(self.target):
            return dict(zip("abc", self.args, strict=False)) if self.is_bookkeeping else {}
        bound = bind(self.target, self.args, self.kwargs)
        for parameter in parameters(self.target):
            if parameter.type in ("float", "List[float]"):
                bound[parameter.name] = map_leaves(
                    lambda x: float(x) if isinstance(x, int) else x, bound[parameter.name]
                )
        return bound

    def takes_number_as_index(self) -> bool:
        """Whether a run-time number is a size, a dimension or a flag, and not a term of arithmetic."""
        return any(self.takes_as_index(operand) for operand in self.operands if isinstance(operand, NumberValue))

    def takes_as_index(self, number: object) -> bool:
        return is_operator(self.target) and any(
            parameter.type not in ("Tensor", "number", "float")
            and any(leaf is number for leaf in leaves(self.arguments[parameter.name]))
            for parameter in parameters(self.target)
        )

    def spell(self, results: list[_core.Type], aliases: list[int], opaque: bool = False) -> _core.Call:
        """An opaque call runs from its Site, so its arguments are only there to be read."""
        positions = {operand: position for position, operand in enumerate(self.operands)}
        arguments = {name: spell_argument(value, positions, opaque) for name, value in self.arguments.items()}
        if arguments.get("pin_memory") and not opaque:
            raise Inexpressible("it pins memory")
        if torch.get_default_dtype() != torch.float32 and not opaque:  # Python's floats promote to it.
            arguments["default_dtype"] = host.DTYPES[torch.get_default_dtype()]
        operands = [operand.id for operand in self.operands]
        return _core.Call(
            self.name, arguments, operands, results, aliases, self.has_effect(len(results)), *locate(self.stack)
        )


class Refusal(NamedTuple):
    site: Site
    reason: str


class NotFunctional(Exception):
    """The graph changes a tensor in a way that has no place in the compiler's graph."""


def spell_argument(argument: Any, positions: dict[Value, int], lenient: bool) -> Any:
    if argument is None or isinstance(argument, bool | float | complex | str | _core.Size):
        return argument
    if isinstance(argument, Value):
        return _core.Operand(positions[argument])
    if isinstance(argument, int) and fits_int64(argument):
        return argument
    if isinstance(argument, list | tuple):
        return [spell_argument(item, positions, lenient) for item in argument]
    if isinstance(argument, torch.dtype) and argument in host.DTYPES:
        return host.DTYPES[argument]
    if isinstance(argument, torch.memory_format | torch.layout):
        return str(argument).removeprefix("torch.")
    if isinstance(argument, torch.device):
        return argument.type
    if lenient:
        return type(argument).__name__
    raise Inexpressible(f"it takes a {type(argument).__name__}")


@functools.lru_cache(maxsize=4096)
def locate(stack: str | None) -> tuple[str, int]:
    """The innermost frame outside PyTorch."""
    frames = _FRAME.findall(stack or "")
    file, line = next((f for f in reversed(frames) if not f[0].startswith(_TORCH_FOLDER)), (frames or [("", 0)])[-1])
    return file.encode(errors="replace").decode(), int(line)


class _Slot(int):
    """The position of an operand."""


def in_eager(site: Site, result_count: int) -> Callable[[list[Any]], list[Any]] | _core.Size:
    """A function from the site's operands to its flat results, or the size that is its one result."""
    if site.target is operator.pos and isinstance(site.args[0], _core.Size):
        return site.args[0]
    slots = {operand: _Slot(position) for position, operand in enumerate(site.operands)}
    numbers = [slot for operand, slot in slots.items() if isinstance(operand, NumberValue)]
    template = site.replace(slots.__getitem__)

    def call(operands: list[Any]) -> list[Any]:
        for position in numbers:
            operands[position] = as_number(operands[position])
        args, kwargs = map_leaves(lambda x: operands[x] if type(x) is _Slot else x, (template.args, template.kwargs))
        result = template.target(*args, **kwargs)
        return leaves(result) if result_count else []

    return call


def as_number(value: Any) -> Any:
    """A number that kernels computed arrives as a 0-d tensor."""
    return value.item() if isinstance(value, torch.Tensor) else value
