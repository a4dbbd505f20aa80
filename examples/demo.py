"""Compiles SmolLM2-135M-Instruct in 8 bits, streams an answer, and compares its speed with eager's."""

import argparse
import time
from typing import Any

import huggingface_hub
import torch
import transformers

import spotweld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EAGER_TOKENS = 24  # Enough to time it.


def hub_answers() -> bool:
    """Asks once. With no network, loading would retry each file for half a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"), timeout=60)
    except Exception:  # The classes are those of the hub's HTTP library, which changes between releases.
        return False
    return True


def pretrained(question: str) -> tuple[Any, Any, torch.Tensor]:
    offline = not hub_answers()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, local_files_only=offline)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return model, transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), prompt["input_ids"]


def untrained() -> tuple[Any, None, torch.Tensor]:
    """The same architecture with random weights."""
    torch.manual_seed(0)
    sizes: Any = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval(), None, torch.arange(100, 136)[None]


class Clock:
    """A streamer that notes when each token comes, and passes it on."""

    def __init__(self, streamer: Any) -> None:
        self._streamer = streamer
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())
        if self._streamer is not None:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def tokens_per_second(self) -> float:
        """After the first, which waits for the prompt to be read."""
        return (len(self._times) - 2) / (self._times[-1] - self._times[1])


def speed(model: Any, prompt: torch.Tensor, most: int, streamer: Any = None) -> float:
    clock = Clock(streamer)
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=2, max_new_tokens=most, streamer=clock
    )
    return clock.tokens_per_second()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    question = parser.parse_args().question
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, streamer, prompt = pretrained(question)
    except OSError:
        print(f"Could not download {MODEL}, so the weights are random and there is no answer to show.")
        model, streamer, prompt = untrained()

    print(f"Compiling {MODEL} in 8 bits.", flush=True)
    start = time.perf_counter()
    chat = spotweld.for_generation(model, quantize="int8")
    compiling = time.perf_counter() - start
    print(f"\n> {question}", flush=True)
    ours = speed(chat, prompt, 200, streamer)
    eager = speed(model, prompt, EAGER_TOKENS)
    print(f"\nCompile time  {compiling:.0f} s, once for every prompt and batch")
    print(f"Speed         {ours:.0f} tokens/s, against {eager:.0f} for eager in float32 ({ours / eager:.1f}x)")


if __name__ == "__main__":
    main()
