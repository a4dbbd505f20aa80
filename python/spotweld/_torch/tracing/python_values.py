"""Where a trace meets Python's own values: float arguments, and attempts to read a tensor's data."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._base.nests import leaves, map_leaves
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.numpy_arrays import TracedArray
from spotweld._torch.api.symints import Symbolic
from spotweld._torch.patches.patching import Stage
from spotweld._torch.patches.plain_numbers import PlainNumbers, ReadsData, is_pytorchs
from spotweld._torch.patches.shapes import floats_beside_sizes
from spotweld._torch.patches.table import patched
from spotweld._torch.tracing.layout_questions import QUESTIONS, LayoutQuestions
from spotweld._torch.tracing.repeated_calls import RepeatedCalls
from spotweld._torch.tracing.sparse_products import SparseProducts
from spotweld._torch.tracing.tracer import Input, Tracer
from spotweld._torch.tracing.uncertain_copies import UncertainCopies

_EXPORTS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
_REQUIRES_GRAD = (torch.Tensor.requires_grad, torch.Tensor.requires_grad_, torch.Tensor.is_leaf)
_MAX_LISTED = 256  # Elements of a `tolist`, each of which becomes an operator.


NeedsData = (
    ReadsData,
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def _items(tensor: torch.Tensor) -> Any:
    return [_items(part) for part in tensor.unbind()] if tensor.dim() else tensor.item()


def _needs_operators(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(isinstance(item, torch.Tensor) or _needs_operators(item) for item in data)
    return isinstance(data, Symbolic)


class PythonValues(TorchFunctionMode):
    def __init__(self, tracer: Tracer, takes_arrays: bool = False) -> None:
        super().__init__()
        self._stages = Stage.CAPTURE | Stage.ARRAYS if takes_arrays else Stage.CAPTURE
        self.uses_gradients = False  # Whether it ran a backward pass or touched a `.grad`.
        self.reads_requires_grad = False
        self.seen: set[int] = set()  # The ids of all that PyTorch's functions were given.
        self.layouts = LayoutQuestions()
        self.copies = UncertainCopies()
        self.numbers = PlainNumbers()
        self.repeats = RepeatedCalls(tracer)
        self._tracer = tracer
        self._sparse = SparseProducts(lambda x: id(x) in tracer.lifted and tracer.lifted[id(x)].input.is_written)
        self._floats: dict[Any, int] = {}  # The position of each float argument among the inputs, by its symbol.
        self._branching: set[Any] = set()
        self._guards = tracer.shape_env.guards

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the user's function."""
        try:
            with patched(self._stages, self.numbers), self, self._tracer.shape_env.guarding_errors():
                yield
        finally:
            self.numbers.shadows.show(False)
        if refusal := self._tracer.shape_env.refusal:  # The function caught it, and went on as eager would not.
            raise refusal

    def add_float(self, value: float, position: int, branches: bool = False) -> Input:
        """With `branches`, Python may branch on it, and other values that take the same branches will do."""
        environment, source = self._tracer.shape_env, ConstantSource(f"float{position}")
        symbol = environment.create_unspecified_symbol(float(value), source, DimDynamic.DYNAMIC)
        self._floats[symbol] = position
        if branches:
            self._branching.add(symbol)
        return self._tracer.add_input(environment.create_symfloatnode(symbol, hint=float(value), source=source))

    def floats_used_by_python(self) -> set[int]:
        return self._floats_in(self._guards.from_python)

    def floats_assumed(self) -> set[int]:
        """The positions of the floats on whose values the trace depends."""
        return self._floats_in(self._guards)

    def _floats_in(self, guards: Sequence[Any]) -> set[int]:
        return {self._floats[symbol] for guard in guards for symbol in guard.expr.free_symbols & self._floats.keys()}

    def float_guard(self) -> Callable[[Sequence[Any]], bool] | None:
        """Whether the inputs' floats meet what PyTorch's operators assumed of them."""
        floats = self._floats
        from_python = self._guards.from_python
        guards = (x for x in self._guards if x not in from_python or x.expr.free_symbols & self._branching)
        conditions = [guard.expr for guard in guards if guard.expr.free_symbols & floats.keys()]
        for position, condition in enumerate(conditions):
            if examples := floats_beside_sizes(self._tracer.shape_env, condition):
                conditions[position] = sympy.And(*itertools.starmap(sympy.Eq, examples.items()))
        used = {symbol: floats[symbol] for c in conditions for symbol in c.free_symbols if symbol in floats}
        last: list[Any] = [None]  # Checking takes a hundred microseconds, and most calls repeat their values.

        def holds(inputs: Sequence[Any]) -> bool:
            values = {symbol: inputs[position] for symbol, position in used.items()}
            if values != last[0]:
                if any(value != value for value in values.values()) or not all(
                    condition.subs(values) == True  # noqa: E712 (sympy's truth)
                    for condition in conditions
                ):
                    return False
                last[0] = values
            return True

        return holds if conditions else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # In the body of a higher-order operator.
            return func(*args, **kwargs)
        if func in QUESTIONS and not is_pytorchs(sys._getframe(1)):
            self.layouts.note_question(args[0])
        try:
            with self._tracer.shape_env.guarding_errors():
                return self._call(func, args, kwargs)
        except (*NeedsData, Untraceable) as error:
            self._tracer.shape_env.refusal = error
            raise

    def _export(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An array does not share the tensor's memory, as it would in eager, so it cannot be written to."""
        known = self._tracer.known
        if known is None or func is torch.Tensor.__dlpack__ or args[0].requires_grad:
            raise ReadsData
        if (real := known.of(args[0].detach())) is NotImplemented:
            raise ReadsData
        with _disable_current_modes():
            exported = func(real, *args[1:], **kwargs)
        if func is not torch.Tensor.tolist:
            exported.flags.writeable = False
        return exported

    def _as_array(self, tensor: torch.Tensor, force: bool = False) -> TracedArray | None:
        """None if Python may have its values, or if eager would refuse."""
        if not force and (not tensor.is_cpu or (tensor.requires_grad and torch.is_grad_enabled())):
            return None
        known, traced = self._tracer.known, tensor.detach().cpu()
        has_values = known is not None and known.of(traced) is not NotImplemented
        return None if has_values or tensor.dtype is torch.bfloat16 else TracedArray(traced)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.seen.update(map(id, (*args, *kwargs.values())))
        self.copies.note_use((args, kwargs), func)
        self.reads_requires_grad |= getattr(func, "__self__", func) in _REQUIRES_GRAD
        if getattr(func, "__self__", None) is torch.Tensor.data and len(args) == 2:
            raise Untraceable("it assigns to a tensor's .data; use copy_ instead")
        if Stage.ARRAYS in self._stages:
            if func is torch.Tensor.numpy and (array := self._as_array(args[0], **kwargs)) is not None:
                return array
            if func in (*_FROM_DATA, torch.Tensor.__getitem__) and any(type(x) is TracedArray for x in leaves(args)):
                args = map_leaves(lambda x: x.tensor.detach() if type(x) is TracedArray else x, args)
        if func in _EXPORTS or (func is torch.Tensor.tolist and args[0].numel() > _MAX_LISTED):
            return self._export(func, args, kwargs)
        # These would read memory without the dispatcher.
        if func is torch.Tensor.tolist:
            return _items(args[0])
        if func is torch.Tensor.new_tensor and len(args) == 2 and _needs_operators(args[1]):
            return torch._refs.tensor(args[1], **{"dtype": args[0].dtype, "device": args[0].device} | kwargs)
        if func in _FROM_DATA and args and _needs_operators(args[0]):
            return torch._refs.tensor(*args, **{name: x for name, x in kwargs.items() if name != "copy"})
        self.uses_gradients |= func in _BACKWARD or getattr(func, "__self__", None) is torch.Tensor.grad
        if (product := self._sparse.replace(func, args, kwargs)) is not None:
            return product
        result = self.repeats.run(func, args, kwargs)
        self._sparse.note(func, args, kwargs, result)
        self.layouts.note_call(func, args, kwargs, result)
        self.copies.note_call(func, args, kwargs, result)
        return result
