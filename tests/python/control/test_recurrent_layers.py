"""`nn.LSTM`, `nn.GRU` and `nn.RNN` become loops."""

import copy

import pytest
import torch
from programs import native
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld._tools import testing

LAYERS = {
    "LSTM": lambda: nn.LSTM(5, 8, num_layers=2, bidirectional=True, batch_first=True),
    "projected LSTM": lambda: nn.LSTM(5, 8, proj_size=3, bias=False),
    "GRU": lambda: nn.GRU(5, 8),
    "RNN": lambda: nn.RNN(5, 8, nonlinearity="relu", bidirectional=True, bias=False),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
def test_one_saved_program_serves_every_length(make, tmp_path):
    layer = make()
    time = int(layer.batch_first)
    program = spotweld.capture(layer, (randn(3, 3, 5),), dynamic_shapes=[{time: Dim("t", min=1)}], fallback=False)
    program.save(tmp_path / "f.weld", ["avx2"])
    for length in (1, 3, 40):
        x = randn(length, 3, 5).movedim(0, time).contiguous()
        assert_close(spotweld.load(tmp_path / "f.weld")(x), layer(x))
    assert_close(program(x), layer(x), check_stride=True)


def test_the_kernels_do_not_grow_with_the_length():
    def kernels(length):
        layer, x, state = nn.LSTM(5, 8), randn(length, 5), (randn(1, 8), randn(1, 8))
        with testing.record() as record:
            assert_close(spotweld.capture(layer, (x, state), fallback=False)(x, state), layer(x, state))
        return len(record.ran[0].launches)

    assert kernels(300) == kernels(7)


@each_layer
@pytest.mark.parametrize("front_end", ["capture", "torch.compile"])
@torch.enable_grad()
def test_gradients(make, front_end):
    layer, x = make(), randn(4, 3, 5, requires_grad=True)

    def gradients(run, x):
        output, state = run(x)
        return torch.autograd.grad(output.square().sum() + state[-1].sum(), [x, *layer.parameters()])

    if front_end == "capture":
        got = spotweld.capture(lambda x: gradients(layer, x), (x,), fallback=False)(x)
    else:
        with torch._dynamo.config.patch(allow_rnn=True), testing.record() as record:
            got = gradients(native(lambda x: layer(x)), x)
        assert len(record.ran) == 2
    assert_close(got, gradients(layer, x))


@pytest.mark.parametrize("wanted", ["weight_ih_l0", "bias_hh_l0", "state"])
@torch.enable_grad()
def test_the_gradient_of_one_tensor_alone(wanted):
    layer, x, state = nn.LSTM(5, 8).requires_grad_(False), randn(4, 5), (randn(1, 8), randn(1, 8))
    tensor = getattr(layer, wanted, state[1]).requires_grad_()

    def gradient(x):
        return torch.autograd.grad(layer(x, state)[0].sum(), tensor)

    assert_close(spotweld.capture(gradient, (x,), fallback=False)(x), gradient(x))


def test_dropout_applies_between_layers_while_training():
    layer, x = nn.GRU(5, 8, num_layers=2, dropout=0.5), randn(4, 3, 5)
    program = spotweld.capture(layer, (x,), fallback=False)
    (_, first), (_, second) = program(x), program(x)
    assert_close(first[0], copy.deepcopy(layer).eval()(x)[1][0])
    assert not torch.equal(first[1], second[1])


def test_autocast():
    layer, x = nn.GRU(5, 8), randn(4, 3, 5)
    with torch.autocast("cpu"):
        assert_close(spotweld.capture(layer, (x,), fallback=False)(x), layer(x), atol=0.02, rtol=0)


def test_explain_reports_a_layer_that_dynamo_has_skipped():
    layer = nn.GRU(5, 8)
    text = repr(spotweld.explain(lambda x: layer(x.sin())[0].cos(), randn(4, 3, 5)))
    outside = text.partition("outside any graph:")[2]
    assert "aten.addmm.default: 5 calls" in outside and "aten.sin" not in outside
    assert "Nothing fell back" not in text
