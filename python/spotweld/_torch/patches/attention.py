"""Traces attention with eager's strides, and on a GPU as the one operator that Spotweld has rules for.

There PyTorch would choose among three, each with results that only its own backward kernel understands. What the one
cannot take, such as dropout, is traced as plain arithmetic.
"""

import functools
import math
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._torch.api.operators import Operator
from spotweld._torch.api.symints import empty_like_example, example, has_example
from spotweld._torch.patches.patching import COMPOSITE
from spotweld._torch.strides.results import like_fused_attention

aten = torch.ops.aten
Tensor = torch.Tensor


def _scores(query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float) -> Tensor:
    scores = query.to(torch.promote_types(query.dtype, torch.float32))
    scores = scores @ _for_each_head(key, scores).mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    return scores if mask is None else scores + mask


def _for_each_head(shared: Tensor, like: Tensor) -> Tensor:
    return shared.repeat_interleave(like.shape[1] // shared.shape[1], 1).to(like.dtype)


def _scale_of(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def forward_in_eager(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    if dropout_p:
        raise RuntimeError("this attention operator has no dropout")
    scores = _scores(query, key, is_causal, attn_mask, _scale_of(query, scale))
    total = scores.logsumexp(-1)
    total = total.masked_fill(total == -math.inf, 0)
    return torch.empty_like(query).copy_((scores - total[..., None]).exp() @ _for_each_head(value, scores)), total


def backward_in_eager(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scale = _scale_of(query, scale)
    weights = (_scores(query, key, is_causal, attn_mask, scale) - logsumexp[..., None]).exp()
    gradient = gradient.to(weights.dtype)
    scores = weights * (gradient @ _for_each_head(value, weights).mT - (gradient * out).sum(-1, keepdim=True)) * scale

    def over_groups(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (key.shape[1], -1)).sum(2).to(key.dtype)

    return (
        (scores @ _for_each_head(key, weights)).to(query.dtype),
        over_groups(scores.mT @ query.to(weights.dtype)),
        over_groups(weights.mT @ gradient),
    )


@functools.cache
def _give_eager_kernels() -> torch.library.Library:
    """For graphs that then run in eager after all. The kernels last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention_for_cpu", forward_in_eager, "CUDA")
    library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", backward_in_eager, "CUDA")
    return library


def _is_plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, grouped: bool) -> bool:
    """PyTorch has the errors, and the broadcasts, of all else."""
    alike = all(x.dim() == 4 and (x.dtype, x.device) == (query.dtype, query.device) for x in (query, key, value))
    if not alike or query.is_nested or not query.is_floating_point() or key.shape != value.shape:
        return False
    if mask is not None and (is_causal or mask.requires_grad or mask.dtype not in (torch.bool, query.dtype)):
        return False
    heads = query.shape[1] % key.shape[1] == 0 if grouped else query.shape[1] == key.shape[1]
    return bool(heads and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3]) and key.numel() > 0)


def _is_fused_at_the_example(arguments: tuple[Any, ...], grouped: bool) -> bool:
    """On the CPU, a trace takes plain arithmetic where it cannot prove that sizes are equal, or that none is 0."""
    numbers = [number for x in arguments if isinstance(x, Tensor) for number in (*x.shape, *x.stride())]
    if not any(map(has_example, numbers)) or None in map(example, numbers):
        return False

    def sample(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        made = empty_like_example(x, "cpu").requires_grad_(x.requires_grad)
        return made[None] if arguments[0].dim() == 3 else made

    with _disable_current_modes():
        choice = torch._fused_sdp_choice(*map(sample, arguments), enable_gqa=grouped)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


def attend(
    op: Operator,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    usual = functools.partial(op._op_dk, COMPOSITE)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    grouped = options.get("enable_gqa", False)
    if query.is_nested:
        return usual(*arguments, **options)
    if not query.is_cuda:
        result = usual(*arguments, **options)
        return like_fused_attention(query, result) if _is_fused_at_the_example(arguments, grouped) else result
    if dropout_p != 0 or not _is_plain(query, key, value, attn_mask, is_causal, grouped):
        with sdpa_kernel(SDPBackend.MATH):
            return like_fused_attention(query, usual(*arguments, **options))
    _give_eager_kernels()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
    )[0]
