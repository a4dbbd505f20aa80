"""Traces a call of one of PyTorch's functions once, and copies its nodes when a later layer repeats the call.

The layer's own Python still runs, so it may do anything. Only the way through autograd, the decompositions,
functionalisation and fake tensors is saved. That is safe for a call which makes one new tensor from its arguments and
does nothing else, and the first call shows whether it is one.
"""

import itertools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.node import map_aggregate

from spotweld._base.layouts import extent
from spotweld._core import unprofiled
from spotweld._torch.api.frames import foreign_calls, function_mode_count
from spotweld._torch.api.operators import is_operator
from spotweld._torch.api.tensors import is_dense, storage_id
from spotweld._torch.patches.draws import is_draw
from spotweld._torch.patches.fast_recording import PLAIN, is_common
from spotweld._torch.patches.memo import Layout, is_plain, layout_of, make_like
from spotweld._torch.tracing.tracer import Tracer

Node = torch.fx.Node
_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, types.FunctionType)
_REAL = (torch.Tensor, torch.nn.Parameter)


class _Unusual(Exception):
    pass


class _Operand(NamedTuple):
    """Stands for a node: one of the call's tensors, or after those the result of one of its steps."""

    position: int


class _Step(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    layouts: Layout | list[Layout] | None  # None for an item of another step's results.


class _Trace(NamedTuple):
    steps: list[_Step]
    result: _Operand


def _fill(argument: Any, nodes: Sequence[Node]) -> Any:
    if type(argument) is _Operand:
        return nodes[argument.position]
    return [_fill(item, nodes) for item in argument] if isinstance(argument, list | tuple) else argument


def _first_value(args: Sequence[Any]) -> Any:
    return args[0].meta["val"] if args and isinstance(args[0], Node) else None


def _layouts_of(node: Node) -> Layout | list[Layout] | None:
    op: Any = node.target
    if op is operator.getitem:
        return None
    if not is_operator(op) or not is_common(op) or is_draw(op):
        raise _Unusual

    def layout(result: Any) -> Layout:
        if (found := layout_of(op, result, _first_value(node.args))) is None:
            raise _Unusual
        return found

    value = node.meta.get("val")
    return [*map(layout, value)] if isinstance(value, list | tuple) else layout(value)


def _value_of(step: _Step, args: Sequence[Any], mode: Any) -> Any:
    first = _first_value(args)
    if step.layouts is None:
        return first[args[1]]
    if isinstance(step.layouts, list):
        return tuple(make_like(layout, mode, first) for layout in step.layouts)
    return make_like(step.layouts, mode, first)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


class RepeatedCalls:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[Any, _Trace | None] = {}  # None for a call that must be traced each time.
        self._give_no_tensor: set[Any] = set()

    def forget(self) -> None:
        """For when one of PyTorch's settings changes, such as the default dtype."""
        self._traces.clear()

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if type(func) not in _FUNCTIONS or func in self._give_no_tensor:
            return func(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        if (key := unprofiled(self._key, func, args, kwargs, tensors)) is not None and key not in self._traces:
            result, self._traces[key] = self._trace(func, args, kwargs, tensors)
            return result
        trace = self._traces.get(key)
        return func(*args, **kwargs) if trace is None else unprofiled(self._copy, trace, tensors)

    def _key(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        """Equal for calls that have the same trace, or None."""
        if not self._is_undisturbed():
            return None
        try:
            with torch._C.DisableTorchFunction():
                described = self._describe((args, tuple(kwargs.values())), tensors)
        except _Unusual:
            return None
        skipped_layers = torch._C._dispatch_tls_local_exclude_set().raw_repr()
        return (func, tuple(kwargs), described, skipped_layers) if tensors else None

    def _is_undisturbed(self) -> bool:
        """Whether nothing but the tracer would see the call, and its trace cannot depend on data."""
        return (
            self._tracer.known is None
            and self._tracer.is_only_dispatch_mode()
            and function_mode_count() == 1  # That of `make_fx`.
            and not torch._C._is_any_autocast_enabled()
            and torch._C._functorch.peek_interpreter_stack() is None
            and torch.autograd.forward_ad._current_level < 0
        )

    def _describe(self, argument: Any, tensors: list[torch.Tensor]) -> Any:
        """It adds each tensor to the list, once."""
        kind = type(argument)
        if kind is float:
            return kind, argument.hex()  # So that 0.0 and -0.0 differ.
        if kind in PLAIN:
            return kind, argument
        if kind is tuple or kind is list or kind is torch.Size:
            return kind, *[self._describe(item, tensors) for item in argument]
        if kind is not FunctionalTensor and kind not in _REAL:
            raise _Unusual
        for position, tensor in enumerate(tensors):
            if tensor is argument:
                return position
        tensors.append(argument)
        if argument._has_symbolic_sizes_strides or (argument.requires_grad and torch.is_grad_enabled()):
            raise _Unusual
        value = self._tracer.value_of(argument)
        if not (is_dense(argument) if value is None else is_plain(value) and self._tracer.node_of(value)):
            raise _Unusual
        if (geometry := _geometry(argument)) != (geometry if value is None else _geometry(value)):
            raise _Unusual
        return *geometry, argument.requires_grad

    def _trace(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> tuple[Any, _Trace | None]:
        before = [*map(self._tracer.value_of, tensors)]
        count, calls = len(self._tracer.graph.nodes), foreign_calls()
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            self._give_no_tensor.add(func)
        if type(result) is not FunctionalTensor or calls is None or foreign_calls() != calls:
            return result, None
        try:
            with torch._C.DisableTorchFunction():
                return result, unprofiled(self._generalize, tensors, before, count, result)
        except _Unusual:
            return result, None

    def _is_only_read(self, tensor: torch.Tensor, earlier_value: Any) -> bool:
        if earlier_value is not None:
            return self._tracer.value_of(tensor) is earlier_value
        lifted = self._tracer.lifted.get(id(tensor))  # The call was the first to use it.
        return lifted is not None and not lifted.input.is_written

    def _generalize(self, tensors: list[Any], before: list[Any], count: int, result: FunctionalTensor) -> _Trace:
        """The graph had `count` nodes when the call began, and its tensors had the values `before`."""
        if storage_id(result) in map(storage_id, tensors) or not all(map(self._is_only_read, tensors, before)):
            raise _Unusual
        nodes, values = self._tracer.graph.nodes, [*map(self._tracer.value_of, tensors)]
        added = [x for x in itertools.islice(reversed(nodes), len(nodes) - count) if x.op != "placeholder"][::-1]
        given = [self._tracer.node_of(value) for value in values]
        operands = {node: _Operand(position) for position, node in enumerate((*given, *added))}
        used = {operand for node in added for operand in node.all_input_nodes}
        if len(operands) != len(given) + len(added) or not {*given} <= used <= operands.keys():
            raise _Unusual
        value = self._tracer.value_of(result)
        if not self._is_new(result, value, values) or (last := self._tracer.node_of(value)) not in added:
            raise _Unusual

        def general(argument: Any) -> Any:
            return map_aggregate(argument, lambda x: operands[x] if isinstance(x, Node) else x)

        steps = [_Step(x.target, general(x.args), general(x.kwargs), _layouts_of(x)) for x in added]
        return _Trace(steps, operands[last])

    def _is_new(self, result: FunctionalTensor, value: Any, given: list[Any]) -> bool:
        """Whether nothing can tell it from a tensor that has its memory to itself."""
        if not is_plain(value) or result.requires_grad or _geometry(result) != _geometry(value):
            return False
        fills_memory = value.numel() == extent(value.shape, value.stride()) and 0 not in value.stride()
        is_whole = value.numel() * value.element_size() == value.untyped_storage().nbytes()
        return bool(fills_memory and is_whole and storage_id(value) not in map(storage_id, given))

    def _copy(self, trace: _Trace, tensors: list[torch.Tensor]) -> torch.Tensor:
        tracer = self._tracer
        with torch._C.DisableTorchFunction():
            traced = (x if type(x) is FunctionalTensor else tracer.lift(x) for x in tensors)
            nodes: list[Any] = [tracer.node_of(tracer.value_of(x)) for x in traced]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for step in trace.steps:
                args = tuple(_fill(step.args, nodes))
                kwargs = {name: _fill(x, nodes) for name, x in step.kwargs.items()}
                nodes.append(tracer.add_call(step.target, args, kwargs, _value_of(step, args, tracer.fake_mode)))
            result = tracer.wrap(nodes[trace.result.position])
        tracer.locate_new_nodes()
        return result
