"""Operators whose meaning in eager depends on the kernel that it picks, or that tracing rewrites."""

import pytest
import torch
import torch.nn.functional as F


def native(function):
    torch.compiler.reset()
    return torch.compile(function, backend="spotweld", fullgraph=True, options={"fallback": False})


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [
        ((1, 2, 9), False),
        ((1, 2, 9, 8), False),
        ((1, 2, 130, 8), False),
        ((1, 5, 130, 8), True),
        ((1, 5, 9, 3, 8), True),
    ],
)
def test_a_scale_that_rounds_to_the_same_or_twice_the_size_samples_as_eager_does(shape, channels_last):
    def resize(x):
        modes = "nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[x.dim() - 3]
        return [F.interpolate(x, scale_factor=scale, mode=mode) for mode in modes for scale in (1.1, 2.1)]

    x = torch.randn(shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(native(resize)(x), resize(x), check_stride=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_fused_encoder_layer_runs_natively(norm_first, activation):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [4]])
    got = native(layer.eval())(x, src_key_padding_mask=padding)
    torch.testing.assert_close(got, layer(x, src_key_padding_mask=padding))


def test_one_hot_checks_its_classes():
    encode = native(lambda labels: F.one_hot(labels, 3))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        encode(torch.tensor([0, 3]))
    assert encode(torch.tensor([0, 2])).tolist() == [[1, 0, 0], [0, 0, 1]]


def test_a_float_is_compared_in_the_default_dtype():
    x = torch.tensor([2**24 + 1])
    assert not native(lambda x: x > 2**24 + 0.5)(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert native(lambda x: x > 2**24 + 0.5)(x)
    finally:
        torch.set_default_dtype(torch.float32)
