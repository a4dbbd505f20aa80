"""Keeps the operators that check their data in a trace, even if nothing uses their results."""

from collections.abc import Callable
from typing import Any

import torch

from spotweld._torch.api.operators import Operator, bind, is_higher_order, is_operator
from spotweld._torch.api.symints import has_example

aten = torch.ops.aten

_CHECK_INDICES = """
    _embedding_bag _embedding_bag_forward_only _index_put_impl embedding embedding_renorm gather index index_add
    index_copy index_fill index_put index_reduce index_select max_unpool2d max_unpool3d put scatter scatter_add
    scatter_reduce take multi_margin_loss multilabel_margin_loss_forward nll_loss2d_forward nll_loss_forward
"""
_CHECK_VALUES = """
    _assert_async _ctc_loss _linalg_check_errors _linalg_eigh _linalg_svd bernoulli binary_cross_entropy bincount
    cholesky cholesky_inverse histc histogram linalg_pinv masked_scatter multinomial normal poisson repeat_interleave
    segment_reduce
"""
_LEAST_ENVELOPE = 1e-11  # Of the overlapping windows' squares, as in eager.
_CHECKING = frozenset(f"aten::{name}" for name in (_CHECK_INDICES + _CHECK_VALUES).split())
_DIVIDING = frozenset(f"aten::{name}" for name in ("div", "floor_divide", "fmod", "remainder"))


def _may_divide_by_zero(node: torch.fx.Node) -> bool:
    result, divisor = node.meta.get("val"), node.args[1]
    is_integer = isinstance(result, torch.Tensor) and not (result.is_floating_point() or result.is_complex())
    return is_integer and (isinstance(divisor, torch.fx.Node) or not divisor)


def _may_raise(node: torch.fx.Node) -> bool:
    """Whether data that tracing does not see can make it fail."""
    if is_higher_order(node.target):
        if "may_raise" not in node.meta:  # The partitioner copies nodes to graphs that have no module yet.
            names = (str(x.target) for x in node.all_input_nodes if x.op == "get_attr")
            bodies = (getattr(node.graph.owning_module, name, None) for name in names)
            graphs = (body.graph for body in bodies if isinstance(body, torch.fx.GraphModule))
            node.meta["may_raise"] = any(_may_raise(inner) for graph in graphs for inner in graph.nodes)
        return bool(node.meta["may_raise"])
    if not is_operator(node.target):
        return False
    name = node.target._schema.name  # type: ignore[union-attr]
    if name in ("aten::select", "aten::select_scatter"):
        index = node.args[-1]
        return isinstance(index, torch.fx.Node) and not has_example(index.meta.get("val"))
    return (
        name in _CHECKING or node.kwargs.get("sorter") is not None or (name in _DIVIDING and _may_divide_by_zero(node))
    )


def _is_in_backward(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def drop_repeated_checks(backward: torch.fx.GraphModule) -> None:
    """The partitioner copies a forward operator that is kept for its check into the backward graph too."""
    for node in reversed(backward.graph.nodes):
        is_effect = node.is_impure() and (_is_in_backward(node) or not _may_raise(node))
        if not node.users and not is_effect:
            backward.graph.erase_node(node)
    backward.recompile()


def one_hot(_op: object, labels: torch.Tensor, num_classes: Any = -1) -> torch.Tensor:
    if labels.dtype != torch.int64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    if isinstance(num_classes, int) and num_classes == -1:
        num_classes = labels.max().item() + 1
    aten._assert_async.msg((labels >= 0).all(), "Class values must be non-negative.")
    aten._assert_async.msg((labels < num_classes).all(), "Class values must be smaller than num_classes.")
    return (labels.unsqueeze(-1) == torch.arange(num_classes, device=labels.device)).to(torch.int64)


def istft(op: Operator, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own, with eager's check that the windows leave no gap in the signal."""
    result = torch._refs.istft(*args, **kwargs)
    given = bind(op, args, kwargs)
    spectrum, size, window, length = given["self"], given["n_fft"], given["window"], given["length"]
    hop = size // 4 if given["hop_length"] is None else given["hop_length"]
    width = size if given["win_length"] is None else given["win_length"]
    squares = spectrum.new_ones(width, dtype=torch.float32) if window is None else window.detach().pow(2)
    squares = aten.constant_pad_nd(squares, ((size - width) // 2, (size - width + 1) // 2))
    frames = spectrum.shape[-1]
    whole, margin = size + hop * (frames - 1), size // 2 * given["center"]
    envelope = aten.unfold_backward(squares.expand(frames, size), [whole], 0, size, hop)
    end = whole - margin if length is None else torch.sym_min(margin + length, whole)
    aten._assert_async.msg(~(envelope[margin:end].abs() < _LEAST_ENVELOPE).any(), "istft: window overlap add min")
    return result


def is_unused_check(node: torch.fx.Node) -> bool:
    """A check that has users may still be merged with an equal one, or be computed again.

    A gradient's formula repeats only checks that its forward operator has made, so it stays dead code.
    """
    return node.target is aten._assert_async.default or (
        not node.users and not _is_in_backward(node) and _may_raise(node)
    )


def is_impure(usual: Callable[..., bool], node: torch.fx.Node, *args: Any, **kwargs: Any) -> bool:
    return usual(node, *args, **kwargs) or is_unused_check(node)
