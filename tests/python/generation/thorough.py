"""Compares greedy tokens with eager's in float32, for every tiny architecture and for real models."""

import argparse
import functools
import sys
import tempfile
import traceback
import wave
from pathlib import Path

import numpy as np
import tiny_models
import torch
import transformers

import spotweld

SPEECH = Path(__file__).parents[3] / "examples" / "speech.wav"
REAL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "openai/whisper-tiny": transformers.AutoModelForSpeechSeq2Seq,
}
TEXTS = ["translate English to German: The river floods the valley each spring.", "summarize: A short one"]


def batches_for(name, model):
    if model.main_input_name == "input_features":
        with wave.open(str(SPEECH)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        extract = transformers.AutoFeatureExtractor.from_pretrained(name)
        return [extract(x, sampling_rate=16_000, return_tensors="pt") for x in ([samples], [samples[:24_000], samples])]
    side = "right" if model.config.is_encoder_decoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return [tokenizer(texts, padding=True, return_tensors="pt") for texts in (TEXTS[:1], TEXTS)]


def check_real(name):
    model = REAL[name].from_pretrained(name, dtype=torch.float32)
    compiled = spotweld.for_generation(model)
    with tempfile.TemporaryDirectory() as folder:
        compiled.save(path := Path(folder, "model.weld"), ["avx2"])
        loaded = spotweld.load(path)
    for batch in batches_for(name, model):
        want, *others = (x.generate(**batch, max_new_tokens=32).tolist() for x in (model, compiled, loaded))
        assert others == [want, want], f"eager gives {want}, but the compiled and the loaded model give {others}"


def check_tiny(kind):
    model = tiny_models.make(kind)
    tiny_models.compare_with_eager(model, spotweld.for_generation(model, max_length=32))


def main():
    checks = {kind: functools.partial(check_tiny, kind) for kind in tiny_models.TESTED | tiny_models.MORE}
    checks |= {name: functools.partial(check_real, name) for name in REAL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(checks)}")
    names = parser.parse_args().names or list(checks)
    if unknown := set(names) - checks.keys():
        parser.error(f"there is no check {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    for name in names:
        try:
            checks[name]()
            print(f"{name}: eager's tokens", flush=True)
        except Exception:
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-2)}", flush=True)
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
