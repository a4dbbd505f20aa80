"""What a server pays for a saved language model: the file, the time to load it, and memory for sessions and processes.

Run it as `python -m benchmarks.serving`. It saves SmolLM2-135M behind a static cache, and measures each figure in new
processes that import no torch.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import spotweld

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 2048
PROMPT = np.arange(100, 132).reshape(1, -1)
NEW_TOKENS = 32
SESSIONS = 8
PROCESSES = 4
REPEATS = 5
MIB = 2**20

T = TypeVar("T")


def _generate(step: Callable[[Any], Any]) -> list[int]:
    tokens = [int(step(PROMPT).argmax())]
    while len(tokens) < NEW_TOKENS:
        tokens.append(int(step(np.array([tokens[-1:]])).argmax()))
    return tokens


def _save(path: Path) -> tuple[int, int, list[int]]:
    """Returns the bytes of the weights and of one token's keys and values, and eager's tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    config = model.config
    cache = transformers.StaticCache(config, max_cache_len=CAPACITY)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.float32, torch.device("cpu"))

    def step(tokens: torch.Tensor) -> Any:
        return model(tokens, cache=cache, logits_to_keep=1).logits

    with torch.no_grad():
        shapes = ({1: torch.export.Dim("n", min=1, max=512)},)
        spotweld.capture(step, (torch.from_numpy(PROMPT),), dynamic_shapes=shapes, freeze=True).save(path)
        tokens = _generate(lambda ids: step(torch.from_numpy(ids)))
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    return sum(weight.nbytes for weight in model.parameters()), token_bytes, tokens


def _memory(*fields: str) -> int:
    rows = (line.split() for line in Path("/proc/self/smaps_rollup").read_text().splitlines())
    return 1024 * sum(int(row[1]) for row in rows if row[0].rstrip(":") in fields)


def _first_result(path: Path, mmap: bool) -> float:
    start = time.perf_counter()
    spotweld.load(path, mmap=mmap)(PROMPT[:, :1])
    return time.perf_counter() - start


def _conversations(path: Path, expected: list[int]) -> tuple[int, float]:
    """Returns the resident bytes that they add, and the median time of one."""
    before = _memory("Rss")
    module = spotweld.load(path)
    sessions, seconds = [module.session() for _ in range(SESSIONS)], []
    for session in sessions:
        start = time.perf_counter()
        assert _generate(session) == expected, "a session gave other tokens than eager"
        seconds.append(time.perf_counter() - start)
    return _memory("Rss") - before, statistics.median(seconds)


def _private_bytes(path: Path, together: Any) -> int:
    before = _memory("Private_Clean", "Private_Dirty")
    module = spotweld.load(path, mmap=True)
    _generate(module)
    together.wait()  # A page counts as shared only while another process has it too.
    added = _memory("Private_Clean", "Private_Dirty") - before
    together.wait()
    return added


def _in_new_processes(count: int, work: Callable[..., T], *arguments: Any) -> list[T]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(work, *arguments) for _ in range(count)]]


def report(path: Path) -> None:
    ((weights, token_bytes, tokens),) = _in_new_processes(1, _save, path)
    size, written = path.stat().st_size, token_bytes * (PROMPT.size + NEW_TOKENS - 1)
    print(f"File: {size / MIB:.1f} MiB, {size / weights:.3f} times the weights")
    for mmap in (False, True):
        seconds = [_in_new_processes(1, _first_result, path, mmap)[0] for _ in range(REPEATS)]
        print(f"Loading to the first result, mmap={mmap}: {1000 * statistics.median(seconds):.0f} ms")
    ((resident, conversation),) = _in_new_processes(1, _conversations, path, tokens)
    share = (resident - SESSIONS * written) / weights
    print(f"{SESSIONS} sessions: {resident / MIB:.1f} MiB, which without their state is {share:.3f} times the weights")
    print(f"A prompt of {PROMPT.size} tokens and {NEW_TOKENS} new ones: {1000 * conversation:.0f} ms")
    with multiprocessing.get_context("spawn").Manager() as manager:
        private = max(_in_new_processes(PROCESSES, _private_bytes, path, manager.Barrier(PROCESSES, timeout=600)))
    print(
        f"{PROCESSES} processes with mmap=True: each adds at most {private / MIB:.1f} MiB of private memory, "
        f"which without its state is {(private - written) / size:.1%} of the file"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="save the model here, and not in a temporary folder")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as folder:
        report(keep or Path(folder, "model.weld"))


if __name__ == "__main__":
    main()
