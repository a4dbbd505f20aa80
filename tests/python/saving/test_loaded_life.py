"""A loaded program outlives its file, and passes to other processes."""

import copy
import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from shell import PACKAGE, command

import spotweld


class Counter(torch.nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.register_buffer("n", torch.zeros(size))
        self.register_buffer("scale", torch.tensor([10.0]))

    def forward(self, x):
        return x * self.scale + self.n.add_(1)


def test_the_file_may_be_overwritten_or_removed(tmp_path):
    x, paths = torch.randn(1, 64), [tmp_path / "a.weld", tmp_path / "b.weld"]
    models = [torch.nn.Linear(64, 64) for _ in paths]
    for model, path in zip(models, paths, strict=True):
        spotweld.capture(model, (x,)).save(path, targets=["avx2"])
    called, fresh = spotweld.load(paths[0]), spotweld.load(paths[0])
    called(x)
    for change in (lambda: shutil.copyfile(*paths[::-1]), lambda: os.truncate(paths[0], 0), paths[0].unlink):
        change()
        torch.testing.assert_close([called(x), fresh(x), copy.deepcopy(fresh)(x)], [models[0](x)] * 3)

    mapped = spotweld.load(paths[1], mmap=True)
    assert str(paths[1]) in Path("/proc/self/maps").read_text()
    pickled = pickle.dumps(mapped)
    paths[1].unlink()
    torch.testing.assert_close([mapped(x), pickle.loads(pickled)(x)], [models[1](x)] * 2)


def test_a_copy_starts_from_the_present_state_and_has_its_own(reloaded):
    x = torch.ones(1)
    loaded = reloaded(Counter(), x)
    unused = copy.deepcopy(loaded)
    assert loaded(x) == 11
    stream = io.BytesIO()
    torch.save(loaded, stream)
    copies = [copy.deepcopy(loaded), copy.copy(loaded), pickle.loads(pickle.dumps(loaded))]
    copies.append(torch.load(io.BytesIO(stream.getvalue()), weights_only=False))
    assert [program(x=x).item() for program in (unused, loaded, *copies, loaded)] == [11, 12, 12, 12, 12, 12, 13]


def test_a_spawned_worker_can_call_it(reloaded):
    x = torch.ones(1)
    loaded = reloaded(Counter(), x)
    loaded(x)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(loaded, x.numpy()).result() == 12


def test_concurrent_calls_lose_no_update_and_a_copy_sees_none_half_done(reloaded):
    x = torch.zeros(1)
    loaded = reloaded(Counter(100_000), x)

    def call_and_copy(number):
        result = loaded(x)
        copied = copy.deepcopy(loaded)(x) if number % 8 == 0 else result
        assert result.min() == result.max() and copied.min() == copied.max()
        return result[0].item()

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call_and_copy, range(200))) == list(range(1, 201))


# The thread spends nearly all its time within calls, which need the GIL for their seeds. The first one also imports.
FORKS = """
import os, signal, sys, threading, torch, spotweld
program, x, done = spotweld.load(sys.argv[1]), torch.zeros(1), threading.Event()

def call():
    count, _ = program(x)
    return bool(count.min() == count.max())

def keep_calling():
    while not done.is_set():
        assert call()

torch.set_num_threads(1)
threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(8):
    done.wait(0.01)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if call() else 1)
    assert os.waitpid(child, 0)[1] == 0
assert "torch._dynamo" not in sys.modules
os._exit(0)
"""


def test_a_child_that_is_forked_during_a_call_can_call(reloaded, tmp_path):
    counter = Counter(200_000)
    reloaded(lambda x: (counter(x), torch.rand(200_000).erfinv()), torch.zeros(1))
    words = [sys.executable, "-Wignore", "-c", FORKS, tmp_path / "f.weld"]
    done = subprocess.run(words, cwd=PACKAGE.parent, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_lack_of_memory_is_named_with_its_size(reloaded, tmp_path):
    def result(x):
        return x.expand(2**58) * 2

    def intermediate(x):
        return (x.expand(2**20, 2**20, 2**16) + torch.arange(2**16)).sort(0).values.sort(1).values[-1, -1, -1]

    x = torch.ones(1)
    size = r"cannot allocate \d+ bytes \(\d+\.\d [PE]iB\)"
    with pytest.raises(MemoryError, match=size):
        spotweld.capture(intermediate, (x,))(x)
    with pytest.raises(RuntimeError, match=size):  # As eager's error is.
        reloaded(intermediate, x)(x)
    with pytest.raises(spotweld.OutOfMemoryError, match=rf"{size} for a tensor of float32 with shape \[{2**58}\]"):
        reloaded(result, x)(x)
    np.save(tmp_path / "x.npy", x)
    assert f"{2**60} bytes (1.0 EiB)" in command("run", tmp_path / "f.weld", tmp_path / "x.npy", status=1)
    reloaded(lambda x: x.expand(2**58), x)
    words = ("run", tmp_path / "f.weld", tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert "bytes (1.0 EiB)" in command(*words, status=1)


def test_workers_flush_denormals_if_the_caller_does(reloaded):
    x, threads = torch.full((1 << 20,), 1e-39), torch.get_num_threads()
    programs = [spotweld.capture(lambda x: x * 2, (x,)), reloaded(lambda x: x * 2, x)]
    torch.set_num_threads(2)
    try:
        for mode in (False, True, False):
            torch.set_flush_denormal(mode)
            for program in programs * 5:
                assert program(x).view(torch.int32).count_nonzero() == (0 if mode else len(x))
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def test_a_file_that_threads_read_and_check_in_pieces_arrives_whole(reloaded, tmp_path):
    tables = [torch.arange(1_500_001) + k for k in range(2)]
    index = torch.arange(0, 1_500_001, 500)
    loaded = reloaded(lambda index: [table[index] for table in tables], index)
    torch.testing.assert_close(loaded(index), [index, index + 1])
    with open(tmp_path / "f.weld", "r+b") as file:
        file.seek(20_000_000)
        file.write(b"\xff" * 8)
    with pytest.raises(ValueError, match="checksum of the tensor"):
        spotweld.load(tmp_path / "f.weld")
