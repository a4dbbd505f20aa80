"""Puts Spotweld under load. Each trial raises an AssertionError for a fault, and otherwise says what it did."""

import argparse
import concurrent.futures
import contextlib
import ctypes
import gc
import itertools
import os
import pickle
import random
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

import spotweld
from spotweld._base import devices
from spotweld._base.options import Options, read_environment
from spotweld._compile import program_cache
from spotweld._tools import testing

THREADS = 8
MAX_BYTES_PER_CALL = 8  # Less than the smallest allocation.
MAX_BYTES_PER_SESSION = 64  # Less than the least that a session allocates.
MAX_BYTES_PER_PROGRAM = 2048  # Less than a page of code.


def numbered(number: int) -> Callable[[Tensor], Tensor]:
    """No two compile to the same program."""
    return lambda x: (x * (1 + number / 1024)).softmax(-1).cumsum(0)


@torch.no_grad()
def from_many_threads(seconds: float) -> str:
    """Each thread calls a shared program through each front end, and now and then compiles one of its own."""
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)).requires_grad_(False)
    inputs = [torch.randn(64, 256) for _ in range(THREADS)]
    shared: list[Callable[[Tensor], Tensor]] = [
        spotweld.capture(model, (inputs[0],), freeze=True),
        torch.compile(model, backend="spotweld", options={"fallback": False}),
    ]
    with tempfile.TemporaryDirectory() as folder:
        spotweld.capture(model, (inputs[0],)).save(Path(folder, "model.weld"))
        shared.append(spotweld.load(Path(folder, "model.weld")))
    expected = [[program(x) for program in shared] for x in inputs]
    torch.testing.assert_close(expected, [[model(x)] * len(shared) for x in inputs], rtol=1e-4, atol=1e-4)
    numbers = itertools.count()
    deadline = time.monotonic() + seconds

    @torch.no_grad()
    def work(thread: int) -> int:
        calls = 0
        while calls == 0 or time.monotonic() < deadline:
            for program, want in list(zip(shared, expected[thread], strict=True)) * 20:
                assert torch.equal(program(inputs[thread]), want), "a shared program gave other bits"
                calls += 1
            f = numbered(next(numbers))
            torch.testing.assert_close(spotweld.capture(f, (inputs[thread],))(inputs[thread]), f(inputs[thread]))
        return calls

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        calls = sum(pool.map(work, range(THREADS)))
    return f"{THREADS} threads made {calls:,} calls and compiled {next(numbers):,} programs, all with right results"


class _Diary(nn.Module):
    """Its result depends on every call so far, through a position and a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 256), nn.Linear(256, 256)
        self.cache, self.position = torch.zeros(512, 256), torch.zeros(1, dtype=torch.int64)

    def forward(self, token: Tensor) -> Tensor:
        self.cache.index_copy_(0, self.position, self.table(token))
        self.position += 1
        return self.linear(self.cache).tanh().sum(0)  # type: ignore[no-any-return]


@torch.no_grad()
def _loaded_diary() -> spotweld.Module:
    with tempfile.TemporaryDirectory() as folder:
        spotweld.capture(_Diary(), (torch.tensor([0]),)).save(Path(folder, "diary.weld"))
        return spotweld.load(Path(folder, "diary.weld"))


def sessions_at_once(seconds: float) -> str:
    """Each thread holds one conversation again and again, and on the way copies, pickles, sets and fails."""
    module = _loaded_diary()
    tokens = torch.randint(50, (THREADS, 40, 1))
    expected = [list(map(module.session(), own)) for own in tokens]
    deadline = time.monotonic() + seconds

    def work(thread: int) -> int:
        chance, session, calls = random.Random(thread), module.session(), 0
        while calls == 0 or time.monotonic() < deadline:
            session.reset()
            for token, want in zip(tokens[thread], expected[thread], strict=True):
                match chance.randrange(12):
                    case 0:
                        session = session.copy()
                    case 1:
                        session = pickle.loads(pickle.dumps(session))
                    case 2:
                        state, session = session.state, module.session()
                        session.state.update(state)
                    case 3:
                        with contextlib.suppress(IndexError):
                            session.copy()(token + 50)
                assert torch.equal(session(token), want), "a session gave other bits"
                calls += 1
        return calls

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        calls = sum(pool.map(work, range(THREADS)))
    return f"{THREADS} threads made {calls:,} calls in sessions of their own, all with right results"


def _resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def _growth(what: str, count: int, allowed: int, work: Callable[[int], object]) -> str:
    """A quarter as many again come first, to fill what is bounded."""
    for number in range(count // 4):
        work(count + number)
    before = _resident_bytes()
    for number in range(count):
        work(number)
    grown = _resident_bytes() - before
    report = f"{count:,} {what}: resident memory changed by {grown / 1024:+,.0f} KiB"
    assert grown <= allowed * count, report
    return report


def memory_over_calls(count: int) -> str:
    x, f = torch.randn(8, 33), numbered(0)
    captured, compiled = spotweld.capture(f, (x,)), torch.compile(f, backend="spotweld")
    return _growth("calls through each front end", count, MAX_BYTES_PER_CALL, lambda _: (captured(x), compiled(x)))


def memory_over_sessions(count: int) -> str:
    module, token = _loaded_diary(), torch.tensor([1])

    def use_and_drop(_: int) -> None:
        session = module.session()
        session(token)
        session.copy().state["cache"]

    return _growth("sessions used and dropped", count, MAX_BYTES_PER_SESSION, use_and_drop)


def memory_over_programs(count: int) -> str:
    """Without the cache, which keeps the latest 1,024 on purpose."""
    x = torch.randn(8, 33)

    def compile_and_drop(number: int) -> None:
        spotweld.capture(numbered(number), (x,), cache=False)(x)

    return _growth("programs compiled and dropped", count, MAX_BYTES_PER_PROGRAM, compile_and_drop)


def _kill_during(work: Callable[[], object], seconds: float) -> None:
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            while True:
                work()
        finally:
            os._exit(1)
    time.sleep(seconds)
    os.kill(child, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), "the child failed by itself"


def killed_while_writing(count: int) -> str:
    """Children save two models over one file in turns, or write an entry of the cache, until they are killed."""
    chance = random.Random(0)
    x = torch.randn(2, 1024)
    models = [nn.Linear(1024, 1024).requires_grad_(False) for _ in range(2)]
    programs = [spotweld.capture(model, (x,)) for model in models]
    f = numbered(0)
    graph = spotweld.capture(f, (x,))._traces[0].specializer.first_import.graph  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, SPOTWELD_CACHE_DIR=f"{name}/cache"):
        folder = Path(name)
        programs[0].save(folder / "model.weld")

        def save_both() -> None:
            for program in programs:
                program.save(folder / "model.weld")

        for _ in range(count):
            _kill_during(save_both, chance.uniform(0.02, 0.2))
            got = spotweld.load(folder / "model.weld")(x)
            assert any(torch.allclose(got, model(x), atol=1e-4) for model in models), "the file is neither model"

        def write_entry() -> None:
            for entry in folder.glob(f"cache/*/{'[0-9a-f]' * 32}"):
                entry.unlink()
            program_cache.ProgramCache().program_for(graph, devices.CPU, Options(), read_environment())

        for _ in range(count):
            _kill_during(write_entry, chance.uniform(0.01, 0.1))
            testing.clear_cache()
            torch.testing.assert_close(spotweld.capture(f, (x,))(x), f(x))
        drafts = list(folder.rglob(".*"))
        programs[0].save(folder / "model.weld")
        assert not list(folder.glob(".*")), "a draft has outlived the next save"
    return f"{2 * count} processes were killed and left {len(drafts)} drafts, and all that loaded was right"


def main() -> None:
    trials: dict[str, Callable[[], str]] = {
        "threads": lambda: from_many_threads(60),
        "sessions": lambda: f"{sessions_at_once(30)}\n{memory_over_sessions(10_000)}",
        "calls": lambda: memory_over_calls(100_000),
        "programs": lambda: memory_over_programs(2_000),
        "kills": lambda: killed_while_writing(150),
    }
    parser = argparse.ArgumentParser(prog="./dev stress", description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"some of {', '.join(trials)} (default: all)")
    chosen = parser.parse_args().trials or list(trials)
    if unknown := set(chosen) - set(trials):
        parser.error(f"unknown trial {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SPOTWELD_CACHE_DIR=cache):
        for name in chosen:
            print(trials[name](), flush=True)


if __name__ == "__main__":
    main()
