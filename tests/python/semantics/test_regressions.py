"""Programs that the fuzzer once found to differ from eager, shrunk."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical, native
from torch.export import Dim

import spotweld


def small(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def test_a_rows_result_is_read_only_once_it_is_complete():
    def f(x, volume):
        return x * x.amax(1, keepdim=True), F.max_pool3d(volume, (2, 3, 2), return_indices=True)

    assert_identical(f, small(2, 17, dtype=torch.int64), small(2, 2, 2, 3, 2))


def test_a_scan_is_read_again_after_a_reduction_of_it():
    assert_identical(lambda x: x.cumsum(0) - x.cumsum(0).sum(0, keepdim=True), small(15, dtype=torch.int64))


@pytest.mark.parametrize("view", [lambda x: x[1:], torch.t])
def test_a_returned_view_of_one_of_two_overlapping_arguments(view):
    def f(a, b):
        return b[1, ::2].add_(100), a + 1

    x = small(3, 3)
    assert_identical(f, x, view(x))


@pytest.mark.parametrize(
    "write",
    [
        torch.Tensor.tril_,
        lambda y: y.masked_fill_(y > 0, 5),
        lambda y: y.scatter_(0, torch.zeros(1, 1, 1, dtype=torch.int64), 9),
        lambda y: y.cumsum_(1),
    ],
)
def test_an_intermediate_keeps_its_strides_when_it_is_written(write):
    def f(x):
        y = x + 1
        return write(y.permute(1, 2, 0)) * 2, y

    assert_identical(f, small(2, 3, 4))


def test_strides_that_dimensions_of_size_one_decide():
    def f(x, index, a, b, weight):
        return x[:, None, :, :, :1].index_fill(4, index, -1), F.conv2d(a * b, weight, None, (1, 2), (1, 0)) + 0

    a, b = small(2, 2, 1, 1, dtype=torch.float16), small(2, 1, 1, 2, dtype=torch.float64).movedim(-1, 1)
    assert_identical(f, small(1, 2, 2, 2).movedim(-1, 1), torch.tensor([0]), a, b, small(2, 2, 1, 1).double())


def test_an_empty_batch_is_resized():
    assert_identical(lambda x: F.interpolate(x, scale_factor=1.5), small(0, 2, 4))


@pytest.mark.parametrize("shape", [(2, 0, 4), (0, 0, 4), (2, 0, 3, 3), (2, 0, 1, 1, 1)])
def test_resizing_no_channels_raises_eagers_error(shape):
    with pytest.raises(RuntimeError, match="Non-empty"):
        spotweld.capture(lambda x: F.interpolate(x, size=3), (small(*shape),))


def test_strides_that_the_indices_decide():
    assert_identical(lambda x, i: (x[0][i], x[:, i]), small(2, 4), torch.randint(4, (5, 3)).t())
    assert_identical(lambda x, i: x.permute(2, 1, 0)[:, i], small(2, 2, 1), torch.tensor([1, 0]))


def test_rolling_keeps_channels_last_where_eager_does():
    def f(x):
        return x.roll(1, 1), x.roll((1, -2), (2, 3)), x.roll(3, 1), x.roll(1)

    assert_identical(f, small(2, 4, 5, 3).movedim(-1, 1))


def test_operators_that_take_bool_only_without_dimensions():
    assert_identical(lambda x: (x.kthvalue(1, 0).values, x.cumsum(0, dtype=torch.bool)), torch.tensor(True))


def test_a_pad_that_only_crops_ignores_its_value():
    assert_identical(lambda x: F.pad(x, (0, -1), value=-7), small(2).abs().to(torch.uint8))


def test_attention_is_laid_out_like_its_query_in_dimensions_of_size_1_too():
    def f(q, kv, weight):
        return F.conv1d(F.scaled_dot_product_attention(q, kv, kv), weight, stride=3, padding=2)

    assert_identical(f, small(2, 2, 1).mT, torch.zeros(2, 2, 2), torch.ones(2, 1, 1))


def test_a_kernel_whose_vector_code_llvm_cannot_select():
    assert_identical(lambda x: x.sort(stable=True).values.sum(), small(12, dtype=torch.int8))


def test_a_new_dimension_of_size_1_has_eagers_stride():
    assert_identical(lambda x: x.permute(1, 2, 0).expand(1, 70, 2, 2).round(), small(2, 2, 1).mT)


def test_a_running_sum_of_a_0_d_tensor_keeps_the_sign_of_zero():
    assert_identical(lambda x: x.cumsum(0), torch.tensor(-0.0))


def test_a_tensor_with_gaps_keeps_them_when_it_is_written():
    def f(x):
        copies = x.relu_().contiguous(), x.reshape(-1)
        x.neg_()
        return copies

    assert_identical(f, small(3, 7)[:, 1:5])


def test_pooling_in_one_dimension_has_eagers_strides():
    assert_identical(lambda x: (F.max_pool1d(x, 2), F.avg_pool1d(x, 2)), small(2, 6, 3).mT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tracing_decides_by_eagers_strides(dynamic):
    def f(x):
        written, copied, reshaped = (x.roll(1, 2) for _ in range(3))
        written.masked_fill_(x > 0, 0.5)
        return written, copied.contiguous().add_(1), copied, reshaped.reshape(-1).add_(1), reshaped

    assert_identical(f, small(2, 4, 5, 3).movedim(-1, 1), compiled=native(f, dynamic))


def test_what_a_scatter_updates_in_place_is_also_copied_to_other_arguments():
    def f(x, updates, other, index):
        x.index_add_(1, index, updates)
        updates.copy_(x)
        other.copy_(x)

    assert_identical(f, small(3, 3)[:, 1:], small(3, 2), small(3, 2), torch.tensor([1, 1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_power_keeps_all_digits_of_its_exponent(dynamic):
    x = torch.tensor([2.0**31, 1e20, 1e-20, 1, 0, -0.0, -2, torch.inf, torch.nan])
    compiled = native(lambda x, exponent: x**exponent, dynamic)
    for exponent in (1.7, -1.3):
        torch.testing.assert_close(
            compiled(x, exponent), (x.double() ** exponent).float(), rtol=3e-7, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_depthwise_convolution_of_one_pixel_has_eagers_strides(dtype, batch):
    image = torch.ones(batch, 1, 1, 4, dtype=dtype).movedim(-1, 1)
    assert_identical(lambda x, w: F.conv2d(x, w, padding=2, groups=4), image, torch.ones(4, 1, 1, 1, dtype=dtype))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_forgets_the_stride_of_a_dimension_of_size_1(dynamic):
    def f(volume, weight):
        return F.conv2d(volume.flatten(3), weight)

    volume = small(2, 3, 4, 5, 1, dtype=torch.float64).movedim(-1, 1)
    assert_identical(f, volume, small(2, 1, 1, 1, dtype=torch.float64), compiled=native(f, dynamic=dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", [lambda x: x[..., 1:].flatten(1), lambda x: x.expand(1, -1, -1, -1)])
def test_a_view_with_corrected_strides_still_shares_a_written_argument(view, dynamic):
    def f(x):
        x[1:, :, 0] = 2
        return view(x)

    assert_identical(f, small(3, 1, 2), compiled=native(f, dynamic=dynamic))


@pytest.mark.parametrize(
    "write",
    [lambda x, i: x.index_fill_(0, i, 1), lambda x, i: x.index_copy_(0, i, x.new_ones(1, *x.shape[1:]))],
    ids=["index_fill", "index_copy"],
)
def test_writing_slices_along_an_empty_dimension(write):
    def f(x, i):
        return write(x.diagonal(2), i)

    index = torch.tensor([0])
    for function in (f, native(f)):
        with pytest.raises(IndexError, match="out of bounds"):
            function(torch.ones(2, 2), index)
    assert_identical(write, torch.ones(0, 0), index)  # No slice has an element, so eager tests no index.


def test_the_top_zero_of_a_scalar_is_the_scalar():
    assert_identical(lambda x: x.topk(0), torch.tensor(2.5))


def test_a_choice_between_masks_compiles_for_avx2(monkeypatch):
    def f(x, rows):
        padded = F.pad(x, (1, 2, 1, 2), value=True)[:, 344:775]
        return padded.index_put((rows,), padded, accumulate=True)

    monkeypatch.setenv("SPOTWELD_TARGET", "avx2")
    args = small(384, 1030) > 0, torch.randint(387, (387,))
    compiled = spotweld.capture(f, args, dynamic_shapes=[{0: Dim.AUTO}, {0: Dim.AUTO}], fallback=False)
    assert_identical(f, *args, compiled=compiled)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing_keeps_channels_last_at_dynamic_sizes(mode):
    def f(x, size):
        return F.interpolate(x, size=size, mode=mode, antialias=True)

    x = small(2, 2, 2, 2).movedim(-1, 1)
    compiled = spotweld.capture(f, (x, 5), dynamic_shapes=[dict.fromkeys(range(4), Dim.AUTO), Dim.AUTO], fallback=False)
    torch.testing.assert_close(compiled(x, 5), f(x, 5), check_stride=True)
