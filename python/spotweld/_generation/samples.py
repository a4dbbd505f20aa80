"""The inputs with which a decoder's weights are calibrated: the user's tokens, or text that the model writes itself."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from spotweld._base import progress
from spotweld._base.errors import UnsupportedError
from spotweld._generation.steps import CHUNK, Steps

# Many short texts, since a step costs little more for many rows than for one. Random tokens left a quarter more error.
_TEXTS, _TEXT_LENGTH = 24, 64
_ROWS = 2  # Of each call. One row would need a trace of its own.


def _vocabulary(steps: Steps) -> int:
    return int(steps.model.config.get_text_config(decoder=True).vocab_size)


def _written(steps: Steps, length: int) -> torch.Tensor:
    """The same tokens each time. Each text goes on from a random token."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(_vocabulary(steps), (_TEXTS, length), generator=generator)
    start = steps.model.generation_config.bos_token_id
    given = 2 if start is not None and 0 <= start < _vocabulary(steps) else 1
    if given == 2:
        tokens[:, 0] = start
    held = steps.empty_cache(_TEXTS, length, [])
    for end in range(1, length):
        progress.note_step(f"writing calibration text, token {end} of {length}")
        positions, mask = torch.full((_TEXTS, 1), end - 1), torch.ones(_TEXTS, end, dtype=torch.bool)
        logits = steps.decode(tokens[:, end - 1 : end], positions, mask, torch.tensor([0]), held, [])[:, 0]
        if end >= given:
            chances = logits.nan_to_num()[:, : _vocabulary(steps)].softmax(-1)
            tokens[:, end] = torch.multinomial(chances, 1, generator=generator)[:, 0]
    return tokens.flatten()


def _tokens_in(text: Any, vocabulary: int) -> torch.Tensor:
    ids = text.get("input_ids") if isinstance(text, Mapping) else text
    if not isinstance(ids, torch.Tensor | list | tuple) or torch.as_tensor(ids).is_floating_point():
        raise TypeError(
            f"calibration takes token ids, such as [tokenizer(text).input_ids], not a {type(text).__name__}"
        )
    tokens = torch.as_tensor(ids).long()
    if isinstance(text, Mapping) and "attention_mask" in text:
        tokens = tokens[torch.as_tensor(text["attention_mask"]).bool()]
    if ((tokens < 0) | (tokens >= vocabulary)).any():
        raise ValueError(f"calibration has a token id outside the model's vocabulary of {vocabulary}")
    return tokens.flatten()


def _calls(steps: Steps, tokens: torch.Tensor, max_length: int) -> Iterator[tuple[Any, ...]]:
    """The texts are joined, and cut into rows."""
    count = min(CHUNK, max_length, len(tokens) // _ROWS)
    if count < 2:
        raise ValueError(f"calibration has {len(tokens)} tokens; give it a thousand or more")
    held = steps.empty_cache(_ROWS, max_length, [])
    positions, mask = torch.arange(count).repeat(_ROWS, 1), torch.ones(_ROWS, count, dtype=torch.bool)
    for rows in tokens.unfold(0, _ROWS * count, _ROWS * count):
        yield rows.view(_ROWS, count).clone(), positions, mask, torch.arange(count), held, []


def calibration_for(steps: Steps, max_length: int, quantize: str | None, given: Any) -> Iterable[Any] | None:
    """As `capture` takes it, for `Steps.decode`. `given` is the user's option."""
    if given is False or (given is None and (quantize != "int4" or steps.source is not None)):
        return None
    if steps.source is not None:
        raise UnsupportedError("calibration is only for models without an encoder")
    if given is None or given is True:
        return _calls(steps, _written(steps, min(_TEXT_LENGTH, max_length)), max_length)
    texts = [given] if isinstance(given, Mapping | torch.Tensor | str) or not isinstance(given, Iterable) else given
    tokens = [_tokens_in(text, _vocabulary(steps)) for text in texts]
    return _calls(steps, torch.cat([torch.zeros(0, dtype=torch.int64), *tokens]), max_length)
