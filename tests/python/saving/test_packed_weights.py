"""A file holds each weight once, in the layout that its kernels read."""

import re

import pytest
import torch
import torch.nn.functional as F
from shell import command
from torch import nn
from torch.export import Dim

import spotweld

UNITS = {"bytes": 1, "B": 1, "KiB": 2**10, "MiB": 2**20}


def saved_whole(path, weights):
    """Checks that the weights are in the file once, and that loading packs no copy. Returns what `inspect` shows."""
    shown = command("inspect", path)

    def sizes(pattern):
        return [float(number) * UNITS[unit] for number, unit in re.findall(pattern, shown)]

    size = sum(weight.nbytes for weight in weights)
    assert sum(sizes(r"\d+ tensors in ([\d.]+) (\w+)")) <= 1.07 * size
    assert max(sizes(r"([\d.]+) (\w+) of constants")) <= 0.03 * size
    return shown


def weight(*shape, dtype=torch.float32):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


def linear(rows, columns, dtype=torch.float32):
    w = weight(columns, 96, dtype=dtype)
    return (lambda x: F.linear(x, w).relu()), torch.randn(rows, 96).to(dtype), [w]


def from_the_left():
    w = weight(80, 96)
    return (lambda x: w @ x), torch.randn(3, 96, 7), [w]


def experts():
    w = weight(4, 96, 48)
    return (lambda x: x @ w), torch.randn(4, 5, 96), [w]


def slices():
    w = weight(144, 96)
    return (lambda x: [F.linear(x + k, part) for k, part in enumerate(w.chunk(3))]), torch.randn(9, 96), [w]


def merged_adapter():
    w, a, b = weight(64, 96), weight(4, 96), weight(64, 4)
    return (lambda x: F.linear(x, w + b @ a)), torch.randn(9, 96), [w]


def tied_embedding():
    w = weight(250, 64)
    return (lambda ids: F.linear(F.embedding(ids, w).tanh(), w)), torch.tensor([[0, 17, 249, 240, 3]]), [w]


def in_a_loop_and_a_branch():
    w = weight(64, 64)

    def f(x):
        _, y = torch.while_loop(lambda n, v: n < 3, lambda n, v: (n + 1, (v @ w).tanh()), (torch.tensor(0), x))
        return torch.cond(y.sum() > 0, lambda: y @ w, lambda: y * w[0], ())

    return f, torch.randn(12, 64), [w]


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(32, 64, 3, padding=1),
        nn.Conv2d(64, 96, 3, stride=2, groups=2),
        nn.ConvTranspose2d(96, 32, 2, stride=2),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(32, 48, 1)),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(48, 160, 1),
    )
    return model, torch.randn(1, 32, 16, 16), list(model.parameters())


CASES = {
    "many rows": lambda: linear(37, 272),
    "one row": lambda: linear(1, 272),
    "a ragged last panel": lambda: linear(5, 250),
    "float64": lambda: linear(7, 40, torch.float64),
    "bfloat16": lambda: linear(7, 64, torch.bfloat16),
    **{case.__name__: case for case in (from_the_left, experts, slices, merged_adapter, tied_embedding)},
    **{case.__name__: case for case in (in_a_loop_and_a_branch, convolutions)},
}


@pytest.mark.parametrize("case", CASES)
def test_one_packed_copy_serves_every_target(case, tmp_path):
    f, x, weights = CASES[case]()
    spotweld.capture(f, (x,)).save(tmp_path / "f.weld", targets=["avx2", "avx512", "neon"])
    assert "in panels of" in saved_whole(tmp_path / "f.weld", weights)
    tolerance = 2e-2 if x.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(spotweld.load(tmp_path / "f.weld")(x), f(x), rtol=tolerance, atol=tolerance)


def test_it_serves_every_number_of_rows(tmp_path):
    f, x, weights = linear(8, 250)
    spotweld.capture(f, (x,), dynamic_shapes=({0: Dim("rows", min=2, max=100)},)).save(tmp_path / "f.weld")
    saved_whole(tmp_path / "f.weld", weights)
    loaded = spotweld.load(tmp_path / "f.weld", mmap=True)
    for rows in (2, 7, 100):
        x = torch.randn(rows, 96)
        torch.testing.assert_close(loaded(x), f(x))


def test_computed_rows_that_are_a_page_long_give_eagers_result(reloaded):
    w, x = weight(32, 1024), torch.randn(2, 9, 1024)
    torch.testing.assert_close(reloaded(lambda x: F.linear(x.tanh(), w), x)(x), F.linear(x.tanh(), w))


@pytest.mark.parametrize("case", ["both ways", "through a second tensor", "returned", "narrow"])
def test_a_weight_that_no_one_layout_serves_is_read_in_place(case, tmp_path):
    w = weight(10, 8192) if case == "narrow" else weight(64, 96)
    x = torch.randn(40, w.shape[1])
    transposed = w.t()
    f = {
        "both ways": lambda x: F.linear(x, w).tanh() @ w,
        "through a second tensor": lambda x: F.linear(F.linear(x, w).tanh(), transposed),
        "returned": lambda x: (F.linear(x, w), w[3]),
        "narrow": lambda x: F.linear(x, w),
    }[case]
    spotweld.capture(f, (x,)).save(tmp_path / "f.weld", targets=["avx2"])
    assert (tmp_path / "f.weld").stat().st_size < 2 * w.nbytes
    assert "panels" not in saved_whole(tmp_path / "f.weld", [w])
    torch.testing.assert_close(spotweld.load(tmp_path / "f.weld")(x), f(x))


def test_a_weight_that_is_widened_stays_narrow_in_the_file(tmp_path):
    w, x = torch.randint(-9, 9, (256, 256), dtype=torch.int8), torch.randn(8, 256)
    spotweld.capture(lambda x: F.linear(x, w.float() / 64), (x,)).save(tmp_path / "f.weld", targets=["avx2"])
    assert (tmp_path / "f.weld").stat().st_size < 2 * w.nbytes
    torch.testing.assert_close(spotweld.load(tmp_path / "f.weld")(x), F.linear(x, w.float() / 64))
