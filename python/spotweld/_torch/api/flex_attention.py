"""The operators behind `flex_attention`, written in ATen operators on whole matrices of scores.

Eager ignores a BlockMask's lists of blocks, and so does this: the compiler finds what to skip from the mask function.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_definitions: Any = importlib.import_module("torch._higher_order_ops.flex_attention")
_BATCHING_KEYS = ("FuncTorchBatched", "FuncTorchBatchedDecomposition")


def _attend(scores: Tensor, visible: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mixed values, the log-sum-exp and the largest score."""
    scores = scores.where(visible, -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1).to(value.dtype) @ value, scores.logsumexp(-1), scores.amax(-1)


def _new_results(scores: Tensor, _visible: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    queries = scores.shape[:-1]
    return value.new_empty((*queries, value.shape[-1])), scores.new_empty(queries), scores.new_empty(queries)


_library = torch.library.Library("spotweld", "FRAGMENT")
_library.define("attend(Tensor scores, Tensor visible, Tensor value) -> (Tensor, Tensor, Tensor)")
_library.impl("attend", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("spotweld::attend", _new_results, lib=_library)


def unbatched_operator(function: torch.fx.GraphModule) -> Any:
    """One that vmap would call for each score in turn, or None."""
    for node in function.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.all_input_nodes:
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
            takes_tensors = any(isinstance(x.meta.get("val"), Tensor) for x in node.all_input_nodes)
            if takes_tensors and not any(has_kernel(node.target.name(), key) for key in _BATCHING_KEYS):
                return node.target
    return None


def _for_each_score(function: Callable[..., Any], scores: Tensor, takes_score: bool, captured: Sequence[Any]) -> Any:
    positions = [torch.arange(size, device=scores.device) for size in scores.shape]
    for dim in reversed(range(4)):
        mapped = [0] * takes_score + [0 if other == dim else None for other in range(4)] + [None] * len(captured)
        function = torch.vmap(function, tuple(mapped))
    return function(*[scores] * takes_score, *positions, *captured)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: object,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The last two results are logarithms to base 2."""
    batch, heads = query.shape[:2]
    key, value = (x.repeat_interleave(heads // x.shape[1], 1).expand(batch, -1, -1, -1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).mT * scale
    visible = _for_each_score(block_mask[-1], scores, False, mask_captures)
    scores = _for_each_score(score_mod, scores, True, score_captures)
    scores = scores.to(torch.promote_types(scores.dtype, wide))
    mixed, total, largest = torch.ops.spotweld.attend(scores, visible, value.to(query.dtype))
    return _definitions._permute_strides(mixed, query.stride()), total / math.log(2), largest / math.log(2)


def backward(*arguments: Any) -> Any:
    return _definitions.sdpa_dense_backward(*arguments)


def add_into_zeros(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """The gradient of a tensor that a score function indexes."""
    return values.new_zeros(shape).index_put(list(indices), values, accumulate=True) if indices else values.sum()
