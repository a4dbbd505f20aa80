"""Saved programs, loaded in Python."""

import collections
import copy
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

import spotweld


class Averager(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 512)
        self.tied = torch.nn.Linear(64, 512)
        self.tied.weight = self.linear.weight
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return (self.linear(x) + self.tied(x.sin())) / self.calls, self.calls, self.linear.weight[0]


def test_weights_are_saved_once_for_all_targets_and_state_is_each_programs_own(tmp_path):
    model, x, path = Averager(), torch.randn(48, 64), tmp_path / "model.weld"
    spotweld.capture(model, (x,)).save(path)
    saved = path.read_bytes()
    assert len(saved) < 1.25 * sum(weight.nbytes for weight in model.parameters())
    expected = copy.deepcopy(model(x))

    loaded = spotweld.load(path)
    first = loaded(x)
    torch.testing.assert_close(first, expected, check_stride=True)
    first[1].fill_(100), first[2].zero_()
    with ThreadPoolExecutor(4) as pool:
        results = sorted(pool.map(loaded, [x] * 20), key=lambda result: result[1].item())
    torch.testing.assert_close(results, [copy.deepcopy(model(x)) for _ in results])
    torch.testing.assert_close(spotweld.load(path)(x), expected)
    assert path.read_bytes() == saved


def test_results_keep_their_identities_views_and_python_types(reloaded):
    def f(x, scale):
        y = x * scale
        return y, y, y.t(), x, x[1:], scale * 2, x.max().item(), None, 7, torch.ones(0, 2)

    loaded, x = reloaded(f, torch.randn(3, 4), 0.5), torch.randn(3, 4)
    got, want = loaded(x, 1.5), f(x, 1.5)
    assert [type(result) for result in got] == [type(result) for result in want]
    torch.testing.assert_close(got, want, check_stride=True)
    assert got[0] is got[1] and got[3] is x
    assert got[2].data_ptr() == got[0].data_ptr() and got[4].data_ptr() == x[1:].data_ptr()

    frozen = x.numpy().copy()
    frozen.flags.writeable = False
    arrays = loaded(frozen, 1.5)
    del loaded, frozen
    assert arrays[0].flags.writeable and not arrays[4].flags.writeable
    np.testing.assert_array_equal(arrays[4], x[1:])


def test_every_dtype_passes_in_and_out(reloaded):
    dtypes = "bool uint8 int8 int16 int32 int64 float16 float32 float64 bfloat16"
    xs = [torch.arange(6).view(2, 3).to(getattr(torch, name)) for name in dtypes.split()]
    loaded = reloaded(lambda xs: [x.flip(0) for x in xs], xs)
    for given in (xs, [x.t().contiguous().t() for x in xs]):
        torch.testing.assert_close(loaded(given), [x.flip(0) for x in xs])


def test_as_strided_needs_the_captured_layout(reloaded):
    def f(x, y):
        return x[1:].as_strided((2,), (3,), 5) * y.as_strided((2,), (1,))

    base = torch.randn(6, 4)
    loaded = reloaded(f, base[:3], base[:3].clone(), dynamic_shapes=(None, {1: torch.export.Dim("n", min=2)}))
    y = torch.randn(5, 7)[2:]
    torch.testing.assert_close(loaded(base[:3], y), f(base[:3], y))
    with pytest.raises(spotweld.GuardError, match="'x' has storage offset 4, but the program was captured for 0"):
        loaded(base[1:4], y)
    with pytest.raises(spotweld.GuardError, match=r"'y' has strides \[7, 1\], but .* for \[5, 1\]"):
        loaded(base[:3], y[:, :5])


def test_other_strides_are_copied_in_and_back(reloaded):
    def f(x, y):
        return y.add_(x) * 2

    loaded = reloaded(f, torch.randn(3, 4), torch.randn(3, 4))
    negated = torch.randn(3, 4, dtype=torch.complex64).conj().imag
    for x in (torch.randn(4, 3).t(), torch.randn(4).expand(3, 4), negated):
        base = torch.randn(4, 6)
        ours, theirs = base.clone(), base.clone()
        torch.testing.assert_close((loaded(x, ours[:, ::2].t()), ours), (f(x, theirs[:, ::2].t()), theirs))
        assert ours._version > 0
    x = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1]
    unaligned = np.zeros(49, np.uint8)[1:].view(np.float32).reshape(3, 4)
    np.testing.assert_array_equal(loaded(x, unaligned), 2 * x)
    np.testing.assert_array_equal(unaligned, x)


def test_wrong_arguments_are_named_and_change_nothing(reloaded):
    x, y, row = torch.ones(2, 64), torch.ones(2, 64), torch.ones(64).expand(2, 64)
    loaded = reloaded(lambda mask, y, row: y.add_(mask * row), x, y, row)
    read_only = np.broadcast_to(y.numpy(), (2, 64))
    shape = "'mask' has shape [2, 77], but the program was captured for [2, 64].\nCapture it again, or mark dimension 1"
    for arguments, message in [
        ((torch.ones(2, 77), y, row), shape),
        ((x.double(), y, row), "'mask' has dtype float64, but the program was captured for float32"),
        ((x.numpy().astype(">f4"), y, row), "'mask' is of type ndarray with dtype >f4"),
        ((x.to("meta"), y, row), "'mask' is on the device meta"),
        ((x.to_sparse(), y, row), "captured for a dense float32 tensor"),
        ((x.clone().requires_grad_(), y, row), "'mask' requires grad"),
        ((y, y, row), "'y' is written by the program, but overlaps argument 'mask'"),
        ((x, read_only, row), "'y' is written by the program, but is read-only"),
        ((x, y, x), "'row' has strides [64, 1], but the program was captured for an expanded tensor"),
    ]:
        with torch.enable_grad(), pytest.raises(spotweld.GuardError, match=re.escape(message)):
            loaded(*arguments)
    assert loaded(x, y, row).eq(2).all()


def test_faults_raise_as_in_eager_and_random_numbers_follow_torchs_seed(reloaded):
    loaded = reloaded(lambda index: torch.rand(5)[index], torch.arange(5))
    with pytest.raises(IndexError):
        loaded(torch.arange(5) + 1)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(loaded(torch.arange(5)).tolist())
    assert draws[0] == draws[1] != draws[2]


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    path = tmp_path / "f.weld"
    path.write_bytes(b"old")
    with pytest.warns(spotweld.FallbackWarning):
        partly_eager = spotweld.capture(lambda x: torch.linalg.matrix_exp(x + 1), (torch.randn(3, 3),))
    with pytest.raises(spotweld.UnsupportedError, match="linalg_matrix_exp"):
        partly_eager.save(path)
    program = spotweld.capture(lambda: torch.arange(3), ())
    for targets, error in ((["sve"], ValueError), ([], ValueError), ("avx2", TypeError)):
        with pytest.raises(error, match="avx512"):
            program.save(path, targets=targets)
    with pytest.raises(FileNotFoundError):
        program.save(tmp_path / "absent" / "f.weld")
    assert os.listdir(tmp_path) == ["f.weld"] and path.read_bytes() == b"old"
    with pytest.raises(ValueError, match=r"not a \.weld file"):
        spotweld.load(path)
    with pytest.raises(FileNotFoundError):
        spotweld.load(tmp_path / "absent")

    program.save(path)
    loaded = spotweld.load(path)
    spotweld.capture(lambda: torch.ones(2), ()).save(path)
    assert torch.equal(loaded(), torch.arange(3))


Pair = collections.namedtuple("Pair", "first second")


def test_containers_keywords_and_hugging_face_outputs_survive(reloaded):
    def f(pair, extras, *, power=2):
        states = pair.first**power + extras["bias"][0]
        return BaseModelOutput(last_hidden_state=states, hidden_states=(Pair(states, pair.second * 2),))

    pair, extras = Pair(torch.randn(3), torch.randn(2)), {"bias": [torch.randn(3)], "label": "a"}
    loaded = reloaded(f, pair, extras)
    got = loaded(extras=extras, pair=pair)
    assert type(got) is BaseModelOutput and type(got.hidden_states[0]) is Pair
    torch.testing.assert_close(dict(got), dict(f(pair, extras)))
    arrays = loaded(Pair(pair.first.numpy(), pair.second.numpy()), {"label": "a", "bias": [extras["bias"][0].numpy()]})
    np.testing.assert_array_equal(arrays.last_hidden_state, got.last_hidden_state)
    for arguments, keywords in (((pair, extras), {"power": 3}), ((pair, {"bias": [], "label": "a"}), {})):
        with pytest.raises(spotweld.GuardError):
            loaded(*arguments, **keywords)


def test_arm_code_leaves_the_platforms_register_alone(tmp_path, monkeypatch):
    program = spotweld.capture(torch.nn.Conv2d(32, 32, 3), (torch.randn(1, 32, 18, 18),))
    monkeypatch.setenv("SPOTWELD_DUMP", str(tmp_path / "dump"))
    program.save(tmp_path / "f.weld", targets=["neon"])
    listings = "".join(path.read_text() for path in tmp_path.glob("dump/*/*kernel*"))
    registers = set(re.findall(r"\b[xw](\d+)\b", listings))
    assert {"17", "19"} <= registers and "18" not in registers
