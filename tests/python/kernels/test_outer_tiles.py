"""Kernels that become the stages of one, and tasks that many threads share."""

import random

import pytest
import torch
import torch.nn.functional as F
from native import checked
from torch import randn

import spotweld
from spotweld._tools import testing


def stages_of(program):
    return [name.count("__") for name in program.launches if "_tiles__" in name]


def image(*shape):
    return randn(shape).contiguous(memory_format=torch.channels_last)


def diffuse(u):
    p = F.pad(u, (1, 1, 1, 1))
    return u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def separable(x, depthwise, pointwise):
    return F.conv2d(F.conv2d(x, depthwise, padding=1, groups=len(depthwise)).relu(), pointwise)


def test_a_chain_of_stencils_stores_nothing_between_them():
    program = checked(lambda u: diffuse(diffuse(diffuse(u))), randn(2048, 512))
    assert (stages_of(program), program.arena_bytes) == ([3], 0)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_depthwise_convolution_is_computed_in_the_tiles_of_a_pointwise_one(batch):
    x = image(batch, 64, 56, 56)
    program = checked(separable, x, randn(64, 1, 3, 3), randn(16, 64, 1, 1))
    assert stages_of(program) == [2]
    assert program.arena_bytes < x.nbytes / 10


def test_a_norm_is_computed_in_the_tiles_of_a_product():
    x = randn(6144, 128)
    program = checked(lambda x, w: F.layer_norm(x, (128,)) @ w, x, randn(128, 32))
    assert stages_of(program) == [2]
    assert program.arena_bytes < x.nbytes / 10


def test_weights_that_are_not_frozen_are_packed_a_panel_at_a_time():
    weight = randn(1024, 256, 1, 1)
    program = checked(F.conv2d, image(1, 256, 7, 7), weight)
    assert stages_of(program) == [2]
    assert program.arena_bytes < weight.nbytes / 10


def test_a_value_that_is_needed_elsewhere_is_stored_whole():
    def f(u):
        first = diffuse(u)
        return diffuse(first), first.t() @ first[:, :16]

    assert stages_of(checked(f, randn(2048, 512))) == []


def test_a_large_matrix_is_not_read_in_narrow_columns_to_save_a_small_buffer():
    assert stages_of(checked(lambda x: torch.var_mean(x, 0), randn(4096, 512))) == []


def test_a_chain_that_overwrites_its_input_reads_the_old_neighbours():
    u = randn(2048, 512)
    expected = diffuse(diffuse(diffuse(u)))
    spotweld.capture(lambda u: u.copy_(diffuse(diffuse(diffuse(u)))), (u,), fallback=False)(u)
    torch.testing.assert_close(u, expected)


def random_layer(draw, x):
    """A function of an image like `x` and of a weight, and that weight."""
    channels, wider = x.size(1), draw.choice([16, 24, 32, 48, 64])
    stride, side, dilation = draw.choice([1, 1, 2]), draw.choice([1, 3, 3]), draw.choice([1, 1, 2])
    padding, shift = draw.choice([0, *[side // 2 * dilation] * 3]), draw.randint(-3, 3)
    mode = draw.choice(["constant", "reflect", "replicate", "circular"])
    shape, layer = draw.choice(
        [
            ((wider, channels, side, side), lambda x, w: F.conv2d(x, w, None, stride, padding, dilation).relu()),
            ((wider, channels, 1, 1), F.conv2d),
            ((channels, 1, 3, 3), lambda x, w: F.conv2d(x, w, None, stride, dilation, dilation, channels).tanh()),
            ((channels, 1, 3, 3), lambda x, w: x + F.conv2d(F.pad(x, (1, 1, 1, 1), mode), w, groups=channels)),
            ((channels,), lambda x, w: F.layer_norm(x.movedim(1, -1), w.shape, w).movedim(-1, 1)),
            ((1,), lambda x, w: F.max_pool2d(x * w, 3, stride, 1)),
            ((1,), lambda x, w: x.sin() * w + x.sin().roll(shift, 2)),
            ((1,), lambda x, w: x.cos() * w + F.pad(x.cos(), (0, 0, shift, -shift))),
            ((1,), lambda x, w: x.softmax(3) * w + x.softmax(3).flip(shift % 4)),
            ((1,), lambda x, w: F.interpolate(F.avg_pool2d(x * w, 2), scale_factor=2, mode="bilinear")),
        ]
    )
    weight = randn(shape)
    return layer, weight / weight[0].numel() ** 0.5


def check_random_chain(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = image(draw.choice([1, 2, 3]), draw.choice([16, 32, 48]), draw.choice([56, 64, 90]), draw.choice([40, 57]))
    layers, weights, y = [], [], x
    for _ in range(draw.randint(2, 4)):
        layer, weight = random_layer(draw, y)
        y = layer(y, weight)
        layers.append(layer)
        weights.append(weight)

    def chain(x, *weights):
        for layer, weight in zip(layers, weights, strict=True):
            x = layer(x, weight)
        return x

    with testing.record() as record:
        got = spotweld.capture(chain, (x, *weights), fallback=False)(x, *weights)
    torch.testing.assert_close(got, y, rtol=1e-4, atol=1e-4)
    return stages_of(*record.ran)


def test_random_chains_agree_with_eager():
    tiled = [bool(check_random_chain(seed)) for seed in range(24)]
    assert sum(tiled) >= 6


SHARED = {
    "a deep product": (torch.mm, lambda: (randn(100, 3000), randn(3000, 70))),
    "bfloat16": (torch.mm, lambda: (randn(100, 3000).bfloat16(), randn(3000, 70).bfloat16())),
    "Winograd": (lambda x, w: F.conv2d(x, w, padding=1), lambda: (image(1, 64, 27, 30), randn(80, 64, 3, 3))),
    "Winograd with excluded pixels": (
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda: (image(1, 64, 27, 30), randn(80, 64, 3, 3) * (randn(64, 3, 3) > -1.5)),
    ),
    "a weight's gradient": (
        lambda x, g: torch.nn.grad.conv2d_weight(x, (64, 64, 3, 3), g, padding=1),
        lambda: (image(2, 64, 28, 28), image(2, 64, 28, 28)),
    ),
    "outer tiles": (F.conv2d, lambda: (image(1, 512, 14, 14), randn(512, 512, 1, 1))),
}


@pytest.mark.parametrize("name", SHARED)
def test_any_number_of_threads_divides_a_grain_and_gets_the_same_bits(name):
    f, make = SHARED[name]
    args, usual = make(), torch.get_num_threads()
    assert " in grains of " in checked(f, *args).text
    program = spotweld.capture(f, args, fallback=False)
    results = []
    try:
        for threads in (1, 3, 7, 24):
            torch.set_num_threads(threads)
            results.append(program(*args))
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(result, results[0]) for result in results)
