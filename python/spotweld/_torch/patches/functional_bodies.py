"""Functionalises a branch or a loop whose bodies write none of their arguments, which is the usual case.

PyTorch traces each body twice more only to find out whether it writes, and does so again at every level of nesting.
Here the one trace that is needed finds that out, and a call that does write starts again in PyTorch's way.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._higher_order_ops.utils import _maybe_run_with_interpreter, has_user_subclass
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, sym_eq

from spotweld._torch.api.symints import as_symbol, example, expression, has_example
from spotweld._torch.api.tensors import is_dense

BRANCHES = ("cond", "switch")
# The last argument of each lists what it passes on to its bodies unchanged.
OPERATORS = (*BRANCHES, "while_loop", "scan", "map_impl", "associative_scan")


class _Writes(Exception):
    pass


def _is_written(tensor: object) -> bool:
    untyped: Any = torch  # Its stubs lack these.
    return isinstance(tensor, FunctionalTensor) and (
        untyped._functionalize_has_data_mutation(tensor.elem)
        or untyped._functionalize_has_metadata_mutation(tensor.elem)
        or untyped._functionalize_was_storage_changed(tensor.elem)
    )


def _reading_only(body: Callable[..., Any], unseen: int) -> Callable[..., Any]:
    """It takes `unseen` more arguments than `body`."""
    run = _maybe_run_with_interpreter(body)

    def checked(*args: Any) -> Any:
        results = run(*args[: len(args) - unseen])
        if any(map(_is_written, args)):
            raise _Writes
        return results

    return checked


def _other_sizes(bodies: list[Any], passed: Any) -> list[torch.SymInt]:
    """Those that a Python function may close over, and that no argument gives it. A graph closes over nothing."""
    recorder: Any = proxy_tensor.get_proxy_mode()
    if recorder is None or all(isinstance(body, torch.fx.GraphModule) for body in bodies):
        return []
    given = {as_symbol(size) for x in passed for size in (x.shape if isinstance(x, torch.Tensor) else (x,))}
    known = {as_symbol(entry.value): entry.value for entry in recorder.tracer.sympy_expr_tracker.values()}
    return [
        x for symbol, x in known.items() if symbol not in {*given, None} and type(x) is torch.SymInt and has_example(x)
    ]


def _drop_unused(count: int) -> None:
    """Of the last arguments of the call that was just recorded."""
    recorder: Any = proxy_tensor.get_proxy_mode()
    call = next(
        x for x in reversed(recorder.tracer.graph.nodes) if isinstance(x.target, torch._ops.HigherOrderOperator)
    )
    bodies = [getattr(recorder.tracer.root, x.target) for x in call.all_input_nodes if x.op == "get_attr"]
    bodies = [body for body in bodies if isinstance(body, torch.fx.GraphModule)]
    columns = list(zip(*(body.graph.find_nodes(op="placeholder")[-count:] for body in bodies), strict=True))
    *others, passed = call.args
    used = [any(node.users for node in column) for column in columns]
    kept = [x for x, keep in zip(passed, [True] * (len(passed) - count) + used, strict=True) if keep]
    call.args = (*others, type(passed)(kept))
    for node in (node for column, keep in zip(columns, used, strict=True) if not keep for node in column):
        node.graph.erase_node(node)
    for body in bodies:
        body.recompile()


def functionalize(usual: Callable[..., Any], mode: FunctionalTensorMode, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op.name() not in OPERATORS:
        return usual(mode, op, *args, **kwargs)
    if any(kwargs.values()) or has_user_subclass(args, allowed_subclasses=(FakeTensor, FunctionalTensor)):
        return usual(mode, op, *args, **kwargs)
    context = PythonFunctionalizeAPI(mode)
    *others, passed = context.unwrap_tensors(args)
    sizes = _other_sizes([x for x in pytree.tree_leaves(others) if callable(x)], passed)
    others = pytree.tree_map(
        lambda x: context.functionalize(_reading_only(x, len(sizes))) if callable(x) else x, others
    )
    try:
        results = op(*others, type(passed)((*passed, *sizes)))
    except _Writes:
        return usual(mode, op, *args, **kwargs)
    if sizes:
        _drop_unused(len(sizes))
    return context.wrap_tensors(results)


def _type(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return expression(value)
    return value.dtype, value.device, [*map(expression, (*value.shape, *value.stride(), value.storage_offset()))]


def _without_running(body: torch.fx.GraphModule, *args: Any) -> Any:
    """On fake tensors like those that it was traced with, a graph gives what its nodes say."""
    traced = [node.meta.get("val") for node in body.graph.find_nodes(op="placeholder")]
    results: Any = torch.fx.map_arg(body.graph.output_node().args[0], lambda node: node.meta.get("val"))
    plain = isinstance(results, list | tuple) and all(
        type(x) is FakeTensor and is_dense(x) and expression(x.storage_offset()) == 0 for x in results
    )
    if not plain or has_free_unbacked_symbols(results) or [*map(_type, traced)] != [*map(_type, args)]:
        return body(*args)
    return pytree.tree_map(_like, results)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _example(tensor: Any) -> Any:
    """Its type for the example's sizes, or something unique if data decides or it is no plain tensor."""
    if type(tensor) is not FakeTensor or not is_dense(tensor) or has_free_unbacked_symbols(tensor):
        return object()
    shape, strides = [*map(example, tensor.shape)], [*map(example, tensor.stride())]
    moving = [stride for stride, size in zip(strides, shape, strict=True) if size > 1 and all(shape)]
    return tensor.dtype, shape, moving if example(tensor.storage_offset()) == 0 else object()


def merge_branches(usual: Callable[..., Any], mode: FakeTensorMode, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where branches give equal sizes by different formulas, PyTorch would make up a size that data decides."""
    has_dynamo_decided = torch._guards.TracingContext.try_get() is not None
    if op.name() not in BRANCHES or mode.shape_env is None or has_dynamo_decided:
        return usual(mode, op, *args, **kwargs)
    choice, *branches, operands = args
    with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
        results = {branch: branch(*operands) for branch in pytree.tree_leaves(branches)}
        first, *others = results.values()
        types = pytree.tree_map(_example, first)
        if any(pytree.tree_map(_example, other) != types for other in others) or not others:
            return usual(mode, op, choice, *pytree.tree_map(lambda x: lambda *_: results[x], branches), operands)
        for other in others:
            for a, b in zip(pytree.tree_leaves(first), pytree.tree_leaves(other), strict=True):
                torch._check(sym_eq(a.shape, b.shape))
        return pytree.tree_map(_like, first)


def reuse_results(usual: Callable[..., Any], mode: FakeTensorMode, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if op.name() in OPERATORS:
        args = pytree.tree_map_only(torch.fx.GraphModule, lambda body: functools.partial(_without_running, body), args)
    return usual(mode, op, *args, **kwargs)
