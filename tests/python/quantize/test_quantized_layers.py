"""`quantize=` on single layers, beside float."""

import re

import pytest
import torch
from programs import native
from torch import nn
from torch.export import Dim

import spotweld
from spotweld._tools import testing

# Relative errors on normal weights are about 1.2% and 9%. A fault in one column or group gives several times that.
BOUNDS = {"int8": 0.018, "int4": 0.12}
MODES = list(BOUNDS)


def error(got, want):
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    return float((got.double() - want.double()).norm() / want.double().norm())


def quantized_products(program):
    return sum("byte_product" in name for name in program.launches)


def check(model, x, quantize, products=1, **options):
    with testing.record() as record:
        program = spotweld.capture(model, (x,), quantize=quantize, fallback=False, **options)
        got = program(x)
    assert quantized_products(*record.ran) == products
    assert error(got, model(x)) < BOUNDS[quantize] * max(products, 1) ** 0.5
    return program


def linear(inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight)
    return layer


@pytest.mark.parametrize("quantize", MODES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 256, 200), (2, 16, 48), (7, 100, 51), (64, 96, 64), (13, 1100, 130)]
)
def test_a_linear_layer_of_any_size(quantize, rows, inputs, outputs):
    check(linear(inputs, outputs), torch.randn(rows, inputs), quantize)


@pytest.mark.parametrize("quantize", MODES)
def test_a_row_gives_the_same_bits_in_any_batch(quantize):
    layer, x = linear(130, 70), torch.randn(23, 130)
    program = check(layer, x, quantize, dynamic_shapes=[{0: Dim("rows", min=1)}])
    whole = program(x)
    for rows in range(1, 9):
        assert torch.equal(program(x[:rows]), whole[:rows])


class Products(nn.Module):
    def __init__(self, f, *shape):
        super().__init__()
        self.f, self.weight = f, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.f(x, self.weight)


@pytest.mark.parametrize(
    ("f", "weight", "x"),
    [
        (lambda x, w: x @ w, (64, 80), (3, 5, 64)),
        (lambda x, w: w @ x, (80, 64), (64, 9)),
        (lambda x, w: w @ x, (80, 64), (3, 64, 9)),
        (lambda x, w: x.mT @ w, (64, 80), (64, 11)),
        (torch.bmm, (3, 32, 50), (3, 1, 32)),
        (torch.bmm, (3, 32, 50), (3, 6, 32)),
        (lambda x, w: x @ (w / w.norm(dim=0)), (64, 80), (5, 64)),
        (lambda x, w: x @ w[:, 10:70], (64, 80), (5, 64)),
        (lambda x, w: torch.einsum("bd,hed->bhe", x, w), (4, 16, 64), (5, 64)),
        (lambda x, w: x @ w, (64, 80), (64,)),
        (lambda x, w: w @ x, (80, 64), (64,)),
    ],
)
def test_every_form_of_product(f, weight, x):
    check(Products(f, *weight), torch.randn(x), "int8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_keep_their_dtype(dtype):
    check(linear(64, 64).to(dtype), torch.randn(5, 64, dtype=dtype), "int8")


@pytest.mark.parametrize("quantize", MODES)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(64, 50, 1), (2, 64, 5, 7)),
        (lambda: nn.Conv2d(24, 32, 3, padding=1), (1, 24, 7, 7)),
        (lambda: nn.Conv2d(64, 32, (3, 2), stride=2, dilation=(2, 1), groups=2, padding=2), (2, 64, 9, 8)),
        (lambda: nn.Conv1d(80, 48, 3), (1, 80, 3)),
        (lambda: nn.Conv3d(16, 16, 2), (1, 16, 3, 4, 5)),
    ],
)
def test_convolutions(quantize, layer, shape):
    check(layer(), torch.randn(shape), quantize)


def test_a_convolution_with_dynamic_shapes():
    layer = nn.Conv2d(32, 16, 3, padding=1)
    sizes = [{0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}]
    program = check(layer, torch.randn(2, 32, 6, 7), "int8", dynamic_shapes=sizes)
    x = torch.randn(3, 32, 4, 11)
    assert error(program(x), layer(x)) < BOUNDS["int8"]


@pytest.mark.parametrize(
    "layer", [lambda: nn.Conv2d(3, 64, 3), lambda: nn.Conv2d(64, 64, 3, groups=64), lambda: nn.Conv2d(24, 144, 1)]
)
def test_first_depthwise_and_small_convolutions_stay_in_float(layer):
    layer = layer()
    x = torch.randn(1, layer.in_channels, 6, 6)
    torch.testing.assert_close(check(layer, x, "int4", products=0)(x), layer(x))


def test_an_outlier_channel_costs_the_others_little():
    layer, x = linear(256, 64), torch.randn(16, 256)
    layer.weight[:, 5] = 0
    x[:, 5] = 30
    assert error(spotweld.capture(layer, (x,), quantize="int8")(x), layer(x)) < 0.03


@pytest.mark.parametrize("quantize", MODES)
def test_nan_and_infinity_reach_their_rows_and_no_others(quantize):
    layer, x = linear(128, 48), torch.randn(6, 128)
    x[1, 3], x[2, 127], x[3, :2], x[4] = torch.nan, -torch.inf, torch.inf, 0
    layer.weight[7, 70], layer.weight[9, 0], layer.weight[11] = torch.nan, torch.inf, 0
    got = spotweld.capture(layer, (x,), quantize=quantize)(x)
    assert torch.equal(got.isfinite(), layer(x).isfinite())
    assert not got[4].nan_to_num().any()
    assert not got[[0, 5], 11].any()


@pytest.mark.parametrize(("of_x", "of_weight"), [(1e-25, 1), (1e30, 1e-25), (1e-20, 1e30)])
def test_scales_have_the_range_of_float32(of_x, of_weight):
    layer = linear(64, 48)
    layer.weight *= of_weight
    check(layer, torch.randn(3, 64) * of_x, "int8")


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1001, 120)

    def forward(self, tokens):
        return self.table(tokens) @ self.table.weight.T


def test_tied_weights_are_held_once():
    model, before = Tied(), testing.prepared_bytes()
    program = check(model, torch.randint(1001, (2, 5)), "int8")
    assert 1001 * 120 < testing.prepared_bytes() - before < 1.4 * 1001 * 120
    with pytest.raises(IndexError):
        program(torch.full((2, 5), 1001))


def test_bias_activation_and_residual_are_in_the_epilogue_and_siblings_share_their_codes():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 128)

        def forward(self, x):
            y = x.sigmoid()
            return self.a(y).relu() + x, self.b(y)

    x = torch.randn(9, 64)
    with testing.record() as record:
        spotweld.capture(Block(), (x,), quantize="int8")(x)
    assert record.launches == 3


def test_with_4_bits_tables_and_the_smallest_matrices_keep_8():
    model = nn.Sequential(Tied(), linear(1001, 64), linear(64, 48))
    tokens, before = torch.randint(1001, (5,)), testing.prepared_bytes()
    program = check(model, tokens, "int4", products=3)
    codes = 1008 * 128 + 64 * 1024 // 2 + 48 * 64
    assert codes < testing.prepared_bytes() - before < codes + 30_000
    del program


@pytest.mark.parametrize("front_end", ["capture", "torch.compile"])
def test_explain_gives_each_layer_s_format_bytes_and_error(front_end):
    model, x = nn.Sequential(linear(96, 64), linear(64, 4)), torch.randn(30, 96)
    if front_end == "capture":
        program = spotweld.capture(model, (x,), quantize="int4")
    else:
        program = native(model, quantize="int4")
    explanation = spotweld.explain(program, x)
    text = repr(explanation)
    assert "4-bit weights in groups of 32" in text
    shown = re.search(r"0\.weight +int4 +3.46 kB +([\d.]+)%\n.*1\.weight +float32 +1.02 kB\n", text)
    first = spotweld.capture(model[0], (x,), quantize="int4")
    assert float(shown[1]) == pytest.approx(100 * error(first(x), model[0](x)), abs=0.006)
    assert f"<td>int4</td><td>3.46 kB</td><td>{shown[1]}%</td>" in explanation._repr_html_()


def test_a_weight_that_changes_is_quantised_again():
    layer, x = linear(64, 64), torch.randn(3, 64)
    program = check(layer, x, "int8")
    layer.weight.normal_()
    assert error(program(x), layer(x)) < BOUNDS["int8"]


def test_weights_inside_control_flow():
    layer = linear(64, 64)

    def f(x):
        return torch.cond(x.sum() > -1e9, layer, torch.neg, (x,))

    check(f, torch.randn(3, 64), "int8")


def two_layers():
    return nn.Sequential(nn.Sequential(linear(64, 64)), nn.ReLU(), linear(64, 64))


@pytest.mark.parametrize(("patterns", "products"), [(["2"], 1), (["0.0.weight"], 1), (["0.*", "2.weight"], 0), ([], 2)])
def test_both_front_ends_exempt_weights_by_name(patterns, products):
    model, x = two_layers(), torch.randn(3, 64)
    program = check(model, x, "int8", products, quantize_except=patterns)
    assert torch.equal(native(model, quantize="int8", quantize_except=patterns)(x), program(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int2"}, "must be 'int8', 'int4' or None, not 'int2'"),
        ({"quantize": True}, "must be 'int8', 'int4' or None, not True"),
        ({"quantize": "int8", "freeze": False}, "cannot go with freeze=False"),
        ({"quantize": "int8", "quantize_except": "head"}, "must be a list of names"),
        ({"quantize": "int8", "quantize_except": ["head"]}, "'head', which matches no weight"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        spotweld.capture(two_layers(), (torch.randn(3, 64),), **options)


def test_training_is_refused():
    with torch.enable_grad(), pytest.raises(spotweld.UnsupportedError, match="is for inference"):
        native(two_layers(), quantize="int8")(torch.randn(3, 64))
