"""Entries, sessions and their state, in Python and through the command."""

import copy
import gc
import pickle
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from shell import PACKAGE, command
from torch import nn
from torch.export import Dim

import spotweld

CAPACITY = 2**17


class Notes(nn.Module):
    """`write` gathers rows of the table, and `read` multiplies by it."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 64)
        self.register_buffer("cache", torch.zeros(CAPACITY, 64))
        self.register_buffer("length", torch.tensor(0))
        self.register_buffer("mixer", torch.eye(64))

    def write(self, tokens):
        self.cache.index_copy_(0, self.length + torch.arange(tokens.shape[0]), self.table(tokens))
        self.length += tokens.shape[0]

    def read(self):
        return (self.cache[:8] @ self.mixer) @ self.table.weight.t()

    def scale(self, factor):
        self.mixer *= factor


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    model, path = Notes(), tmp_path_factory.mktemp("sessions") / "notes.weld"
    with torch.no_grad():
        write = spotweld.capture(model.write, (torch.tensor([1, 2, 3]),), dynamic_shapes=({0: Dim("n", min=1, max=8)},))
        entries = {"write": write, "read": spotweld.capture(model.read), "scale": spotweld.capture(model.scale, (2.0,))}
    spotweld.save(path, entries, targets=["avx2"])
    return model, path


def tokens(*numbers):
    return torch.tensor(numbers)


def test_entries_share_a_sessions_state_and_one_copy_of_the_weights(notes):
    model, module = copy.deepcopy(notes[0]), spotweld.load(notes[1])
    assert module.entries == ("write", "read", "scale") and set(module.state) == {"cache", "length", "mixer"}
    assert "1 tensors in 64.0 KiB: float32 in panels" in command("inspect", notes[1])
    assert notes[1].stat().st_size < 2 * model.table.weight.nbytes
    session, other = module.session(), module.session()
    for name, arguments in [
        ("write", [tokens(3, 255, 9)]),
        ("scale", [0.5]),
        ("write", [tokens(17)]),
        ("scale", [3.0]),
    ]:
        session[name](*arguments)
        getattr(model, name)(*arguments)
        torch.testing.assert_close(session["read"](), model.read(), rtol=1e-4, atol=1e-4)
    assert not other["read"]().any() and not module["read"]().any()

    restored = copy.deepcopy(notes[0])
    assert restored.load_state_dict(session.state, strict=False).missing_keys == ["table.weight"]
    torch.testing.assert_close(restored.state_dict(), model.state_dict())
    session.reset()
    torch.testing.assert_close(dict(session.state), dict(notes[0].named_buffers()))


def test_state_is_copied_in_and_out(notes):
    session = spotweld.load(notes[1]).session()
    mixer = torch.randn(64, 64, requires_grad=True)
    session.state.update({"mixer": mixer.t(), "length": 5})
    expected = mixer.detach().t().clone()
    mixer.zero_(), session.state["mixer"].zero_()
    assert torch.equal(session.state["mixer"], expected) and session.state["length"] == 5
    session.state["mixer"] = np.ones((64, 64), np.float32)
    assert session.state["mixer"].eq(1).all()


def test_each_mistake_is_named_and_changes_nothing(notes):
    session = spotweld.load(notes[1]).session()
    session["write"](tokens(1, 2))
    before = dict(session.state)
    for mistake, error, message in [
        (lambda: session["wirte"], KeyError, "no entry 'wirte'. The entries are: write, read, scale"),
        (lambda: session(tokens(1)), TypeError, "entries write, read, scale, so name one"),
        (lambda: session["write"](tokens(*range(9))), spotweld.GuardError, "between 1 and 8"),
        (lambda: session["write"](tokens(1).int()), spotweld.GuardError, "dtype int32"),
        (lambda: session.state["table.weight"], KeyError, "no state 'table.weight'"),
        (lambda: session.state.update({"length": 0, "absent": 0}), KeyError, "no state 'absent'"),
        (lambda: session.state.update({"length": 0, "mixer": torch.ones(64)}), spotweld.GuardError, r"shape \[64\]"),
        (lambda: session.state.update({"mixer": torch.eye(64).double()}), spotweld.GuardError, "dtype float64"),
        (lambda: session.state.update({"mixer": [[1.0]]}), spotweld.GuardError, "of type list"),
        (lambda: session.state.update({"mixer": torch.eye(64, device="meta")}), spotweld.GuardError, "mixer"),
        (lambda: session.state.update({"length": 0.5}), spotweld.GuardError, "cannot hold 0.5"),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    torch.testing.assert_close(dict(session.state), before, rtol=0, atol=0)


def test_no_call_sees_what_a_failed_one_half_wrote(notes):
    session = spotweld.load(notes[1]).session()
    session["write"](tokens(1, 2))
    session.state["length"] = CAPACITY - 1
    with pytest.raises(IndexError):
        session["write"](tokens(1, 2))
    assert session.state["length"] == CAPACITY - 1
    for use in (session["read"], session.copy, lambda: session.state["cache"], lambda: pickle.dumps(session)):
        with pytest.raises(spotweld.GuardError, match="'cache' was partly written by a call that failed"):
            use()
    session.reset()
    assert not session["read"]().any()


def test_an_interrupted_loop_is_undone_and_its_handler_cannot_reach_the_state(reloaded):
    count = torch.zeros(())

    def f(x):
        count.add_(1)
        return torch.while_loop(lambda v: v > 0, lambda v: (v.abs(),), (x + count,))

    session = reloaded(f, torch.tensor(-9.0))
    session(torch.tensor(-9.0))
    previous = signal.signal(signal.SIGALRM, lambda *_: session.reset())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
        with pytest.raises(spotweld.GuardError, match="in the middle of a call on this thread"):
            session(torch.tensor(1.0))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert list(session.state.values()) == [1]


def test_copies_and_pickles_go_on_alone_and_reset_to_the_saved_state(notes):
    session = spotweld.load(notes[1]).session()
    session["scale"](2.0)
    copies = [session.copy(), copy.copy(session), copy.deepcopy(session), *pickle.loads(pickle.dumps([session]))]
    for k, other in enumerate(copies):
        other["scale"](float(k))
    assert [x.state["mixer"][0, 0] for x in (session, *copies)] == [2, 0, 2, 4, 6]
    copies[-1].reset()
    assert copies[-1].state["mixer"][0, 0] == 1
    scale, same = pickle.loads(pickle.dumps((session["scale"], session)))
    scale(3.0)
    assert same.state["mixer"][0, 0] == 6
    assert len(pickle.dumps(copies[:3])) < 2 * notes[1].stat().st_size


def test_sessions_run_at_the_same_time(notes):
    module = spotweld.load(notes[1], mmap=True)

    def converse(first):
        session = module.session()
        for k in range(8):
            session["write"](tokens(first + k))
        return session["read"]()

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(converse, range(12))), list(map(converse, range(12))), rtol=0, atol=0)


def test_a_session_takes_memory_only_for_what_it_writes_and_goes_with_its_last_reference(notes):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    module = spotweld.load(notes[1])
    module["write"](tokens(1))
    before = resident()
    sessions = [module.copy() for _ in range(16)]
    for session in sessions:
        session["write"](tokens(1, 2, 3))
        session["read"]()
    assert resident() - before < notes[0].cache.nbytes / 4
    gc.disable()
    try:
        state = weakref.ref(sessions.pop(0).state)
        assert state() is None
    finally:
        gc.enable()


WITHOUT_TORCH = """
import sys, numpy as np, spotweld
session = spotweld.load(sys.argv[1]).session()
session["write"](np.array([4, 5]))
assert type(session.state["length"]) is np.ndarray and session.state["length"] == 2
assert "torch" not in sys.modules
"""


def test_it_needs_no_torch(notes):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, notes[1]], cwd=PACKAGE.parent, check=True)


def test_the_command_chooses_an_entry_by_name(notes):
    shown = command("inspect", notes[1])
    for part in ("Entry scale\n", "tokens: int64[s0]", f"cache: float32[{CAPACITY}, 64], zeros"):
        assert part in shown
    assert "float32[8, 256]" in command("run", notes[1], "--entry", "read")
    assert "Later calls" in command("bench", notes[1], "-e", "scale", "factor=1", "--seconds", 0)
    assert "several entries" in command("run", notes[1], status=1)
    assert "no entry 'red'. The entries are: write, read, scale" in command("run", notes[1], "-e", "red", status=1)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_weight_is_named(notes, tmp_path, mmap):
    data = bytearray(notes[1].read_bytes())
    data[data.index(notes[0].table.weight[5, 5].detach().numpy().tobytes())] ^= 1
    (tmp_path / "damaged.weld").write_bytes(data)
    with pytest.raises(ValueError, match=r"the checksum of the tensor 'table\.weight' does not match"):
        spotweld.load(tmp_path / "damaged.weld", mmap=mmap)
