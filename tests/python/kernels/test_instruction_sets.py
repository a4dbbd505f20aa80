"""The schedules for AVX-512, VNNI, its bfloat16 dot product and AMX, with those instructions expanded into plain code.

A machine that has them runs the real ones as well, as its default target.
"""

import pytest
import torch
from native import checked
from torch import nn
from torch.export import Dim
from torch.nn import functional

import spotweld
from spotweld import _core

PAIRED = {"emulated-bf16": "by dot products of pairs", "emulated-amx": "by AMX"}
_FEATURES = _core.describe_target("")
if "AVX-512BF16" in _FEATURES:
    PAIRED[""] = "by AMX" if "AMX" in _FEATURES else "by dot products of pairs"


@pytest.fixture(params=PAIRED)
def paired(request, monkeypatch, tmp_path):
    """Gives a function that counts the kernels that have used the target's instructions for bfloat16."""
    monkeypatch.setenv("SPOTWELD_TARGET", request.param)
    monkeypatch.setenv("SPOTWELD_DUMP", str(tmp_path))
    return lambda: sum(PAIRED[request.param] in path.read_text() for path in tmp_path.glob("*/*kernel_*"))


def randn(*shape):
    return torch.randn(shape).bfloat16()


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-2, 3, shape).bfloat16()


def test_bfloat16_products_of_any_size_and_layout(paired):
    def f(a, b, c, d, e, bias):
        return a @ b, functional.linear(a, c, bias).relu(), d.mT @ e, b.T @ c.T

    checked(f, randn(45, 601), randn(601, 83), randn(300, 601), randn(3, 64, 20), randn(3, 64, 16), randn(300))
    assert paired() == 4


def test_bfloat16_convolutions(paired):
    def f(x, square, point, grouped):
        convolve = functional.conv2d
        return convolve(x, square, padding=1), convolve(x, point, stride=2), convolve(x, grouped, dilation=2, groups=2)

    checked(f, randn(2, 64, 9, 7), randn(48, 64, 3, 3), randn(20, 64, 1, 1), randn(32, 32, 2, 3))
    assert paired() == 3


def test_bfloat16_products_of_dynamic_sizes(paired):
    rows, depth, columns = Dim("m"), Dim("k"), Dim("n")
    shapes = [{0: rows, 1: depth}, {0: depth, 1: columns}]
    program = spotweld.capture(lambda a, b: a @ b, (randn(40, 64), randn(64, 48)), dynamic_shapes=shapes)
    for m, k, n in (2, 3, 2), (33, 530, 17), (270, 33, 275):
        a, b = (whole_numbers(*shape) for shape in [(m, k), (k, n)])
        assert torch.equal(program(a, b), (a.float() @ b.float()).bfloat16())
    assert paired() == 1


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(9, 90, 333), (333, 90, 40), (40, 4200, 70)])
def test_either_operand_streams_past_the_other(paired, rows, depth, columns, freeze):
    """A thread keeps its copy of the smaller one within a launch, and must not keep it for the next."""
    layer = nn.Linear(depth, columns, bias=False).bfloat16().requires_grad_(False)
    layer.weight.copy_(whole_numbers(columns, depth))
    program = spotweld.capture(lambda a, b: (layer(a), layer(b)), tuple(whole_numbers(2, rows, depth)), freeze=freeze)
    for pair in whole_numbers(2, 2, rows, depth):
        assert torch.equal(torch.stack(program(*pair)), (pair.float() @ layer.weight.float().T).bfloat16())
    assert paired() >= 1


def test_each_matrix_of_a_batch_is_copied(paired):
    a, b = whole_numbers(5, 33, 64), whole_numbers(5, 100, 64)
    assert torch.equal(spotweld.capture(lambda a, b: a @ b.mT, (a, b))(a, b), (a.float() @ b.float().mT).bfloat16())
    assert paired() == 1


def test_autocast_with_frozen_weights(paired):
    model, x = nn.Sequential(nn.Linear(96, 64), nn.GELU(), nn.Linear(64, 40)), torch.randn(19, 96)
    with torch.autocast("cpu"):
        torch.testing.assert_close(spotweld.capture(model, (x,), freeze=True)(x), model(x), atol=0.01, rtol=0.01)
    assert paired() == 2


def test_denormals_and_infinities_count_in_bfloat16_products(paired):
    a, b = (torch.randint(-2, 3, shape).double() for shape in [(40, 570), (570, 24)])
    program = spotweld.capture(lambda a, b: a @ b, (a.bfloat16(), b.bfloat16()))
    one_row = torch.ones(40, 1).index_fill(0, torch.tensor(37), 2.0**-130)
    for left, right in (2.0**-130, 2.0**100), (2.0**100, 2.0**-130), (2.0**-65, 2.0**-65), (one_row, 2.0**90):
        want = ((a * left) @ (b * right)).bfloat16()
        assert torch.equal(program((a * left).bfloat16(), (b * right).bfloat16()), want)
    a[3, 569], b[568, 5] = torch.inf, torch.nan
    want = (a[:, :, None] * b).sum(1).bfloat16()
    torch.testing.assert_close(program(a.bfloat16(), b.bfloat16()), want, atol=0, rtol=0, equal_nan=True)
    assert paired() == 1


def test_bfloat16_attention(paired):
    def f(q, k, v, tiny):
        attend = functional.scaled_dot_product_attention
        in_float32 = (q[:, :1, :9].float() @ k.float().mT).softmax(-1) @ v.float()
        return attend(q, k, v, is_causal=True, enable_gqa=True), attend(q[:, :1, :20], k, tiny), in_float32

    values = randn(1, 1, 150, 56)
    checked(f, randn(1, 2, 150, 56), randn(1, 1, 150, 56), values, values * 2.0**-126)
    assert paired() == 2


class Mixed(nn.Module):
    """Groups of 64, 32 and 16, and tiles that are whole, half and nearly empty."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 80), nn.Linear(80, 48))
        self.convolution = nn.Conv2d(64, 24, 3, padding=1)
        self.integers = nn.Buffer(torch.randint(-128, 128, (128, 70), dtype=torch.int8))

    def forward(self, x, image):
        return self.layers(x), self.convolution(image), torch._int_mm((x * 60).clamp(-128, 127).char(), self.integers)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_amx_gives_the_bits_of_avx2(quantize, monkeypatch):
    model, x, image = Mixed(), torch.randn(85, 128), torch.randn(2, 64, 7, 5)
    shapes = [{0: Dim("n")}, None] if quantize == "int8" else None
    results = []
    for target in "avx2", "emulated-amx", *([""] if "AMX" in _FEATURES else []):
        monkeypatch.setenv("SPOTWELD_TARGET", target)
        program = spotweld.capture(model, (x, image), quantize=quantize, dynamic_shapes=shapes)
        results.append([program(x[:rows], image) for rows in ([85, 39, 9] if shapes else [85])])
        assert ("by AMX" in str(spotweld.explain(program, x, image))) == (target != "avx2")
        torch.testing.assert_close(results[-1], results[0], atol=0, rtol=0)


def test_amx_takes_the_rows_of_a_small_image_together(monkeypatch):
    monkeypatch.setenv("SPOTWELD_TARGET", "emulated-amx")
    model, image = nn.Conv2d(64, 32, 3, padding=1), torch.randn(1, 64, 4, 4)
    assert "by AMX" in str(spotweld.explain(spotweld.capture(model, (image,), quantize="int8"), image))


def test_a_saved_file_has_code_with_and_without_each_feature(tmp_path):
    model, x = nn.Linear(64, 64).bfloat16(), randn(32, 64)
    spotweld.capture(model, (x,)).save(tmp_path / "f.weld")
    contents = (tmp_path / "f.weld").read_bytes()
    assert b"AVX-512BF16" in contents
    assert b"AMX" in contents
    torch.testing.assert_close(spotweld.load(tmp_path / "f.weld")(x), model(x), atol=0.01, rtol=0.01)


def test_avx512_schedules_of_other_kernels(monkeypatch):
    monkeypatch.setenv("SPOTWELD_TARGET", "emulated-avx512")

    def f(x, w, table, index):
        y = functional.layer_norm(functional.gelu(x @ w), [37])
        return y.T.contiguous(), table[index], functional.scaled_dot_product_attention(*[y[None, None]] * 3)

    checked(f, torch.randn(29, 50), torch.randn(50, 37), torch.randn(40), torch.randint(40, (70,)))
