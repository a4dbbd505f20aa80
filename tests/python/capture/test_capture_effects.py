"""`spotweld.capture`: what a function does to Python's state is repeated by each call, or refused."""

import concurrent.futures
import copy
import cProfile
import functools
import importlib
import itertools
import logging
import multiprocessing.synchronize
import os
import pickle
import random
import sys
import tempfile
import threading
import time
import types
import uuid

import numpy as np
import pytest
import torch
import tqdm
from torch import manual_seed, nn, randn
from torch.testing import assert_close

import spotweld
from spotweld import CaptureError

CALLS = 0


def capture(f, *args):
    return spotweld.capture(f, args, fallback=False)


def endless_cases():
    """Each is a function, words of its error, and what must stay as it was."""
    model, log, counts, array = nn.Linear(2, 2), [], {"n": 0}, np.zeros(2)
    own, generator, modern = random.Random(0), torch.Generator().manual_seed(0), np.random.default_rng(0)
    optimizer, counter, batches, n = torch.optim.SGD(model.parameters(), lr=0.1), itertools.count(), iter([1, 2]), 0
    model.n = 0

    def attribute(x):
        model.n += 1
        return x * model.n

    def variable(x):
        global CALLS
        CALLS += 1
        return x * CALLS

    @torch.enable_grad()
    def accumulating(x):
        nonlocal n
        n += 1
        model(x).sum().backward()
        if n % 4 == 0:
            optimizer.step()

    class Counted:
        made = 0

        def __init__(self):
            type(self).made += 1

    def item(x):
        counts["n"] += 1
        return x

    def element(x):
        array[0] += 1
        return x * array[0]

    def forgiving(x):
        try:
            return x * random.random()
        except Exception:
            return x

    def numpy_state():
        return np.random.get_state()[1].tolist(), np.random.get_state()[2]

    return {
        "attribute": (attribute, "'model.n'", lambda: model.n),
        "global": (variable, "'CALLS'", lambda: CALLS),
        "closure": (accumulating, "'n'", lambda: (n, model.weight.grad)),
        "class": (lambda x: x * Counted().made, "'Counted.made'", lambda: Counted.made),
        "list": (lambda x: log.append(1) or x, "'log'", lambda: list(log)),
        "item": (item, r"counts\['n'\]", lambda: dict(counts)),
        "array": (element, "'array'", array.tolist),
        "count": (lambda x: x * next(counter), "'counter'", lambda: repr(counter)),
        "iterator": (lambda x: x * next(batches), "'batches'", batches.__length_hint__),
        "random": (lambda x: x * random.random(), "`random`", random.getstate),
        "choice": (lambda x: x * random.choice([1, 2]), "`random`", random.getstate),
        "caught": (forgiving, "`random`", random.getstate),
        "own generator": (lambda x: x * own.gauss(0, 1), "'own'", own.getstate),
        "no seed": (lambda x: x * random.Random().random(), "no seed", random.getstate),
        "NumPy": (lambda x: x * np.random.rand(), "NumPy", numpy_state),
        "NumPy's generator": (lambda x: x * modern.random(), "NumPy", lambda: modern.bit_generator.state),
        "NumPy without a seed": (lambda x: x * np.random.default_rng().random(), "system's", numpy_state),
        "NumPy's seed": (lambda x: np.random.seed(0) or x, "NumPy", numpy_state),
        "uuid": (lambda x: x * (uuid.uuid4().int % 7), "urandom", list),
        "environment": (lambda x: os.environ.update(SPOTWELD_SEEN="1") or x, "putenv", lambda: dict(os.environ)),
        "random state": (lambda x: x * torch.get_rng_state()[8], "generator's state", list),
        "clock": (lambda x: x * time.time(), r"time\(\)", list),
        "seed": (lambda x: manual_seed(0) and x, "seeds", lambda: torch.get_rng_state().tolist()),
        "seed of a generator": (lambda x: generator.manual_seed(0) and x, "'generator'", generator.initial_seed),
        "generator_of_its_own": (lambda x: torch.rand(2, generator=torch.Generator()), "Generator", list),
    }


@pytest.fixture(params=[False, True], ids=["alone", "beside a thread"])
def company(request):
    """Another thread that runs meanwhile, and touches nothing."""
    stop = threading.Event()
    thread = threading.Thread(target=lambda: all(not stop.wait(0.001) for _ in itertools.count()))
    if request.param:
        thread.start()
    yield request.param
    stop.set()


@pytest.mark.parametrize("name", endless_cases())
def test_what_would_change_in_each_call_is_refused_and_undone(name, company):
    f, words, state = endless_cases()[name]
    np.random.seed(0)
    x, before = randn(2), state()
    with pytest.raises(CaptureError, match=words):
        capture(f, x)
    assert state() == before or (company and "NumPy" in name)  # The other thread may be the one that drew.
    assert sys.getprofile() is None


def test_a_generator_with_a_seed_of_its_own_is_a_constant():
    def f(x):
        return x * random.Random(1).random() + np.random.default_rng(1).random()

    x = randn(2)
    assert_close(capture(f, x)(x), f(x))


class Normalised(nn.Module):
    """Its first call sets its shift from the data."""

    def __init__(self):
        super().__init__()
        self.ready, self.sign = False, False
        self.register_buffer("shift", torch.zeros(()))

    def forward(self, x):
        if not self.ready:
            self.shift.copy_(x.mean())
            self.ready = True
        self.sign = not self.sign
        return (x - self.shift) * (1 if self.sign else -1)


def test_a_flag_is_set_by_the_call_and_not_by_capture(company, tmp_path):
    model, twin = Normalised(), Normalised()
    program = capture(model, randn(4))
    assert (model.ready, model.sign, model.shift) == (False, False, 0)
    with pytest.raises(spotweld.UnsupportedError, match="sets 'ready'"):
        program.save(tmp_path / "f.weld")
    for k, x in enumerate(randn(6, 4)):
        if k == 4:
            model.ready = twin.ready = False
        assert_close(program(x), twin(x))
        assert (model.ready, model.sign) == (twin.ready, twin.sign)


@torch.enable_grad()
def test_a_call_leaves_the_settings_that_eager_would():
    weight = nn.Parameter(randn(2))

    def f(x):
        torch.set_grad_enabled(False)
        weight.requires_grad_(False)
        return x * weight

    program = capture(f, randn(2))
    assert torch.is_grad_enabled() and weight.requires_grad
    program(randn(2))
    assert not torch.is_grad_enabled() and not weight.requires_grad


class Caching:
    def __init__(self):
        self.memo, self.scratch, self.width = {}, None, 3

    @functools.cached_property
    def gain(self):
        return self.width * 2

    def __call__(self, x):
        self.scratch = []
        logging.getLogger("caching").debug("called at %s", len(x))
        return x * self.gain + self.memo.setdefault(len(x), 7)


def test_a_cache_that_fills_once_is_captured_and_saved(company, tmp_path):
    model, x = Caching(), randn(3)
    program = capture(model, x)
    assert vars(model) == vars(Caching())
    for k in range(3):
        program.save(tmp_path / f"{k}.weld")
        assert_close((program(x), spotweld.load(tmp_path / f"{k}.weld")(x)), (x * 6 + 7, x * 6 + 7))
        assert model.memo == {3: 7}


def test_a_librarys_caches_are_captured_and_its_counters_are_not(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "ramps.py").write_text(
        "import torch\n"
        "MADE, SEEN, COUNT, STARTED = {}, set(), 0, None\n"
        "def is_first():\n"
        "    global STARTED\n"
        "    first, STARTED = not STARTED, True\n"
        "    return first\n"
        "def ramp(n):\n"
        "    SEEN.add(n)\n"
        "    if n not in MADE:\n"
        "        MADE[n] = torch.arange(n)\n"
        "    return MADE[n]\n"
        "def count():\n"
        "    global COUNT\n"
        "    COUNT += 1\n"
        "    return COUNT\n"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "ramps", ramps := importlib.import_module("ramps"))
    x = randn(3)
    program = capture(lambda x: x + ramps.ramp(3), x)
    assert not ramps.MADE
    assert_close(program(x), x + ramps.ramp(3))
    with pytest.raises(CaptureError, match="COUNT"):
        capture(lambda x: x * ramps.count(), x)
    assert ramps.COUNT == 0
    program = capture(lambda x: x * ramps.is_first(), x)
    assert_close([program(x), program(x)], [x, x * 0])


@pytest.mark.parametrize("fails", [False, True])
def test_another_threads_writes_stay(fails):
    model, kept, x, new = nn.Linear(2, 2), [], randn(2), nn.Parameter(randn(2))
    model.gain, model.other = 1, randn(2)
    inside, written = threading.Barrier(2), threading.Barrier(2)

    def write():
        inside.wait()
        model.bias, model.other, model.gain, model.note = new, None, 2, "theirs"
        kept.append("theirs")
        written.wait()

    thread = threading.Thread(target=write)

    def f(x):
        result = model(x) * model.gain
        if thread.is_alive():
            inside.wait()
            written.wait()
        if fails:
            model.last = result
            kept.append(result)
        return result

    thread.start()
    if fails:
        with pytest.raises(CaptureError, match="stores traced values"):
            capture(f, x)
    else:
        program = capture(f, x)
        thread.join()
        assert_close(program(x), model(x) * 2)
    assert model.bias is new and (model.other, model.gain, model.note, kept) == (None, 2, "theirs", ["theirs"])
    assert not hasattr(model, "last")


@pytest.mark.parametrize("in_place", [False, True])
def test_concurrent_calls_lose_no_update(in_place):
    state = types.SimpleNamespace(n=torch.zeros(1 << 16))

    def f():
        state.n = state.n.add_(1) if in_place else state.n + 1

    program = capture(f)
    with concurrent.futures.ThreadPoolExecutor(4, initializer=torch.set_grad_enabled, initargs=(False,)) as pool:
        list(pool.map(lambda _: program(), range(400)))
    assert (state.n == 400).all()


def test_a_profiler_goes_on_after_capture():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        capture(torch.sin, randn(2))
        afterwards()
    assert any(entry.code is afterwards.__code__ for entry in profile.getstats())


def test_a_captured_program_says_how_to_pass_it_on():
    program = capture(torch.sin, randn(2))
    for attempt in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match=r"program\.save"):
            attempt(program)


def test_a_progress_bar_is_no_side_effect(monkeypatch):
    """Its first use makes a lock with a random name. PyTorch uses one in the backward pass of a `scan`."""
    monkeypatch.delattr(tqdm.tqdm, "_lock", raising=False)
    monkeypatch.delattr(tqdm.std.TqdmDefaultWriteLock, "mp_lock", raising=False)
    monkeypatch.setattr(multiprocessing.synchronize.SemLock, "_rand", tempfile._RandomNameSequence())
    factors, x = [2, 3], torch.ones(2)
    program = spotweld.capture(lambda x: sum(x * factor for factor in tqdm.tqdm(factors)), (x,))
    factors[1] = 5
    assert program(x).tolist() == [7, 7]
