"""`calibration=`: weights are rounded so that their errors cancel on inputs like the samples."""

import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import spotweld


def error(program, model, x):
    return float((program(x).float() - model(x).float()).norm() / model(x).float().norm())


def correlated(rows, channels):
    """Rows that mostly lie in a subspace, which is the same for each call."""
    basis = torch.randn(8, channels, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 8) @ basis + 0.1 * torch.randn(rows, channels)


def both(model, make, quantize="int4", **options):
    plain = spotweld.capture(model, (make(),), quantize=quantize, fallback=False, **options)
    samples = ((make(),) for _ in range(8))
    return plain, spotweld.capture(model, (make(),), quantize=quantize, calibration=samples, fallback=False, **options)


class Product(nn.Module):
    def __init__(self, f, *shape):
        super().__init__()
        self.f, self.weight = f, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.f(x, self.weight)


def image():
    return correlated(2 * 9 * 9, 32).view(2, 9, 9, 32).movedim(-1, 1)


LAYERS = {
    "linear": (lambda: nn.Linear(128, 70, bias=False), lambda: correlated(64, 128)),
    "padded groups": (lambda: nn.Linear(150, 64, bias=False), lambda: correlated(64, 150)),
    "bfloat16": (lambda: nn.Linear(128, 64, bias=False).bfloat16(), lambda: correlated(64, 128).bfloat16()),
    "on the left": (lambda: Product(lambda x, w: w.T @ x, 128, 64), lambda: correlated(64, 128).T),
    "slices": (lambda: Product(lambda x, w: x @ w[:64].T + x.flip(1) @ w[64:].T, 128, 64), lambda: correlated(64, 64)),
    "used twice": (lambda: Product(lambda x, w: x @ w + x.flip(1) @ w, 128, 64), lambda: correlated(64, 128)),
    "convolution": (lambda: nn.Conv2d(32, 48, (3, 2), stride=(1, 2), padding=1, bias=False), image),
}


@pytest.mark.parametrize(("layer", "make"), LAYERS.values(), ids=LAYERS)
def test_the_error_falls_on_other_inputs_of_the_kind(layer, make):
    model, x = layer(), make()
    before = model.weight.clone()
    plain, calibrated = both(model, make)
    assert error(calibrated, model, x) < 0.6 * error(plain, model, x)
    assert torch.equal(model.weight, before)


def test_8_bits_gain_too():
    model, x = nn.Linear(128, 256, bias=False), correlated(64, 128)
    plain, calibrated = both(model, lambda: correlated(64, 128), "int8")
    assert error(calibrated, model, x) < 0.95 * error(plain, model, x)


def test_explain_measures_the_error_from_the_original_weight():
    model, x = nn.Linear(128, 64, bias=False), torch.randn(64, 128)
    _, calibrated = both(model, lambda: correlated(64, 128))
    shown = re.search(r"weight +int4 .* ([\d.]+)%", repr(spotweld.explain(calibrated, x)))
    assert float(shown[1]) == pytest.approx(100 * error(calibrated, model, x), abs=0.006)


def test_a_few_samples_do_little_harm_to_inputs_unlike_them():
    model, x = nn.Linear(256, 64, bias=False), torch.randn(64, 256)
    plain, calibrated = both(model, lambda: torch.randn(1, 256), dynamic_shapes=[{0: Dim("rows", min=1)}])
    assert error(calibrated, model, x) < 1.1 * error(plain, model, x)


def test_a_weight_that_changes_is_rounded_as_without_calibration():
    model, x = nn.Linear(128, 64), correlated(64, 128)
    plain, calibrated = both(model, lambda: correlated(64, 128))
    assert not torch.equal(calibrated(x), plain(x))
    model.weight.mul_(1e-3)
    assert torch.equal(calibrated(x), plain(x))


def test_entries_share_a_calibration_and_one_copy_of_the_weights(tmp_path):
    model, x = nn.Linear(512, 2048, bias=False), correlated(16, 512)
    samples = [{"input": correlated(rows, 512)} for rows in (1, 200, 300)]
    many = spotweld.capture(model, (x,), quantize="int4", calibration=samples, dynamic_shapes=[{0: Dim("n", min=1)}])
    one = spotweld.capture(model, (x[0],), quantize="int4", calibration=many)
    spotweld.save(tmp_path / "f.weld", {"many": many, "one": one}, ["avx2"])
    assert (tmp_path / "f.weld").stat().st_size < 0.54 * model.weight.numel() + 200_000
    loaded = spotweld.load(tmp_path / "f.weld")
    assert torch.equal(loaded["many"](x), many(x))
    assert torch.equal(loaded["one"](x[0]), many(x)[0])
    assert error(loaded["many"], model, x) < 0.04


def test_calibrating_changes_no_state():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x.add_(torch.rand_like(x)))

    model, x = Counting(64, 64), torch.zeros(4, 64)
    model.register_buffer("calls", torch.zeros(()))
    random_state = torch.get_rng_state()
    spotweld.capture(model, (x,), quantize="int4", calibration=[(x,), (x,)])
    assert model.calls == 0 and not x.any() and torch.equal(torch.get_rng_state(), random_state)


X = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": [(X,)], "quantize": None}, ValueError, "goes with quantize="),
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": X}, TypeError, "must be a list of tuples"),
        ({"calibration": (X,)}, TypeError, "input 1 is a Tensor"),
        ({"calibration": [(X,), (X, X)]}, TypeError, "calibration input 2"),
        ({"calibration": [(X[:2],)]}, spotweld.GuardError, r"calibration input 1: .* has shape \[2, 64\]"),
        ({"calibration": [(X * torch.nan,)]}, ValueError, "a NaN or an infinity reaches the weight 'weight'"),
    ],
)
def test_bad_calibration_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        spotweld.capture(nn.Linear(64, 64), (X,), **{"quantize": "int4"} | options)


def test_torch_compile_refuses_it_by_name():
    with pytest.raises(Exception, match=r"only spotweld\.capture takes it"):
        torch.compile(nn.Linear(64, 64), backend="spotweld", options={"quantize": "int8", "calibration": [(X,)]})(X)
