"""Threads, forks, signals and sizes. `./dev stress` runs the first trials for longer."""

import gc
import mmap
import os
import signal
import threading
import weakref

import pytest
import stress
import torch
from programs import native

import spotweld
from spotweld._base import limits, options
from spotweld._compile import program_cache
from spotweld._tools import testing


def test_threads_call_and_compile_at_once():
    assert "right results" in stress.from_many_threads(seconds=0)


def test_a_killed_writer_leaves_nothing_that_loads_wrongly():
    assert "was right" in stress.killed_while_writing(3)


@pytest.mark.parametrize("check", ["0", "1"])
def test_a_dropped_program_is_freed(monkeypatch, check):
    monkeypatch.setenv("SPOTWELD_CHECK", check)
    model, x = torch.nn.Linear(8, 8), torch.ones(2, 8)
    with testing.record() as record:
        program = spotweld.capture(model, (x,), cache=False, freeze=True)
        program(x)
    alive = [weakref.ref(thing) for thing in (program, model.weight, *record.ran)]
    del program, model, record
    gc.collect()
    assert [reference() for reference in alive] == [None] * 3


class Compiling(torch.utils.data.Dataset):
    def __init__(self, program):
        self.program = program

    def __len__(self):
        return 2

    def __getitem__(self, number):
        torch.set_num_threads(2)
        x = torch.ones(64, 64)
        return self.program(torch.ones(1, 1).expand(512, 512))[0, 0], spotweld.capture(lambda x: x + number, (x,))(x)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_calls_and_compiles_while_the_parent_does():
    x = torch.ones(1, 1).expand(512, 512)
    program = spotweld.capture(lambda x: x.exp().sum(1, keepdim=True) + x, (x,))
    expected = program(x)[0, 0]  # It starts OpenMP's threads, which no child has.
    done = threading.Event()

    def keep_compiling():
        while not done.is_set():
            spotweld.capture(stress.numbered(0), (x,), cache=False)

    other = threading.Thread(target=keep_compiling)
    other.start()
    try:
        loader = torch.utils.data.DataLoader(
            Compiling(program), None, num_workers=2, timeout=60, multiprocessing_context="fork"
        )
        assert [(a, b[0, 0]) for a, b in loader] == [(expected, 1), (expected, 2)]
    finally:
        done.set()
        other.join()


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_ends_a_compilation_and_leaves_the_cache_sound(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    f, x = stress.numbered(1), torch.randn(5, 7)
    compiled = native(f)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt = lambda _: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
        patch.setattr(program_cache, "Settings", lambda *given: options.Settings(*given, on_step=interrupt))
        compiled(x)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    torch.testing.assert_close(compiled(x), f(x))


def test_more_than_two_billion_elements():
    rows, columns = 2**15 + 3, 2**16
    memory = mmap.mmap(-1, rows * columns, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)  # Otherwise its page faults take half a minute on a virtual machine.
    x = torch.frombuffer(memory, dtype=torch.uint8).view(rows, columns)
    x[-1, -2], x[-2, 5] = 9, 7
    index = torch.tensor([x.numel() - 2, -2 * columns + 5, 0])

    def f(x, index):
        flat = x.view(-1)
        return flat[index], flat.argmax(), x.amax(1)[-3:], x.T[5, -3:] + 1, torch.arange(x.numel())[-2:].clone()

    got = [result.tolist() for result in native(f)(x, index)]
    assert got == [[9, 7, 0], x.numel() - 2, [0, 7, 9], [1, 8, 1], [x.numel() - 2, x.numel() - 1]]

    def write(x, row):
        x[row, -3] = 3

    native(write)(x, torch.tensor([rows - 1]))
    assert x[-1, -4:].tolist() == [0, 3, 9, 0]


@pytest.mark.parametrize(
    "front_end", [lambda f, x: spotweld.capture(f, (x,)), lambda f, x: native(f, fallback=True)(x)]
)
def test_a_graph_with_too_many_operators(monkeypatch, front_end):
    monkeypatch.setattr(limits, "MAX_OPERATORS", 20)

    def f(x):
        for _ in range(30):
            x = x + 1
        return x

    with pytest.raises(RuntimeError, match="more than the 20 operators"):
        front_end(f, torch.ones(2))


def test_a_tensor_with_too_many_dimensions():
    def f(x):
        return x.view([1] * 64 + [2]).view(2) + 1

    with pytest.raises(spotweld.UnsupportedError, match="64"):
        spotweld.capture(f, (torch.ones(2),), fallback=False)
    with pytest.warns(spotweld.FallbackWarning):
        assert spotweld.capture(f, (torch.ones(2),))(torch.ones(2)).tolist() == [2, 2]
