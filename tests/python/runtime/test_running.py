"""The runtime under PyTorch: threads, memory, and what it needs of the machine."""

import concurrent.futures
import contextlib
import os
import resource
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from programs import assert_like_eager, native

import spotweld
from spotweld import _core
from spotweld._runtime import host
from spotweld._tools import testing


def two_kernels(x):
    return (x - x.exp().sum(0)).sum(1)


@contextlib.contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(code, **environment):
    package = str(Path(spotweld.__file__).parents[1])
    env = os.environ | {"PYTHONPATH": package} | environment
    return subprocess.run([sys.executable, "-c", code], env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_fresh_process_needs_no_compiler_and_has_only_the_threads_that_torch_allows():
    code = """if True:
        import os, sys, threading, spotweld
        print("torch" in sys.modules)
        import torch
        torch.set_num_threads(1)
        f = torch.compile(lambda x: x.exp() + 1, backend="spotweld", options={"fallback": False})
        x = torch.zeros(1 << 20)
        print(f(x).max().item())

        def count_new_threads(function):
            before = len(os.listdir("/proc/self/task"))
            function(x)
            print(len(os.listdir("/proc/self/task")) - before)

        count_new_threads(f)
        torch.set_num_threads(3)
        count_new_threads(f)
        count_new_threads(torch.exp)  # Eager finds the same threads waiting.
        caller = threading.Thread(target=count_new_threads, args=(f,))
        caller.start()
        caller.join()
    """
    assert run_python(code, PATH="").split() == ["False", "2.0", "0", "2", "0", "2"]


def test_only_the_entry_point_is_exported():
    listing = subprocess.run(["nm", "-D", "--defined-only", _core.__file__], check=True, capture_output=True, text=True)
    assert [line.split()[-1] for line in listing.stdout.splitlines()] == ["PyInit__core"]


def test_results_do_not_depend_on_the_thread_count():
    x = torch.randn(700, 900)
    results = []
    for count in (1, 2, 5):
        with thread_count(count):
            results.append(native(two_kernels)(x).tolist())
    assert results[0] == results[1] == results[2]


def test_concurrent_calls_do_not_share_an_arena():
    compiled = native(two_kernels)
    inputs = [torch.randn(300, 400) for _ in range(4)]
    expected = [compiled(x) for x in inputs]

    def agrees(i):
        with torch.no_grad():
            return all(torch.equal(compiled(inputs[i]), expected[i]) for _ in range(50))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(4)))


def test_competing_callers_move_from_openmp_to_shared_workers(tmp_path):
    code = f"""if True:
        import concurrent.futures, os, pathlib, threading
        import torch, spotweld

        def has_workers():
            for name in pathlib.Path("/proc/self/task").glob("*/comm"):
                try:
                    if name.read_text() == "spotweld\\n":
                        return True
                except OSError:  # The thread has ended.
                    pass
            return False

        x = torch.randn(512, 512)
        captured = spotweld.capture(lambda x: (x @ x).softmax(-1) @ x, (x,))
        captured.save({str(tmp_path / "program.weld")!r})
        programs = [captured, spotweld.load({str(tmp_path / "program.weld")!r})]
        torch.set_num_threads(1)
        expected = [program(x) for program in programs]
        torch.set_num_threads(max(4, len(os.sched_getaffinity(0))))
        for program in programs:
            program(x)
        print(has_workers())

        start = threading.Barrier(2)

        def agrees(k):
            start.wait()
            return all(torch.equal(programs[k](x), expected[k]) for _ in range(10))

        with concurrent.futures.ThreadPoolExecutor(2) as callers:
            for _ in range(100):  # Until two calls have overlapped, which is nearly always at once.
                assert all(callers.map(agrees, range(2)))
                if has_workers():
                    break
        print(has_workers())
    """
    assert run_python(code).split() == ["False", "True"]


def test_concurrent_first_calls_with_new_sizes():
    compiled = native(lambda x: x * 2, dynamic=True)
    compiled(torch.ones(2))

    def total(size):
        with torch.no_grad():
            return compiled(torch.ones(size)).sum().item()

    sizes = [3, 3, 4, 4, 5, 5, 3, 4]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, sizes)) == [2 * size for size in sizes]


def test_the_arena_is_faulted_in_once():
    compiled = native(lambda x: ((x @ x.t()) @ x).sum())
    x = torch.randn(400, 16)
    with thread_count(1), testing.record() as record:
        for _ in range(3):
            compiled(x)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            compiled(x)
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 100
    assert record.arena_bytes > 0


def test_a_call_keeps_neither_its_arguments_nor_its_results():
    compiled = native(lambda x: x + 1)
    for _ in range(2):
        x = torch.ones(3)
        result = compiled(x)
    watchers = weakref.ref(x), weakref.ref(result)
    del x, result
    assert [watcher() for watcher in watchers] == [None, None]


def test_tensors_can_be_read_without_the_exchange_api(monkeypatch):
    older = host.Host(_core.GuardPages.none, -1)
    older.exchange_api = None
    monkeypatch.setattr(host, "framework", lambda *_: _core.Framework(older))
    compiled = native(two_kernels, dynamic=True)
    for x in (torch.randn(5, 7)[1:], torch.randn(9, 6)):
        assert_like_eager(two_kernels, compiled, x)


@pytest.mark.parametrize("where", ["after", "before"])
def test_outputs_touch_a_guard_page(monkeypatch, where):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", where)
    x = torch.randn(5, 7)
    result = native(two_kernels)(testing.guarded_copy(x, before=where == "before"))
    torch.testing.assert_close(result, two_kernels(x))
    assert (result.data_ptr() + (result.nbytes if where == "after" else 0)) % resource.getpagesize() == 0


def test_the_profile_has_a_row_for_each_launch():
    with testing.record() as record:
        rows = testing.profile(native(two_kernels), torch.randn(300, 400), repeat=3)
    assert [name for name, _ in rows] == record.ran[0].launches
    assert all(microseconds > 0 for _, microseconds in rows)


def test_dumps_are_written_even_for_a_program_seen_before(monkeypatch, tmp_path):
    native(lambda x: x.sin())(torch.ones(3))
    monkeypatch.setenv("SPOTWELD_DUMP", str(tmp_path / "a b\n"))
    native(lambda y: y.sin())(torch.ones(3))
    assert any("aten.sin.default" in file.read_text() for file in tmp_path.rglob("*") if file.is_file())
