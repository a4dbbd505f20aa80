"""Matmul, convolution and attention, at sizes that leave part of a tile, a panel or a block over."""

import pytest
import torch
import torch.nn.functional as F
from native import checked, run
from torch import randn

import spotweld
from spotweld._tools import testing


def layouts(rows, columns):
    return randn(rows, columns), randn(columns, rows).t()


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 300, 77), (2, 33, 130), (13, 7, 17), (77, 130, 49), (16, 1100, 301), (130, 2500, 70), (67, 300, 1031)],
)
def test_matmul_in_every_layout(m, k, n):
    for a in layouts(m, k):
        for b in layouts(k, n):
            checked(lambda a, b, bias: (a @ b + bias).relu(), a, b, randn(n))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_batched_matmul_with_a_shared_operand(dtype):
    checked(lambda a, b: a @ b.expand(3, 40, 70), randn(3, 19, 40).to(dtype), randn(40, 70).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(2051, 1027, 150), (16387, 70, 201), (1536, 513, 200)])
def test_a_large_operand_that_is_strided_along_the_depth(m, k, n, dtype, monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")
    a = testing.guarded_copy(randn(k, m).to(dtype))
    checked(lambda a, b: a.t() @ b, a, randn(k, n).to(dtype))


def test_a_returned_product_is_not_computed_transposed_and_turned_back():
    assert len(checked(lambda a, b: (a @ b).relu(), randn(250, 500), randn(500, 390)).launches) == 2  # Pack, multiply.


def test_a_very_deep_product_is_as_accurate_as_eagers():
    checked(torch.mm, torch.rand(8, 200_000), torch.rand(200_000, 16))


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 20, 9, 11), (50, 20, 1, 1), {}),
        ((1, 3, 23, 21), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 300, 7, 7), (136, 300, 3, 3), {"padding": 1}),
        ((2, 12, 10, 1), (20, 6, 3, 1), {"groups": 2, "dilation": 2}),
        ((1, 40, 15, 15), (40, 1, 3, 3), {"groups": 40, "padding": 1}),
        ((1, 24, 15, 14), (48, 1, 5, 5), {"groups": 24, "padding": 2, "stride": 2}),
    ],
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolution(image, weight, options, memory_format):
    x = randn(image).contiguous(memory_format=memory_format)
    checked(lambda x, w, b: F.conv2d(x, w, b, **options).relu(), x, randn(weight), randn(weight[0]))


def convolution_and_gradients(**options):
    def f(x, w, gradient):
        stride, padding, groups = [options.get("stride", 1)] * 2, [options["padding"]] * 2, options.get("groups", 1)
        wanted = [True, True, False]
        both = torch.ops.aten.convolution_backward(
            gradient, x, w, None, stride, padding, [1, 1], False, [0, 0], groups, wanted
        )
        return F.conv2d(x, w, **options).relu() + gradient, *both[:2]

    return f


def winograd_kernels(program):
    return sum(name.startswith("winograd") for name in program.launches)


@pytest.mark.parametrize(
    ("image", "weight", "options", "dtype"),
    [
        ((3, 80, 15, 18), (112, 80, 3, 3), {"padding": 1}, torch.float32),
        ((1, 96, 20, 21), (64, 48, 3, 3), {"padding": 0, "groups": 2}, torch.float32),
        ((2, 48, 13, 13), (48, 48, 3, 3), {"padding": 2}, torch.bfloat16),
        ((2, 48, 12, 12), (48, 48, 3, 3), {"padding": 1}, torch.float64),
    ],
)
def test_winograd_is_as_accurate_as_eager(image, weight, options, dtype, monkeypatch):
    if dtype == torch.bfloat16:  # Instructions for bfloat16 would be chosen instead.
        monkeypatch.setenv("SPOTWELD_TARGET", "avx2")
    x, w = randn(image).relu().to(dtype), randn(weight).to(dtype)
    gradient = torch.randn_like(F.conv2d(x, w, **options))
    assert winograd_kernels(checked(convolution_and_gradients(**options), x, w, gradient)) == 3


def test_winograd_keeps_infinities_and_exact_zeros():
    x, w, gradient = torch.rand(2, 64, 13, 14), torch.rand(64, 64, 3, 3) + 0.1, torch.rand(2, 64, 13, 14) + 0.1
    x[0, 3, 5, 6], x[1, 9, 12, 0], x[1, 20, 1, 9] = torch.inf, -torch.inf, torch.nan
    x[0, :, 8:, 8:] = 0
    x[0, 40, 0, 10], x[0, 40, 2, 10], w[:, 40], gradient[0, :, :4, 9:12] = 3e38, -3e38, 0.25, 1e-3
    f = convolution_and_gradients(padding=1)
    got, program = run(f, x, w, gradient)
    assert winograd_kernels(program) == 3
    for ours, eager in zip(got, f(x, w, gradient), strict=True):
        assert torch.equal(ours.isnan(), eager.isnan())
        assert torch.equal(ours.isinf() * ours.sign().nan_to_num(), eager.isinf() * eager.sign().nan_to_num())
    assert torch.equal(got[0][0, :, 9:, 9:], gradient[0, :, 9:, 9:])


CROSS = torch.tensor([[0.0, 1, 0], [1, 1, 1], [0, 1, 0]])
CAUSAL = torch.tensor([[1.0, 1, 1], [1, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("masked", ["all", "some", "nearly"])
def test_winograd_lets_in_nothing_that_a_weight_excludes(masked):
    x, gradient = (torch.rand(2, channels, 15, 18) * (torch.rand(2, 1, 15, 18) < 0.05) for channels in (80, 48))
    w = torch.rand(48, 80, 3, 3) + 0.1
    if masked == "some":  # One channel, and one filter of another, are all that the input has.
        w[:, 70] *= CROSS
        w[5, 3] *= CROSS
        x[:, [k for k in range(80) if k not in (3, 70)]] = 0
        x[0, 3] = x[1, 70] = 0
    else:
        w *= CROSS + (1e-12 if masked == "nearly" else 0)
    f = convolution_and_gradients(padding=1)
    got, program = run(f, x, w, gradient)
    assert winograd_kernels(program) == 3
    torch.testing.assert_close(got, f(x, w, gradient), rtol=1e-3, atol=0)
    got, _ = run(lambda x, w: F.conv2d(x, w, padding=1), x, w)
    torch.testing.assert_close(got, F.conv2d(x, w, padding=1), rtol=1e-4, atol=0)


@pytest.mark.parametrize("huge", [-1e9, 1e5])
def test_winograd_is_not_moved_by_a_masked_pixel(huge):
    x, w, gradient = randn(2, 64, 14, 14), randn(64, 64, 3, 3) * CAUSAL, randn(2, 64, 14, 14)
    x[0, :, 7, 7], gradient[0, :, 7:9] = huge, 0  # Only the filters' last row meets it in their gradient.
    f = convolution_and_gradients(padding=1)
    got, program = run(f, x, w, gradient)
    assert winograd_kernels(program) == 3
    want = f(x, w, gradient)
    torch.testing.assert_close(got[0][0, :, :7], want[0][0, :, :7], rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(got[2][:, :, :2], want[2][:, :, :2], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("channels", "window", "padding"), [(3, 7, 3), (20, 3, 1), (20, 1, 0), (20, 4, 1)])
def test_a_strided_convolutions_gradients(channels, window, padding):
    x, w = randn(4, channels, 70, 37), randn(24, channels, window, window)
    gradient = torch.randn_like(F.conv2d(x, w, stride=2, padding=padding))
    checked(convolution_and_gradients(stride=2, padding=padding), x, w, gradient)


def test_a_gradient_whose_batch_is_a_size_of_its_own():
    f, batch = convolution_and_gradients(padding=1), {0: torch.export.Dim.DYNAMIC}
    args = randn(2, 3, 5, 5), randn(4, 3, 3, 3), randn(2, 4, 5, 5)

    def gradients(x, w, gradient):
        return torch.nn.grad.conv2d_weight(x, w.shape, gradient, padding=1)

    program = spotweld.capture(gradients, args, dynamic_shapes=(batch, None, batch), fallback=False)
    torch.testing.assert_close(program(*args), f(*args)[2])


def by_hand(q, k, v, mask=None):
    scores = q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v


def is_one_attention_kernel(program):
    names = [name.split("_") for name in program.launches]
    return sum("attend" in name for name in names) == 1 and not any({"dot", "amax"} & set(name) for name in names)


@pytest.mark.parametrize(("queries", "keys", "features"), [(8, 2, 2), (33, 21, 24), (70, 301, 17), (200, 200, 64)])
@pytest.mark.parametrize("f", [F.scaled_dot_product_attention, by_hand])
def test_attention_is_one_kernel(f, queries, keys, features):
    q, k, v = (randn(2, n, 3, features).transpose(1, 2) for n in (queries, keys, keys))
    hiding_a_row = (randn(2, 1, queries, keys) > 0).index_fill(2, torch.tensor(3), False)
    for mask in ((), (hiding_a_row,), (randn(2, 1, 1, keys) > -3,)):
        assert is_one_attention_kernel(checked(f, q, k, v, *mask))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_causal_attention_with_grouped_heads_keeps_no_scores(dtype):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    program = checked(f, *(randn(1, heads, 500, 16).to(dtype) for heads in (4, 2, 2)))
    assert is_one_attention_kernel(program)
    assert program.arena_bytes < 4 * 500 * 500 * 4 / 4


def test_attention_by_hand_spreads_nan_as_eager_does():
    q, k, v = randn(3, 1, 1, 300, 8)
    q[..., 5, 0] = v[..., 299, 1] = torch.nan
    checked(lambda q, k, v: by_hand(q, k, v, torch.ones(300, 300, dtype=torch.bool).tril()), q, k, v)


def test_weights_that_are_returned_are_computed_once():
    def f(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert not any("attend" in name for name in checked(f, *randn(3, 2, 20, 16)).launches)


def test_a_softmax_over_queries_is_not_attention():
    checked(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, *randn(3, 2, 16, 16))


@pytest.mark.parametrize("depth", [40, 2100])
def test_half_weights_are_read_where_they_lie(depth):
    weight = randn(301, depth).bfloat16()
    assert checked(F.linear, randn(20, depth).bfloat16(), weight).arena_bytes < 4 * 48 * (depth + 301)


@pytest.mark.parametrize(("depth", "dtype"), [(1024, torch.float32), (1001, torch.float32), (2048, torch.bfloat16)])
def test_a_frozen_matrix_is_packed_for_a_vector(depth, dtype):
    weight = torch.nn.Parameter(torch.randint(-2, 3, (depth, 701)).to(dtype))

    def f(x, y):
        return x[None] @ weight, weight.t() @ x, weight @ y

    given = [torch.randint(-1, 2, (n,)).to(dtype) for n in weight.shape]
    torch.testing.assert_close(spotweld.capture(f, given, freeze=True, fallback=False)(*given), f(*given))


def test_large_weights_stored_by_input_feature_are_read_where_they_lie():
    program = checked(torch.mm, torch.randn(8, 500), torch.randn(500, 1001))
    assert (len(program.launches), program.arena_bytes) == (1, 0)


def test_a_wide_depthwise_window_on_short_rows():
    checked(lambda x, w: F.conv2d(x, w, padding=3, groups=40), torch.randn(2, 40, 14, 13), torch.randn(40, 1, 7, 7))


@pytest.mark.parametrize("shape", [(48, 33, 9), (20, 17, 3), (16, 5, 25)])
def test_a_transpose_with_a_short_side(shape):
    checked(lambda x: x.permute(2, 1, 0).contiguous(), torch.randn(shape))
    checked(lambda x, y: y + x.permute(2, 1, 0), torch.randn(shape[::-1]), torch.randn(shape))


def test_a_large_transpose_whose_lines_share_cache_sets():
    checked(lambda x, y: (x.t() + y).contiguous(), torch.randn(777, 1024), torch.randn(1024, 777))


@pytest.mark.parametrize("tokens", [2, 3, 4, 7, 8, 17, 20, 24])
@pytest.mark.parametrize(("features", "depth"), [(70, 256), (33, 258), (40, 4100), (3000, 300)])
def test_few_tokens_share_their_vectors_between_steps_of_the_depth(tokens, features, depth):
    def f(x, w, b):
        return F.linear(x, w, b).relu(), (w.expand(2, -1, -1) @ torch.stack([x, -x]).mT).sum(0)

    program = checked(f, randn(tokens, depth), randn(features, depth), randn(features))
    if tokens == 2 and features == 3000:
        assert any("x8x75" in name for name in program.launches)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "depth"), [(2, 256), (3, 258), (5, 4100), (7, 264), (12, 272)])
def test_few_tokens_widen_half_weights_along_the_depth(dtype, tokens, depth):
    x, w = torch.randint(-3, 4, (tokens, depth)).to(dtype), torch.randint(-3, 4, (70, depth)).to(dtype)
    program = spotweld.capture(F.linear, (x, w), fallback=False)
    assert torch.equal(program(x, w), F.linear(x.float(), w.float()).to(dtype))
