"""The dispatch mode that swaps each real tensor for an input of the graph when it is first used."""

from typing import Any, Protocol

import torch
import torch.utils._pytree as pytree
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from spotweld._core import unprofiled
from spotweld._torch.api.dtensors import is_dtensor_type
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.operators import is_higher_order
from spotweld._torch.distributed.functional_collectives import record
from spotweld._torch.patches.draws import Draws, is_draw
from spotweld._torch.tracing.foreach import unroll
from spotweld._torch.tracing.known_values import KnownValues, reads_data

aten = torch.ops.aten


class Recorder(Protocol):
    fake_mode: fake_tensor.FakeTensorMode
    draws: Draws
    known: KnownValues | None

    def lift(self, real: torch.Tensor) -> Any: ...
    def locate_new_nodes(self) -> None: ...
    def forget_failed_call(self) -> None: ...


def _forget_value(result: FunctionalTensor) -> None:
    """Fake tensors work out small constants, and take a symbolic float for NaN when they do."""
    torch._from_functional_tensor(result.elem).constant = None  # type: ignore[attr-defined]


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, torch.fx.GraphModule)


class Lifting(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Higher-order operators need Dynamo, to turn what their bodies close over into operands."""
        return True

    def _lift(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            if type(argument) is fake_tensor.FakeTensor and argument.fake_mode is self._tracer.fake_mode:
                return argument  # An example, from which a higher-order operator works out its backward pass.
            return argument if type(argument) is FunctionalTensor else self._tracer.lift(argument)
        return type(argument)(map(self._lift, argument)) if type(argument) in (list, tuple) else argument

    def _on_known_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        known = self._tracer.known
        return known.run(op, args, kwargs) if known is not None and reads_data(op) else NotImplemented

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_higher_order(op) and any(map(_is_function, pytree.tree_leaves(args))):  # It may be the user's code.
            return self._dispatch(op, types, args, kwargs)
        return unprofiled(self._dispatch, op, types, args, kwargs)

    def _dispatch(self, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(map(is_dtensor_type, types)):  # Its own dispatch comes back here with local tensors.
            return NotImplemented
        if is_higher_order(op):
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._lift, (args, kwargs or {}))
            # A view is made again after a write to its base. The operator would do that while nothing is recorded.
            with disable_functional_mode():
                pytree.tree_map_only_(FunctionalTensor, FunctionalTensor.sync, (args, kwargs))
        elif op.namespace == "profiler":  # Its ranges are Python's, and no part of the graph.
            with _disable_current_modes():
                return op(*args, **(kwargs or {}))
        elif op is torch.ops.prim.device.default:
            return torch._from_functional_tensor(self._lift(args[0]).elem).fake_device  # type: ignore[attr-defined]
        elif op is not aten.lift_fresh.default:  # Its operand is a literal, and no input.
            if torch.Tag.inplace_view in op.tags and type(args[0]) is not FunctionalTensor:
                raise Untraceable(f"{op} changes the sizes or strides of a tensor that outlives the call")
            args, kwargs = self._lift(args), kwargs and {name: self._lift(x) for name, x in kwargs.items()}
            for replace in (unroll, record, self._on_known_values):
                if (replaced := replace(op, args, kwargs or {})) is not NotImplemented:
                    self._tracer.locate_new_nodes()
                    return replaced
        try:
            result = self._tracer.draws.run(op, args, kwargs or {}) if is_draw(op) else op(*args, **(kwargs or {}))
        except Exception:
            self._tracer.forget_failed_call()
            raise
        if any(isinstance(x, torch.SymFloat) for x in (*args, *(kwargs or {}).values())):
            pytree.tree_map_only_(FunctionalTensor, _forget_value, result)
        self._tracer.locate_new_nodes()
        return result
