"""Saves SmolLM2 with its cache as state, and answers two questions from the one file, with eager's tokens."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import spotweld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Name three rivers in Europe."]
CAPACITY = 512  # Tokens in the cache.


def save(model: Any, path: Path) -> None:
    """The file's one entry reads any number of tokens: a prompt, or the latest token."""
    config = model.config
    cache = transformers.StaticCache(config, max_cache_len=CAPACITY)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.float32, torch.device("cpu"))

    def next_token(tokens: torch.Tensor) -> torch.Tensor:
        return torch.argmax(model(tokens, cache=cache, logits_to_keep=1).logits, -1)

    length = torch.export.Dim("length", min=1, max=CAPACITY)
    example = torch.zeros(1, 32, dtype=torch.int64)
    spotweld.capture(next_token, (example,), dynamic_shapes=[{1: length}]).save(path)


def answer(next_token: Callable[[torch.Tensor], torch.Tensor], prompt: torch.Tensor, end: int, limit: int) -> list[int]:
    tokens = [next_token(prompt)]
    while len(tokens) < limit and tokens[-1] != end:
        tokens.append(next_token(tokens[-1]))
    return [int(token) for token in tokens]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--limit", type=int, default=32, help="the most new tokens (default: 32)")
    parser.add_argument("--file", type=Path, help="where to keep the saved file")
    arguments = parser.parse_args()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    with tempfile.TemporaryDirectory() as folder:
        path, start = arguments.file or Path(folder, "chat.weld"), time.perf_counter()
        save(model, path)
        print(f"Captured and saved {path.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - start:.0f} s")
        session = spotweld.load(path).session()

    for question in arguments.questions:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        prompt = chat["input_ids"]
        session.reset()
        tokens = answer(session, prompt, tokenizer.eos_token_id, arguments.limit)
        expected = model.generate(**chat, max_new_tokens=arguments.limit, do_sample=False)[0, prompt.shape[1] :]
        if tokens != expected.tolist():
            raise SystemExit(f"The tokens for {question!r} differ from eager's.")
        print(
            f"\n{question}\n{tokenizer.decode(tokens)!r}\n{prompt.shape[1]} + {len(tokens)} tokens, the same as eager's"
        )


if __name__ == "__main__":
    main()
