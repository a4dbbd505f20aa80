"""Greedy decoding with distilgpt2 as one program: captured, saved, loaded, and compared with `generate`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import spotweld

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "Hello",
    "The quickest way to make a neural network run faster is",
    "The village lay at the foot of the mountain, and every spring, when the snow melted and the river rose over the "
    "old stone bridge, the people who lived there would",
]


class GreedyDecoder(torch.nn.Module):
    """Continues a prompt until the end token, or for `limit` tokens."""

    def __init__(self, model: transformers.GPT2LMHeadModel, limit: int) -> None:
        super().__init__()
        self.model = model
        self.limit = limit
        self.heads = model.config.n_head
        self.width = model.config.n_embd // self.heads
        self.end = model.config.eos_token_id

    def next_token(self, tokens: torch.Tensor, positions: torch.Tensor, caches: list[torch.Tensor]) -> torch.Tensor:
        """Also writes the keys and values of `tokens` into each layer's cache."""
        gpt: Any = self.model.transformer
        x = gpt.wte(tokens) + gpt.wpe(positions)
        visible = torch.arange(caches[0].shape[2]) <= positions[:, None]
        for block, cache in zip(gpt.h, caches, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).view(-1, 3, self.heads, self.width).permute(1, 2, 0, 3)
            cache.index_copy_(2, positions, qkv[1:])
            mixed = F.scaled_dot_product_attention(qkv[:1], cache[:1], cache[1:], visible)
            x = x + block.attn.c_proj(mixed[0].transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return torch.argmax(self.model.lm_head(gpt.ln_f(x[-1:])), -1)

    def forward(self, prompt: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The new tokens, followed by padding, and how many there are."""
        length = prompt.shape[0]
        caches = [torch.zeros(2, self.heads, length + self.limit, self.width) for _ in self.model.transformer.h]
        first = self.next_token(prompt, torch.arange(length), caches)

        def unfinished(count: torch.Tensor, last: torch.Tensor, _tokens: torch.Tensor) -> torch.Tensor:
            return ((count < self.limit) & (last != self.end)).all()

        def step(count: torch.Tensor, last: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
            token = self.next_token(last, count + (length - 1), caches)
            return count + 1, token, tokens.index_copy(0, count, token)

        count, _, tokens = torch.while_loop(unfinished, step, (torch.tensor([1]), first, first.repeat(self.limit)))
        return tokens, count


def seconds(run: Callable[[torch.Tensor], object], prompt: torch.Tensor) -> float:
    start = time.perf_counter()
    run(prompt)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--limit", type=int, default=32, help="the most new tokens (default: 32)")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.GPT2LMHeadModel.from_pretrained(MODEL).eval()
    longest = model.config.n_positions - arguments.limit

    start = time.perf_counter()
    program = spotweld.capture(
        GreedyDecoder(model, arguments.limit),
        (torch.arange(16),),
        dynamic_shapes={"prompt": {0: torch.export.Dim("length", min=1, max=longest)}},
        freeze=True,
        fallback=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "distilgpt2.weld")
        program.save(path)
        print(f"Captured and saved {path.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s")
        loaded = spotweld.load(path)

    def ours(prompt: torch.Tensor) -> list[int]:
        tokens, count = loaded(prompt)
        return list(tokens[:count].tolist())

    def theirs(prompt: torch.Tensor) -> list[int]:
        tokens = model.generate(
            prompt[None],
            attention_mask=torch.ones_like(prompt[None]),
            max_new_tokens=arguments.limit,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        return list(tokens[0, len(prompt) :].tolist())

    for text in arguments.prompts:
        prompt = torch.tensor(tokenizer.encode(text))
        tokens = ours(prompt)
        if tokens != theirs(prompt):
            raise SystemExit(f"The tokens for {text!r} differ from eager's.")
        rounds = [(seconds(ours, prompt), seconds(theirs, prompt)) for _ in range(3)]
        fast, slow = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
        print(f"\n{text + tokenizer.decode(tokens)!r}")
        print(
            f"{len(prompt)} + {len(tokens)} tokens, the same as eager's: "
            f"Spotweld {fast:.0f} ms, generate {slow:.0f} ms, {slow / fast:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
