"""Sliding windows, borders, lookups and short loops, which must keep their vectors whole in any layout."""

import random

import pytest
import torch
import torch.nn.functional as F
from native import checked
from torch import randn

import spotweld


def image(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def assembly_of(f, *args, folder, monkeypatch):
    """That of all its kernels, after checking the result."""
    monkeypatch.setenv("SPOTWELD_DUMP", str(folder))
    torch.testing.assert_close(spotweld.capture(f, args, fallback=False)(*args), f(*args), atol=1e-4, rtol=1e-4)
    listings = [path.read_text() for path in folder.glob("*/*_kernel_*.txt")]
    assert listings
    return "\n".join(listings)


@pytest.mark.parametrize("seed", range(16))
def test_random_windows(seed):
    rng = random.Random(seed)
    channels = rng.choice([3, 8, 20, 32])
    window = rng.choice([2, 4, 5]), rng.choice([3, 5, 7, 15])
    stride, dilation = rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
    padding = rng.randint(0, window[0] // 2), rng.randint(0, window[1] // 2)
    x = rng.choice([image, randn])(rng.choice([1, 2]), channels, rng.randint(9, 20), rng.randint(29, 40))
    each = rng.choice([size for size in (1, 1, 2, 4, 8) if channels % size == 0])

    def f(x, w):
        return (
            F.conv2d(x, w, None, stride, padding, dilation, channels // each).tanh(),
            F.max_pool2d(x, window, stride, padding, dilation),
            F.avg_pool2d(x, window, stride, padding),
        )

    checked(f, x, randn(channels, each, *window))


def test_the_position_of_a_window_s_largest_element_is_the_first():
    x = image(1, 16, 12, 12).round()
    checked(lambda x: x.unfold(2, 5, 1).unfold(3, 5, 1).flatten(4).argmax(-1), x)


def test_a_long_window_keeps_its_precision():
    checked(lambda x: x.unfold(0, 4001, 1).sum(-1), randn(4020, 16) + 100)


@pytest.mark.parametrize("seed", range(6))
def test_random_concatenations(seed):
    rng = random.Random(seed)
    parts = [image(1, rng.choice([16, 32, 32, 5, 24]), 6, 7) for _ in range(rng.randint(4, 20))]
    checked(lambda *parts: torch.cat(parts, 1).relu() * 2, *parts)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize(("width", "before", "after"), [(96, 3, 3), (50, 17, 1), (33, 32, 32), (70, 0, 9)])
def test_borders_that_repeat_the_inside(mode, width, before, after):
    checked(lambda x: F.pad(x, (before, after), mode=mode) * 2, randn(2, 3, width))


@pytest.mark.parametrize("each", [2, 4, 8, 10])
@pytest.mark.parametrize("groups", [3, 32])
def test_group_norms_of_a_channels_last_image(groups, each):
    x = image(2, groups * each, 19, 23) + 50
    checked(lambda x, w, b: F.silu(F.group_norm(x, groups, w, b)), x, *randn(2, groups * each))


def test_a_channels_last_group_norm_takes_whole_pixels():
    program = checked(lambda x: F.group_norm(x, 32), image(1, 128, 32, 32))
    assert [name.rsplit("_", 1)[1] for name in program.launches] == ["128x1024", "32x4"] * 2 + ["1024x128"]


def test_interleaved_channels_are_stored_in_pairs():
    program = checked(lambda x: F.channel_shuffle(x, 2).relu(), image(1, 96, 10, 10))
    assert [name.rsplit("_", 1)[1] for name in program.launches] == ["100x48"]


def test_a_lookup_keeps_the_layout_of_its_source():
    program = checked(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), randn(1, 5, 30, 40))
    assert [name.rsplit("_", 1)[1] for name in program.launches][-2:] == ["150x80", "5x60x80"]


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x, w: F.conv2d(x, w, padding=1), [(1, 32, 20, 20), (3, 32, 3, 3)]),
        (lambda x: F.pad(x.permute(0, 2, 3, 1), (3, 3, 0, 0), mode="reflect") * 2, [(2, 96, 4, 4)]),
    ],
    ids=["few output channels", "reflection"],
)
def test_nothing_is_gathered(f, shapes, tmp_path, monkeypatch):
    assert "masked.gather" not in assembly_of(f, *(image(*x) for x in shapes), folder=tmp_path, monkeypatch=monkeypatch)


@pytest.mark.parametrize("seed", range(10))
def test_random_folds(seed):
    rng = random.Random(seed)
    size, stride, dilation, padding = ([rng.randint(low, high) for _ in "hw"] for low, high in [(1, 4)] * 3 + [(0, 2)])
    pixels = [(k - 1) * d + rng.randint(1, 20) for k, d in zip(size, dilation, strict=True)]
    columns = F.unfold(randn(2, 3, *pixels), size, dilation, padding, stride).normal_()
    program = checked(lambda x: F.fold(x, pixels, size, dilation, padding, stride), columns[rng.choice([0, ...])])
    assert not any("scatter" in name for name in program.launches)


def convolution_gradients(gradient, x, weight, stride=1, groups=1):
    wanted = [True, True, False]
    return torch.ops.aten.convolution_backward(
        gradient, x, weight, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups, wanted
    )[:2]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("each", [1, 4])
def test_gradients_of_convolutions_with_small_groups(each, stride):
    gradient, x = image(3, 48, 12 // stride, 18 // stride), image(3, 48, 12, 18)
    checked(lambda *args: convolution_gradients(*args, stride, 48 // each), gradient, x, randn(48, each, 3, 3))


def test_a_weight_is_packed_for_each_direction_by_a_kernel_of_its_own():
    def f(gradient, x, weight):
        return F.conv2d(x, weight, padding=1), convolution_gradients(gradient, x, weight)[0]

    program = checked(f, image(2, 64, 6, 6), image(2, 64, 6, 6), randn(64, 64, 3, 3))
    assert sum(name.startswith("copy") for name in program.launches) == 2


def test_a_scatter_into_zeros_keeps_the_layout_of_its_updates(tmp_path, monkeypatch):
    def f(gradient):
        return torch.ops.aten.upsample_bilinear2d_backward(gradient, [20, 20], [1, 32, 10, 10], False).square().sum()

    assert "masked.scatter" not in assembly_of(f, image(1, 32, 20, 20), folder=tmp_path, monkeypatch=monkeypatch)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_the_phases_of_a_transposed_convolution(groups):
    checked(lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), 1, 0, groups), image(2, 6, 5, 7), randn(6, 5, 4, 3))
