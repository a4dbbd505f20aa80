"""What a saved model has beside its entries: its settings, and its tokenizer with the chat template."""

import json
from typing import Any

from spotweld._base.errors import UnsupportedError
from spotweld._generation.library import generation, transformers
from spotweld._runtime import generating, text

# They tell transformers how to compute, or matter only to decoding methods that the runtime refuses anyway.
_METHODS = ("assistant_", "num_assistant_", "cache_", "max_cache_", "compile_", "disable_", "prefill_", "target_")
_DECODER_PROMPT = ("forced_decoder_ids", "language", "task", "lang_to_id", "task_to_id", "no_timestamps_token_id")


def settings_of(model: Any) -> dict[str, Any]:
    """Entries that are no settings of transformers' are data for a model's own `generate`."""
    known = {*vars(transformers.GenerationConfig()), *_DECODER_PROMPT * model.config.is_encoder_decoder}
    given = generating.settings_in(model.generation_config)
    return {name: value for name, value in given.items() if name in known and not name.startswith(_METHODS)}


def returns_prompt(model: Any, source: str | None) -> bool:
    """A model of speech with a `generate` of its own returns only the text."""
    return source != "input_features" or type(model).generate is generation.GenerationMixin.generate


def _tokenizer_files(given: Any) -> dict[str, bytes]:
    tokenizer = given if hasattr(given, "special_tokens_map") else getattr(given, "tokenizer", given)  # A processor's.
    if not hasattr(tokenizer, "special_tokens_map"):
        raise TypeError(f"tokenizer must be one of transformers', not a {type(given).__name__}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedError(
            f"a {type(tokenizer).__name__} is not built on the tokenizers package, so it cannot be saved"
        )
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    template = tokenizer.chat_template or getattr(given, "chat_template", None)
    config: dict[str, Any] = {
        name: str(token) for name, token in tokenizer.special_tokens_map.items() if not isinstance(token, list)
    }
    config["chat_template"] = template.get("default") if isinstance(template, dict) else template
    return {text.TOKENIZER: text.pack(definition), text.CONFIG: text.pack(config)}


def for_file(model: Any, description: dict[str, Any], tokenizer: Any) -> dict[str, bytes]:
    files = {} if tokenizer is None else _tokenizer_files(tokenizer)
    whole = description | {"settings": settings_of(model)}
    return {generating.DESCRIPTION: generating.to_json(whole).encode()} | files
