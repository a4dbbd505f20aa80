"""Ranks sentences against a query with all-MiniLM-L6-v2, compiled by Spotweld, and compares it with eager."""

import statistics
import time
import zlib
from collections.abc import Callable

import huggingface_hub
import torch
import transformers

from spotweld._tools import testing

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner opens at seven.",
    "Fusing operators speeds up deep learning inference.",
    "She runs five kilometres every morning.",
    "Quantised models need less memory and less time.",
    "The river floods the valley each spring.",
]

Tokens = dict[str, torch.Tensor]


def hub_answers() -> bool:
    """Asks once. With no network, loading would retry each file for half a minute."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"), timeout=60)
    except Exception:  # The classes are those of the hub's HTTP library, which changes between releases.
        return False
    return True


def pretrained(texts: list[str]) -> tuple[torch.nn.Module, Tokens]:
    offline = not hub_answers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
    model = transformers.AutoModel.from_pretrained(MODEL, local_files_only=offline)
    return model, dict(tokenizer(texts, padding=True, return_tensors="pt"))


def untrained(texts: list[str]) -> tuple[torch.nn.Module, Tokens]:
    """The same architecture with random weights, and a hash of each word for its token."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    rows = [[1 + zlib.crc32(word.encode()) % (config.vocab_size - 1) for word in text.split()] for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return transformers.BertModel(config), {"input_ids": ids, "attention_mask": (ids != 0).long()}


def seconds(run: Callable[[Tokens], object], tokens: Tokens) -> float:
    start = time.perf_counter()
    run(tokens)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    texts = [QUERY, *SENTENCES]
    try:
        model, tokens = pretrained(texts)
    except OSError:
        print(f"Could not download {MODEL}, so the weights are random and the ranking means nothing.\n")
        model, tokens = untrained(texts)
    model.eval()

    def embed(tokens: Tokens) -> torch.Tensor:
        states = model(**tokens).last_hidden_state
        mask = tokens["attention_mask"].unsqueeze(-1)
        return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))

    # With `fullgraph` and without `fallback`, anything left to eager is an error.
    fast = torch.compile(embed, backend="spotweld", fullgraph=True, options={"fallback": False, "freeze": True})
    with testing.record() as record:
        first_call = seconds(fast, tokens)
    kernels = sum(program.kernel_count for program in record.compiled)
    embeddings = fast(tokens)

    print(f"Query: {QUERY}")
    scores = (embeddings[1:] @ embeddings[0]).tolist()
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    # The two take turns, so a busy machine slows both alike.
    rounds = [(seconds(fast, tokens), seconds(embed, tokens)) for _ in range(50)]
    ours, eager = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"\nCompile time        {first_call:.2f} s (the whole first call, with PyTorch's tracing)")
    print(f"Kernels             {kernels} distinct, in {record.launches} launches, and no operator left to eager")
    print(f"Latency             {ours * 1e3:.2f} ms, against {eager * 1e3:.2f} ms in eager ({eager / ours:.2f}x)")
    print(f"Largest difference  {(embeddings - embed(tokens)).abs().max():.1e}")


if __name__ == "__main__":
    main()
