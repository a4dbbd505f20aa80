"""A shorter way through `make_fx` for the common operator: ATen's, functional, and on tensors of fixed sizes.

`make_fx` keeps a copy and a summary of every result, looks for symbols in them, and flattens each argument list several
times. That takes four times as long as running the program on fake tensors. All other operators still take its way.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import proxy_tensor

from spotweld._core import unprofiled
from spotweld._torch.api.compatibility import decompositions_of, earlier_source
from spotweld._torch.api.operators import Operator, gives_tensors
from spotweld._torch.api.symints import as_symbol, expression
from spotweld._torch.patches.memo import ResultMemo
from spotweld._torch.patches.patching import state

_NEEDS_CARE = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view)
PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format))


class _Unusual(Exception):
    pass


@functools.cache
def is_common(op: Operator) -> bool:
    if op.namespace != "aten" or op._schema.is_mutable or "lift_fresh" in op.name() or op._can_decompose():
        return False
    return gives_tensors(op) and not any(tag in _NEEDS_CARE for tag in op.tags)


def _to_nodes(tracer: Any, argument: Any) -> Any:
    kind = type(argument)
    if kind in PLAIN:
        return argument
    if kind is list or kind is tuple:
        return [_to_nodes(tracer, item) for item in argument]
    if kind is FakeTensor and not argument._has_symbolic_sizes_strides:
        slot = tracer.tensor_tracker.get(argument)
        if slot is not None and slot.constant is None:
            return slot.proxy.node
    is_symbol = kind is torch.SymFloat and not argument.node.expr.is_number
    if is_symbol and (slot := proxy_tensor.get_proxy_slot(argument, tracer, None)) is not None:
        return slot.force().node
    raise _Unusual


def _track(tracer: Any, result: Any, node: torch.fx.Node) -> None:
    node.meta["val"] = result
    if isinstance(result, torch.Tensor):
        tracer.tensor_tracker[result] = proxy_tensor._ProxyTensor(torch.fx.Proxy(node, tracer), None)
    elif result is not None:
        for position, item in enumerate(result):
            _track(tracer, item, tracer.graph.call_function(operator.getitem, (node, position)))


def prefer_sizes(track: Callable[..., None], tensor: torch.Tensor, *args: Any, tracer: Any, **kwargs: Any) -> None:
    """PyTorch takes a symbol from wherever it last saw it. A stride that equals a size may be corrected later."""
    track(tensor, *args, tracer=tracer, **kwargs)
    sources = tracer.sympy_expr_tracker
    for stride in tensor.stride() if tensor.layout == torch.strided else ():
        source = sources.get(as_symbol(stride))
        if source is not None and source.value.node is stride.node and (earlier := earlier_source(source)):  # type: ignore[attr-defined]
            sources[as_symbol(stride)] = earlier


def pass_constants(compute: Callable[..., Any], tracer: Any, func: Any, args: Any, out: Any) -> Any:
    """A body has no node for a symbol from outside that has since turned out to be a constant."""
    args = pytree.tree_map_only(torch.SymInt, lambda x: expression(x) if type(expression(x)) is int else x, args)
    return compute(tracer, func, args, out)


class Arithmetic(dict[tuple[Any, ...], Any]):
    """The results of a trace's operations on sizes, by the operation, its graph and its operands' formulas."""


def compute_once(usual: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Operators work out strides from the same few sizes, and optimisers repeat their arithmetic for each parameter.

    `a` and `b` are symbolic nodes.
    """
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if mode is None or type(a._hint) not in (int, float) or type(getattr(b, "_hint", None)) not in (int, float):
        return usual(a, b)
    known, key = state(Arithmetic), (usual, mode.tracer, a.shape_env, a._expr, b._expr, repr(a._hint), repr(b._hint))
    if (result := known.get(key)) is None:
        result = known[key] = unprofiled(usual, a, b)
    return result


def record(usual: Callable[..., Any], mode: Any, op: Operator, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
    """The nodes hold the fake tensors themselves, so functionalisation must run above: it never changes one."""
    if pre_dispatch or op in decompositions_of(mode) or not is_common(op):
        return usual(mode, op, pre_dispatch, args, kwargs)
    tracer = mode.tracer
    try:
        node_args = tuple(_to_nodes(tracer, args))
        node_kwargs = {name: _to_nodes(tracer, value) for name, value in kwargs.items()}
    except _Unusual:
        return usual(mode, op, pre_dispatch, args, kwargs)
    result = state(ResultMemo).run(op, args, kwargs)
    _track(tracer, result, tracer.graph.create_node("call_function", op, node_args, node_kwargs, op._opname))
    return result
