"""Loads a model and its tokenizer for `spotweld compile`. None of the model's own code is run."""

import os
from typing import Any

from spotweld._base.errors import UnsupportedError
from spotweld._generation.library import transformers

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
)


def _auto_class(config: Any) -> Any:
    kinds = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"]
    names = ["Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText"]
    for kind, name in zip(kinds, names, strict=True) if config.is_encoder_decoder else [("CAUSAL_LM", "CausalLM")]:
        if type(config) in getattr(transformers, f"MODEL_FOR_{kind}_MAPPING"):
            return getattr(transformers, f"AutoModelFor{name}")
    raise UnsupportedError(f"a model of the type {config.model_type!r} does not generate text")


def load(name: str, dtype: str | None) -> tuple[Any, Any]:
    """The tokenizer is None if a folder has none."""
    is_folder = os.path.isdir(name)
    if is_folder and not os.path.exists(os.path.join(name, "config.json")):
        raise ValueError(f"the folder {name!r} has no config.json, so it is not from a model's save_pretrained")
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model, report = _auto_class(config).from_pretrained(
        name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers has made them up.
        raise ValueError(f"{name!r} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]!r}")
    if is_folder and not any(os.path.exists(os.path.join(name, file)) for file in _VOCABULARIES):
        return model, None
    return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
