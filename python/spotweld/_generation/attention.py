"""The attention that a model uses while it is traced.

It means what transformers' "sdpa" does. That one takes shortcuts for one query and for absent masks, each of which
would cost a trace of its own, and it repeats the keys of grouped heads.
"""

from typing import Any

import torch

from spotweld._generation.library import masks, transformers

_NAME = "spotweld"


def _mask(attention_mask: Any = None, **kwargs: Any) -> Any:
    if kwargs.get("allow_is_bidirectional_skip") and attention_mask is None and kwargs.get("local_size") is None:
        return None
    kwargs |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask = masks.sdpa_mask(**kwargs)
    return mask if attention_mask is None else mask & attention_mask[:, None, None, :]  # A view, and no gather.


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if softcap is not None:
        raise ValueError("sdpa has no softcap; load the model with attn_implementation='eager'")
    mask = attention_mask
    if mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        queries, keys = query.shape[2], key.shape[2]
        mask = torch.arange(keys) <= torch.arange(queries)[:, None] + (keys - queries)
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, torch.finfo(position_bias.dtype).min)
    elif position_bias is not None:
        mask = position_bias if mask is None else position_bias + mask
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return result.transpose(1, 2).contiguous(), None


def install(model: Any) -> None:
    """A part that does not use transformers' attention interface, or that uses eager attention, stays as it is."""
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, _mask)

    def choose(part: Any) -> Any:
        own = part.config._attn_implementation
        if own == "eager" or not part._can_set_attn_implementation():
            return own
        return _NAME if part._supports_sdpa else "eager"

    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    for part, name in [(part, choose(part)) for part in parts]:  # Setting one also sets those within it.
        part.config._attn_implementation = name
