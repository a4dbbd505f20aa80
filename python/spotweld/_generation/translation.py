"""Turns the logits processors and stopping criteria that transformers has built into the runtime's settings.

Those objects are all that transformers' loop would go by. So if each has its counterpart, no setting is lost.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from spotweld._generation.library import criteria, processors

# In the order in which the runtime applies them. Those of one group commute. With each one's setting and attribute.
_STAGES: list[dict[type, tuple[str, str]]] = [
    {processors.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "penalty")},
    {
        processors.NoRepeatNGramLogitsProcessor: ("no_repeat_ngram_size", "ngram_size"),
        processors.NoBadWordsLogitsProcessor: ("bad_words_ids", "sequence_bias"),
        processors.MinLengthLogitsProcessor: ("min_length", "min_length"),
        processors.MinNewTokensLengthLogitsProcessor: ("min_new_tokens", "min_new_tokens"),
    },
    {processors.ForcedBOSTokenLogitsProcessor: ("forced_bos_token_id", "bos_token_id")},
    {processors.ForcedEOSTokenLogitsProcessor: ("forced_eos_token_id", "eos_token_id")},
    {
        processors.SuppressTokensLogitsProcessor: ("suppress_tokens", "suppress_tokens"),
        processors.SuppressTokensAtBeginLogitsProcessor: ("begin_suppress_tokens", "begin_suppress_tokens"),
    },
    {processors.TemperatureLogitsWarper: ("temperature", "temperature")},
    {processors.TopKLogitsWarper: ("top_k", "top_k")},
    {processors.TopPLogitsWarper: ("top_p", "top_p")},
    {processors.MinPLogitsWarper: ("min_p", "min_p")},
]
_CRITERIA: dict[type, str] = {
    criteria.MaxLengthCriteria: "max_length",
    criteria.MaxTimeCriteria: "max_time",
    criteria.EosTokenCriteria: "eos_token_id",
}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _agrees(processor: Any, name: str, settings: dict[str, Any], mask: torch.Tensor) -> bool:
    """Whether its other attributes are what the runtime assumes."""
    length, ends = mask.shape[1], settings.get("eos_token_id", [])
    padding = (mask != 0).int().argmax(1).tolist()
    assumed: dict[str, list[Any]] = {
        "filter_value": [-math.inf],
        "min_tokens_to_keep": [1],
        "prompt_length_to_skip": [length],
        "max_length": [settings.get("max_length")],
        "begin_index": [2 if length == 1 and "forced_bos_token_id" in settings else length],
        "prompt_ignore_length": [padding] if any(padding) else [padding, None, 0],
        "eos_token_id": [ends] if name != "forced_eos_token_id" else [settings[name]],
    }
    if name == "bad_words_ids" and any([end] in settings[name] for end in ends):
        return False
    return all(_plain(getattr(processor, key, values[0])) in values for key, values in assumed.items())


def translate(steps: Sequence[Any], stops: Sequence[Any], mask: torch.Tensor) -> dict[str, Any] | None:
    """None if the runtime lacks one of them. `mask` is the prompt's."""
    settings: dict[str, Any] = {}
    for stop in stops:
        if (name := _CRITERIA.get(type(stop))) is None or name in settings:
            return None
        settings[name] = _plain(getattr(stop, name))
    stages, named = list(_STAGES), []
    for step in steps:
        while stages and type(step) not in stages[0]:
            del stages[0]
        if not stages or (row := stages[0][type(step)])[0] in settings:
            return None
        settings[row[0]] = value = _plain(getattr(step, row[1]))
        if row[0] == "bad_words_ids":
            settings[row[0]] = [list(word) for word in dict(value)]
        named.append((step, row[0]))
    if "max_length" not in settings or not all(_agrees(step, name, settings, mask) for step, name in named):
        return None
    if "min_new_tokens" in settings:
        settings["min_length"] = max(settings.get("min_length", 0), mask.shape[1] + settings.pop("min_new_tokens"))
    return {"top_k": 0} | settings
