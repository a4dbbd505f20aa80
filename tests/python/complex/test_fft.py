"""Fourier transforms of any length, with eager's accuracy, gradients and errors."""

import numpy as np
import pytest
import torch
from programs import assert_like_eager, native
from torch import fft, nn
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld._tools import testing


def capture(f, *args, **options):
    return spotweld.capture(f, args, fallback=False, **options)


def assert_accurate(f, x):
    """In the root mean square, within a few units of the last place."""
    got, want = capture(f, x)(testing.guarded_copy(x)), f(x)
    exact = f(x.to(torch.promote_types(x.dtype, torch.float64)))
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    assert (got - exact).norm() <= 4 * torch.finfo(x.dtype).eps * exact.norm()


# Alone, signals run along their own axis, and from 16 on side by side. 37 needs Bluestein's algorithm.
@pytest.mark.parametrize("shape", [(1,), (3, 7), (2, 210), (17, 24), (37,)], ids=str)
def test_complex_transforms(shape):
    assert_accurate(fft.fft if len(shape) == 1 else fft.ifft, torch.randn(shape, dtype=torch.complex64))


@pytest.mark.parametrize("shape", [(2,), (45,), (19, 28)], ids=str)
def test_real_transforms_and_their_inverses(shape):
    assert_accurate(fft.rfft, torch.randn(shape))
    spectrum = torch.randn(*shape[:-1], shape[-1] // 2 + 1, dtype=torch.complex64)
    assert_accurate(lambda z: fft.irfft(z, shape[-1], norm="ortho"), spectrum)


def test_several_dimensions_in_float64():
    assert_accurate(lambda x: fft.fftn(x, (4, 6), (2, 0), "forward"), torch.randn(5, 3, 7, dtype=torch.float64))


def test_an_empty_batch():
    assert capture(fft.rfft2, torch.ones(0, 3, 4))(torch.ones(0, 3, 4)).shape == (0, 3, 3)


def test_a_dynamic_length_is_specialised():
    compiled = native(fft.rfft, dynamic=True)
    for length in (4, 6):
        assert_like_eager(fft.rfft, compiled, torch.randn(3, length))


def test_a_short_time_transform_inverts_and_has_gradients():
    def f(x, window):
        spectrum = torch.stft(x, 8, 2, window=window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs(), 8, 2, window=window)

    compiled = native(f)
    given = torch.randn(2, 20, requires_grad=True), torch.hann_window(8).requires_grad_()
    with torch.enable_grad():
        got, want = ((y, torch.autograd.grad(y.square().sum(), given)) for y in (compiled(*given), f(*given)))
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        with pytest.raises(RuntimeError, match="window overlap add min"):
            compiled(given[0], torch.eye(8)[0].clone().requires_grad_())


class LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        self.window, self.filters = nn.Buffer(torch.hann_window(40)), nn.Buffer(torch.rand(6, 21))

    def forward(self, audio):
        power = torch.stft(audio, 40, 16, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def test_a_saved_front_end_takes_any_number_of_samples(tmp_path):
    model = LogMel()
    program = capture(model, torch.randn(400), dynamic_shapes=[{0: Dim("samples", min=64, max=10**6)}])
    program.save(tmp_path / "mel.weld", targets=["avx2"])
    loaded = spotweld.load(tmp_path / "mel.weld")
    for samples in (64, 401, 3000):
        assert_close(loaded(audio := torch.randn(samples)), model(audio))


class SpectralConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2, 3, 2, dtype=torch.complex64))

    def forward(self, x):
        spectrum = fft.rfft2(x)
        mixed = torch.zeros_like(spectrum)
        mixed[..., :3, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :2], self.weight)
        return fft.irfft2(mixed, x.shape[-2:]), mixed


def test_a_saved_neural_operator_has_complex_weights_and_results(tmp_path):
    model, x = SpectralConvolution(), torch.randn(1, 2, 4, 6)
    capture(model, x).save(tmp_path / "operator.weld", targets=["avx2"])
    results = spotweld.load(tmp_path / "operator.weld")(x.numpy())
    assert results[1].dtype == np.complex64
    assert_close([*map(torch.from_numpy, results)], [*model(x)])
