"""Chooses the longest sequence that a compiled model holds."""

from typing import Any

from spotweld._base.errors import UnsupportedError
from spotweld._generation import rotary
from spotweld._generation.steps import Steps

_DEFAULT = 4096  # For a model that states no limit.
_MOST = 2**24  # Beyond it, float32 cannot tell positions apart.


def choose_length(model: Any, steps: Steps, given: int | None) -> int:
    """A model may go past the length that it was trained for, unless it has a table of positions."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in ("max_target_positions", "max_position_embeddings"))
    stated = next((int(limit) for limit in limits if limit and limit > 1), None)
    steady = rotary.steady_length(model) or _MOST
    if given is None:
        return min(stated or _DEFAULT, steady)
    if type(given) is not int or not 2 <= given <= _MOST:
        raise ValueError(f"max_length must be an int from 2 to {_MOST}, not {given!r}")
    if given > steady:
        raise UnsupportedError(f"it changes its rotary frequencies after {steady} tokens, so that is its max_length")
    return stated if stated is not None and given > stated and not steps.reaches(stated + 1) else given
