"""Operators that PyTorch differentiates by way of tensors that kernels cannot hold, written another way."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from spotweld._torch.api.fakes import fake_mode_with
from spotweld._torch.api.operators import Operator
from spotweld._torch.patches.draws import is_draw
from spotweld._torch.patches.patching import AUTOGRAD

aten = torch.ops.aten
_loops: Any = importlib.import_module("torch._higher_order_ops.while_loop")


def index_fill(op: Operator, x: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor) -> Any:
    """PyTorch's gradient of the value would take the distinct indices."""
    if not (value.requires_grad and torch.is_grad_enabled()):
        return op._op_dk(AUTOGRAD, x, dim, index, value)
    chosen = torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, True)
    return op(x, dim, index, value.detach()).masked_fill_(chosen, value)


def masked_select(op: Operator, x: torch.Tensor, mask: torch.Tensor) -> Any:
    """The trace would assume no more results than `x` has elements before broadcasting."""
    return op._op_dk(AUTOGRAD, *torch.broadcast_tensors(x, mask))


def sgn(op: Operator, x: torch.Tensor) -> Any:
    """PyTorch's gradient of a real number's would be zeros that have no memory."""
    if x.is_complex() or not x.requires_grad:
        return op._op_dk(AUTOGRAD, x)
    return x.sign_() if op is aten.sgn_.default else x.sign()


def _draws(function: Any, arguments: tuple[Any, ...]) -> bool:
    modules = _loops.materialize_as_graph(function, arguments).modules()
    graphs = (module.graph for module in modules if isinstance(module, torch.fx.GraphModule))
    return any(is_draw(node.target) for graph in graphs for node in graph.nodes)


@contextlib.contextmanager
def _reading_numbers() -> Iterator[None]:
    """Without `fullgraph=True`, an `.item()` would end the trace."""
    mode = torch._guards.detect_fake_mode()
    with contextlib.nullcontext() if mode is None else fake_mode_with(mode, allow_scalar_outputs=True):
        yield


def stack_states(usual: Callable[..., Any], cond: Any, body: Any, first: Sequence[Any], passed: Sequence[Any]) -> Any:
    """The state after each iteration of a `while_loop`. One loop counts the iterations, and another keeps them."""
    is_recorded = get_proxy_mode() is not None and all(isinstance(x, torch.Tensor) for x in first)
    if not is_recorded or any(_draws(function, (*first, *passed)) for function in (cond, body)):
        return usual(cond, body, first, passed)
    zero, count = first[0].new_zeros((), dtype=torch.int64), len(first)
    trips, *_ = _loops.while_loop_op(
        lambda _, *args: cond(*args), lambda k, *args: (k + 1, *body(*args)), (zero, *first), tuple(passed)
    )
    with _reading_numbers():
        rows = trips.clamp(min=1).item()  # With no iteration, PyTorch's has the first state.
    torch._check(rows >= 1)
    stacks = [x.expand(rows, *x.shape).clone(memory_format=torch.contiguous_format) for x in first]

    def keep(k: torch.Tensor, *args: Any) -> tuple[Any, ...]:
        state = body(*args[count:-1])
        return k + 1, *(stack.index_copy(0, k[None], x[None]) for stack, x in zip(args, state, strict=False)), *state

    results = _loops.while_loop_op(
        lambda k, *args: k < args[-1], keep, (zero.clone(), *stacks, *first), (*passed, trips)
    )
    return results[1 : 1 + count]


def loop_backward(usual: Callable[..., Any], *args: Any) -> Any:
    with _reading_numbers():
        return usual(*args)
