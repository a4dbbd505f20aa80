"""The operators and formulas of models that torchao or PT2E has quantised."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It defines the operators.
from torch import nn
from torch.export import Dim
from torch.nn import functional

import spotweld
from spotweld._tools import testing

decomposed = torch.ops.quantized_decomposed
OUTPUTS, INPUTS, GROUP = 176, 256, 32


def codes(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape, dtype=dtype)


class Layer(nn.Module):
    def __init__(self, formula, **buffers):
        super().__init__()
        self.formula = formula
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x):
        return self.formula(x, **dict(self.named_buffers()))


def assert_agrees(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    assert torch.dist(got.double(), want.double()) <= 8 * torch.finfo(want.dtype).eps * want.double().norm()


def by_channel(dtype):
    scale = torch.rand(OUTPUTS).to(dtype)
    return Layer(lambda x, w, scale: x @ w.T.to(dtype) * scale, w=codes(OUTPUTS, INPUTS), scale=scale)


def by_group(dtype):
    def formula(x, w, scale, zero):
        return functional.linear(x, ((w.view(OUTPUTS, -1, GROUP).to(dtype) - zero.to(dtype)) * scale).view(w.shape))

    groups = OUTPUTS, INPUTS // GROUP, 1
    return Layer(formula, w=codes(OUTPUTS, INPUTS), scale=torch.rand(groups).to(dtype), zero=codes(*groups))


def by_column(dtype):
    scale = torch.rand(OUTPUTS).to(dtype)
    return Layer(lambda x, w, scale: x @ (w.to(dtype) * scale), w=codes(INPUTS, OUTPUTS), scale=scale)


def packed_int8(dtype):
    scale = torch.rand(OUTPUTS).to(dtype)
    return Layer(lambda x, w, scale: torch._weight_int8pack_mm(x, w, scale), w=codes(OUTPUTS, INPUTS), scale=scale)


def packed_int4(dtype):
    w = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (OUTPUTS, INPUTS), dtype=torch.int32), 1)
    scales = torch.randn(INPUTS // GROUP, OUTPUTS, 2).to(dtype)
    return Layer(lambda x, w, scales: torch._weight_int4pack_mm_for_cpu(x, w, GROUP, scales), w=w, scales=scales)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (by_channel, torch.float32),
        (by_group, torch.bfloat16),
        (by_column, torch.float32),
        (packed_int8, torch.bfloat16),
        (packed_int4, torch.float32),
    ],
)
def test_quantised_weights_are_read_where_they_lie(make, dtype):
    layer = make(dtype)
    for rows, freeze in (1, True), (3, False), (21, True):
        x = torch.randn(rows, INPUTS).to(dtype)
        with testing.record() as record:
            assert_agrees(spotweld.capture(layer, (x,), freeze=freeze, fallback=False)(x), layer(x))
        # The activations may be packed. A copy of the weights in floats would take at least 2 bytes each.
        assert record.ran[0].prepared_bytes + record.arena_bytes - x.nbytes < 1.5 * OUTPUTS * INPUTS


def test_a_file_holds_the_bytes_and_no_floats(tmp_path):
    layer, x = by_group(torch.float32), torch.randn(9, INPUTS)
    program = spotweld.capture(layer, (x,), freeze=True, dynamic_shapes=[{0: Dim("n", min=1)}])
    program.save(tmp_path / "f.weld", targets=["avx2"])
    assert (tmp_path / "f.weld").stat().st_size < 2 * OUTPUTS * INPUTS
    for rows in 1, 2, 9:
        assert_agrees(spotweld.load(tmp_path / "f.weld")(x[:rows]), layer(x[:rows]))


def rounded(x, zero=3, dtype=torch.int8):
    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, 0.02, zero, *limits), 0.02, zero, *limits)


def static_layer(product, *shape):
    def formula(x, w, scales, zeros):
        return product(x, decomposed.dequantize_per_channel(w, scales, zeros, 0, -128, 127, torch.int8))

    return Layer(formula, w=codes(*shape), scales=torch.rand(shape[0]), zeros=torch.randint(-9, 9, shape[:1]))


def byte_products(layer, x, freeze):
    with testing.record() as record:
        options = {"freeze": freeze, "fallback": False}
        assert_agrees(torch.compile(layer, backend="spotweld", options=options)(x), layer(x))
    return sum("byte_product" in name for name in record.ran[0].launches)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_linear_layer_of_pt2e_multiplies_integers(freeze):
    layer = static_layer(lambda x, w: functional.linear(rounded(x, 120, torch.uint8), w), 50, 70)
    assert byte_products(layer, torch.randn(2, 9, 70), freeze) == 1


@pytest.mark.parametrize(("freeze", "groups", "dtype"), [(False, 1, torch.int8), (True, 2, torch.uint8)])
def test_a_convolution_of_pt2e_multiplies_integers(freeze, groups, dtype):
    def convolve(x, w):
        return functional.conv2d(rounded(x, 100, dtype), w, padding=(1, 2), stride=(2, 1), groups=groups)

    assert byte_products(static_layer(convolve, 28, 20, 3, 2), torch.randn(2, 20 * groups, 7, 6), freeze) == 1


def test_a_file_holds_one_copy_of_weights_with_zero_points(tmp_path):
    layer, x = static_layer(lambda x, w: functional.linear(rounded(x), w), 500, 512), torch.randn(4, 512)
    spotweld.capture(layer, (x,), freeze=True).save(tmp_path / "f.weld", targets=["avx2"])
    assert (tmp_path / "f.weld").stat().st_size < 1.3 * 500 * 512
    assert_agrees(spotweld.load(tmp_path / "f.weld")(x), layer(x))


def test_scales_that_change_along_the_sum_stay_in_float():
    def product(x, w):
        return rounded(x) @ w

    assert byte_products(static_layer(product, 64, 48), torch.randn(20, 64), True) == 0


def test_quantising_by_pt2e_is_exact():
    def f(x):
        limits = -128, 127, torch.int8
        results = [rounded(x)]
        for choose in decomposed.choose_qparams.tensor, decomposed.choose_qparams_symmetric.tensor:
            chosen = choose(x, -128, 127, 1e-7, torch.int8)
            quantized = decomposed.quantize_per_tensor.tensor(x, *chosen, *limits)
            results += [*chosen, quantized, decomposed.dequantize_per_tensor.tensor(quantized, *chosen, *limits)]
        chosen = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        quantized = decomposed.quantize_per_token(x, *chosen, *limits)
        return [*results, quantized, decomposed.dequantize_per_token(quantized, *chosen, *limits, torch.float32)]

    x = torch.randn(30, 70) + 1
    torch.testing.assert_close(spotweld.capture(f, (x,), fallback=False)(x), f(x), atol=0, rtol=0)


@pytest.mark.parametrize("rows", [1, 5, 40, 200])
def test_integer_products_need_no_frozen_weights(rows):
    x, w = codes(rows, 200), codes(71, 200)
    x[0], w[0], w[1] = -128, -128, 127
    with testing.record() as record:
        assert torch.equal(spotweld.capture(torch._int_mm, (x, w.T), fallback=False)(x, w.T), x.int() @ w.T.int())
    assert any("byte_product" in name for name in record.ran[0].launches) == (rows > 1)
