"""Compares `Steps` with the model on a few tokens, in eager.

A trace is faithful to the function, but the function assumes that the model is causal and keeps all that it remembers
in the cache. A model that breaks this would give wrong tokens and no error.
"""

from typing import Any

import torch

from spotweld._base.errors import UnsupportedError
from spotweld._generation import rotary
from spotweld._generation.steps import Steps, copy_with

_TOKENS, _FIRST_CHUNK, _PADDING = 6, 4, 2
# Relative to the largest logit. In 16 bits, rounding alone may send a token to another expert.
_TOLERANCE, _TOLERANCE_IN_16_BITS, _SAME = 2e-3, 0.25, 1e-5


def _differs(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    got, want = (torch.cat([x[0], x[1, _PADDING:]]).float() for x in (got, want))
    finite = want.isfinite() & (want.abs() < 1e4)  # A model may rule tokens out with a huge number.
    return not bool(((got - want)[finite].abs() <= tolerance * want.where(finite, 0).abs().max()).all())


def check_steps(model: Any, steps: Steps) -> bool:
    """Returns whether the model's own positions skip padding."""
    reference, prefix = copy_with(model, lambda tensor: tensor), steps.prefix
    config = model.config.get_text_config(decoder=True)
    tokens = torch.arange(2 * _TOKENS).view(2, -1) * 7 % (config.vocab_size - 1)
    tokens[tokens == (getattr(config, "pad_token_id", None) or 0)] += 1  # Some models take it for no position.
    rotary.keep_steady(reference)
    mask = torch.arange(_TOKENS) >= torch.tensor([[0], [_PADDING]])
    given = {f"{prefix}input_ids": tokens, f"{prefix}attention_mask": mask.long(), "use_cache": False}
    memory = [x.repeat_interleave(2, 0) for x in steps.memory]
    if (source := steps.source) is not None:
        given |= source.for_encoder(*(x.repeat_interleave(2, 0) for x in source.example()))
    want = reference(**given, return_dict=True).logits

    positions = torch.arange(_TOKENS).repeat(2, 1)
    skips_padding = steps.takes_positions and _differs(
        reference(**given, **{f"{prefix}position_ids": positions}, return_dict=True).logits, want, _SAME
    )
    if skips_padding:
        positions = (mask.cumsum(1) - 1).clamp(min=0)

    held = [x.to(model.dtype).zero_() for x in steps.empty_cache(2, _TOKENS, steps.memory)]
    got = [
        steps.decode(tokens[:, a:b], positions[:, a:b], mask[:, :b], torch.arange(b - a), held, memory)
        for a, b in ((0, _FIRST_CHUNK), (_FIRST_CHUNK, _TOKENS))
    ]
    if _differs(torch.cat(got, 1), want, _TOLERANCE if model.dtype.itemsize > 2 else _TOLERANCE_IN_16_BITS):
        raise UnsupportedError(
            "it gives other logits when it reads a sequence in two parts through a cache of keys and values. "
            "So it is not causal, or it remembers something else"
        )
    return skips_padding
