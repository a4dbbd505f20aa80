"""Programs with dynamic sizes that the fuzzer once found to differ from eager, shrunk."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical, native
from torch.export import Dim

import spotweld

hop = torch.ops.higher_order


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def agrees(f, *calls, lowest=0):
    """Each call is a tensor or a tuple of them. The first is the example, and all its sizes above 1 are dynamic."""
    calls = [args if isinstance(args, tuple) else (args,) for args in calls]
    marks = [{dim: Dim.AUTO(min=lowest) for dim, size in enumerate(x.shape) if size > 1} for x in calls[0]]
    program = spotweld.capture(f, calls[0], dynamic_shapes=marks, fallback=False)
    for args in calls:
        assert_identical(f, *args, compiled=program)


def test_layouts_that_a_memory_format_decides():
    def f(x):
        return F.avg_pool1d(x, 2), F.pad(x[None], (1, 1), value=2.0), torch.cat([x[None], x[None]], 1)

    agrees(f, small(2, 6, 3).mT, small(3, 8, 5).mT)


def test_a_computed_size_of_1_broadcasts_and_is_squeezed():
    agrees(lambda x: x[2:] + x, small(3, 4), small(3, 7))
    for lowest in (0, 2):
        agrees(lambda x: x[:, ::3].squeeze(), small(4, 2), small(4, 7), small(5, 3), lowest=lowest)


def test_an_index_whose_sign_depends_on_a_size():
    agrees(lambda x, y: (x[-y.shape[0] :] + 1, x[y.shape[0] - 2]), *[(small(7), small(n)) for n in (3, 0, 1, 5)])


def test_a_body_closes_over_a_size():
    def f(x, y):
        n = y.shape[0]
        return hop.cond(x.sum() > 0, lambda a: (a + n,), lambda a: (a * n,), (x,))

    agrees(f, (small(3), small(4)), (small(5), small(2)))


def test_equal_sizes_with_different_formulas():
    def f(x):
        def paired(a):
            return a.reshape(-1, 2).flip(1).flatten()

        chosen = hop.cond(x.sum() > 0, lambda a: (paired(a),), lambda a: (a + 1,), (x,))
        return chosen, hop.while_loop(lambda i, a: i < 3, lambda i, a: (i + 1, paired(a)), (torch.tensor(0), x), ())

    agrees(f, small(6), small(10))


def test_a_write_shows_whether_a_size_of_1_makes_a_view():
    def f(x):
        y = x + 1
        y.t().reshape(-1).add_(1)
        y.t().contiguous().mul_(2)
        return y

    agrees(f, small(3, 4), small(1, 4), small(3, 1), small(2, 5))


def test_an_empty_row_reads_nothing():
    agrees(lambda x: x.cumsum(0), small(1, 4).expand(3, 4), torch.empty_strided((0, 4), (0, 1)))


def test_a_guard_is_not_merged_with_one_of_eagers_checks():
    agrees(lambda x: x.flatten().amax(0) if x.numel() > 0 else x.sum(), small(3, 4), small(0, 4))


def test_a_size_that_is_assumed_to_be_1_is_1_in_products_too():
    def f(x):
        places = F.max_pool1d(x, 2, return_indices=True)[1]
        return places.flatten()[torch.arange(x.numel()) % places.numel()]

    agrees(f, small(2, 2, 2), small(3, 4, 3), small(3, 4, 6))


def test_compiling_for_one_size_after_the_trace_has_fixed_another():
    def f(x, y, image, weight):
        return x @ y, F.conv2d(image, weight, None, (1, 3), 2) + 0, y.reshape(5)

    agrees(f, (small(4, 5), small(5), small(4, 4, 48, 4).mT.double(), small(3, 4, 3, 3).double()), lowest=2)


def test_a_temporary_whose_size_may_be_negative_for_all_that_ranges_say():
    def f(image, weight):
        result = F.conv2d(image, weight, stride=(1, 3))
        return result.sum(1) + 0, result.sum(2) + 0

    agrees(f, *[(small(1, 4, 6, width), small(9, 4, 5, 5)) for width in (48, 50)])


def test_sizes_that_were_taken_for_one_are_told_apart_later():
    def f(query, key, value, other):
        return F.scaled_dot_product_attention(query, key, value), (key.sum(2) + other.sum(2))

    compiled = torch.compile(f, backend="spotweld", options={"fallback": False})
    for length, other in ((3, 3), (5, 5), (6, 6), (7, 4)):
        args = [torch.randn(1, 2, count, 8) for count in (1, length, length, other)]
        torch.testing.assert_close(compiled(*args), f(*args))


def test_the_stride_of_a_size_of_1_still_suggests_a_memory_format():
    def f(image, weight, line):
        return F.conv2d(image, weight), F.adaptive_avg_pool1d(line, 2)

    agrees(f, (small(3, 3, 6, 4), small(2, 1, 1, 3).movedim(-1, 1), small(2, 1, 2).mT))


def test_settling_one_operators_sizes_does_not_upset_another():
    def f(source, index, weight, target):
        return target.index_add(2, index, source), F.conv2d(source, weight, None, (1, 2), (2, 1))

    agrees(f, (small(3, 2, 2, 2), torch.tensor([1, 0]), small(2, 2, 3, 2), small(3, 2, 2, 2)))


def test_a_sum_along_the_one_dimension_of_a_scalar():
    agrees(lambda x: x[1, 2].sum(0) + x[2, 1].any(0), small(3, 4), small(5, 7))


def test_an_index_from_data_into_a_tensor_with_gaps():
    def f(x):
        return x.flatten()[torch.arange(5) % x.numel()] * x.reshape(-1)[x[0, 0].long().abs()].sum()

    agrees(f, *[(small(rows, 3, 8)[..., ::2],) for rows in (4, 5)])


def test_a_reshape_to_sizes_whose_bounds_overflow():
    def rolled(x, columns, rows):
        copy = x.clone()
        turned = copy.reshape(columns.shape[0], 1, rows.shape[0])
        turned.sub_(turned.roll(1, 2))
        return (copy.clone(),)

    def f(x, columns, rows):
        return torch.cond(x.sum() < 1e9, rolled, lambda x, *_: (x.clone(),), (x, columns, rows))

    agrees(f, *[(small(m, n), small(n), small(m)) for m, n in [(17, 7), (48, 7)]], lowest=2)


@pytest.mark.parametrize("batch", [0, 2])
def test_a_convolution_without_channels(batch):
    agrees(F.conv2d, *[(small(batch, channels, 4, 5), small(3, channels, 1, 1)) for channels in (6, 0)])


def test_a_write_through_flatten_reaches_what_eagers_does():
    def f(x):
        x[:, :-1, :, -2:4].flatten(1, 3).add_(1)
        return x * 2

    agrees(f, small(3, 2, 2, 5), small(4, 2, 3, 5))


def test_a_returned_reshape_of_a_written_argument_stays_a_view():
    def f(x):
        x[:-1] = 2
        return x[1:-1, :-1, :, -2:4].flatten(1, 3)

    agrees(f, small(3, 2, 7, 5), small(3, 4, 8, 5))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x + 1).permute(2, 0, 1).reshape(x.shape[2] * x.shape[0], -1),
        lambda x: x.permute(2, 0, 1).flatten(0, 1) * 2,
        lambda x: x.transpose(0, 1).contiguous(),
        lambda x: x.transpose(0, 1).contiguous().chunk(2, 2)[0],
        lambda x: x.permute(2, 0, 1).flatten(0, 1).flip(0).sort(1).values,
        lambda x: F.pad(
            x[..., None].repeat(1, 1, 1, 6).unflatten(3, (2, 3)).movedim((2, 4), (0, 2)).flatten(0, 1), (1, 1)
        ),
    ],
)
def test_a_copy_that_a_size_of_1_makes_a_view(f):
    agrees(f, small(3, 4, 5), small(1, 4, 5), small(3, 1, 5), small(3, 4, 1), small(1, 1, 5), small(2, 3, 4))


def saved(f, folder):
    spotweld.capture(f, (small(3, 4),), dynamic_shapes=[{0: Dim("rows")}]).save(folder / "f.weld")
    return spotweld.load(folder / "f.weld")


@pytest.mark.parametrize("f", [lambda x: x.t().contiguous(), lambda x: x.t().reshape(-1)])
def test_a_saved_program_serves_a_size_at_which_eager_returns_a_view(f, tmp_path):
    program = saved(f, tmp_path)
    assert_identical(f, small(2, 4), compiled=program)
    assert_identical(f, row := small(1, 4), compiled=program)
    assert program(row).data_ptr() == row.data_ptr()


@pytest.mark.parametrize(
    "f", [lambda x: x.t().clone(memory_format=torch.contiguous_format), lambda x: (x + 1).t().reshape(-1)]
)
def test_a_saved_program_takes_a_size_of_1_where_no_view_would_show(f, tmp_path):
    assert_identical(f, small(1, 4), compiled=saved(f, tmp_path))


@pytest.mark.parametrize("example", [(2, 2), (4, 5)])
def test_a_write_to_a_diagonal_that_may_be_empty(example):
    def f(x):
        x.diagonal(2).add_(1)
        return torch.diagonal_scatter(x, x.diagonal(-3) * 2, -3)

    agrees(f, small(*example), small(3, 2), small(2, 1), small(5, 6), small(1, 3))


def test_a_size_of_1_whose_symbol_is_later_replaced():
    def f(x, y):
        return x.chunk(3, 2)[0].where(x > 0, x) @ y

    agrees(f, (small(2, 3, 2), small(2)), (small(4, 5, 2), small(2)), (small(2, 3, 3), small(3)))


def test_a_product_of_sizes_is_0_without_each_being_so():
    def f(x):
        x[-3:9, 1:].tril_()
        return x + 1

    agrees(f, small(3, 3), small(67, 67), small(67, 1), small(5, 4), lowest=1)


@pytest.mark.parametrize(("convolve", "rank"), [(F.conv2d, 2), (F.conv3d, 3)])
def test_a_window_that_just_fits_keeps_the_memory_format(convolve, rank):
    def call(*image):
        return small(2, *image[-rank:], 4).movedim(-1, 1), small(5, 4, *[3] * rank)

    agrees(convolve, call(3, 3, 3), call(3, 9, 3), call(5, 4, 6))


@pytest.mark.parametrize("lowest", [0, 1, 2])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_attention_is_laid_out_like_its_query(batch, lowest):
    def f(x, keys):
        return F.scaled_dot_product_attention(x.transpose(-2, -3), keys * 0, keys)

    agrees(f, *((small(*batch, n, 5, 8), small(*batch, 5, 4, 8)) for n in (6, 7)), lowest=lowest)


def test_a_saved_network_takes_the_smallest_images(tmp_path):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 2, 1))
    images = [small(n, 3, h, w) for n, h, w in [(2, 9, 12), (1, 9, 2), (3, 2, 2)]]
    marks = [{0: Dim("n", min=1), 2: Dim.AUTO(min=2), 3: Dim.AUTO(min=2)}]
    spotweld.capture(model, images[:1], dynamic_shapes=marks).save(tmp_path / "f.weld")
    loaded = spotweld.load(tmp_path / "f.weld")
    for image in images:
        torch.testing.assert_close(loaded(image), model(image), check_stride=True)


def test_an_empty_tensor_may_be_divided_by_0():
    def f(x, y):
        return x % x.shape[1], x // y, x.fmod(y.sum()), x.div(y, rounding_mode="trunc")

    def call(columns, divisor):
        return small(3, columns).long(), torch.full((3, 1), divisor)

    agrees(f, call(4, 2), call(0, 0), call(5, -3))
    program = spotweld.capture(f, call(4, 2), dynamic_shapes=[{1: Dim.AUTO}, None])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        program(*call(4, 0))


PADS = {
    "grows_or_not": lambda x: F.pad(x.t(), (0, x.shape[0] % 3)) + 1,
    "grows_or_crops": lambda x: F.pad(x.t(), (x.shape[0] - 7, -1)),
    "made_contiguous": lambda x: F.pad(x.t(), (0, x.shape[0] % 3)).contiguous(),
}


@pytest.mark.parametrize("rows", [(6, 8, 5, 9), (8, 6, 9, 5)])
@pytest.mark.parametrize("name", PADS)
def test_a_pad_that_adds_nothing_keeps_the_layout(name, rows):
    calls = [small(count, 4) for count in rows]
    agrees(PADS[name], *calls, lowest=2)
    compiled = native(PADS[name], dynamic=True)
    for x in calls:
        assert_identical(PADS[name], x, compiled=compiled)


def test_saving_a_size_that_a_fixed_int_is_part_of(tmp_path):
    def f(x, y, n):
        return F.pad(x, (1, n)) + y

    marks = [{0: Dim.AUTO(min=2)}, {0: Dim.AUTO(min=2)}, Dim.AUTO(min=0)]
    spotweld.capture(f, (small(4), small(5), 0), dynamic_shapes=marks).save(tmp_path / "f.weld")
    assert_identical(f, small(7), small(8), 0, compiled=spotweld.load(tmp_path / "f.weld"))


@pytest.mark.parametrize("lowest", [0, 2])
@pytest.mark.parametrize("combine", [torch.add, torch.dot, lambda x, y: torch.stack([x, y]), lambda x, y: x.view_as(y)])
def test_a_caught_error_about_sizes_is_guarded(combine, lowest):
    def f(x, y):
        try:
            return combine(x, y)
        except RuntimeError:
            return x * 2

    marks = [{0: Dim("m", min=lowest)}, {0: Dim("n", min=lowest)}]
    program = spotweld.capture(f, (small(4), small(5)), dynamic_shapes=marks)
    for m, n in ((4, 5), (6, 6), (3, max(lowest, 1)), (7, 2)):
        assert_identical(f, torch.full((m,), 3.0), torch.ones(n), compiled=program)


def test_pooling_a_chunk_whose_size_would_be_negative_for_a_size_of_1():
    def f(x, n):
        chunk = x.chunk(n, 2)[1]
        return F.adaptive_avg_pool1d(chunk.double(), 2), chunk.split(n, 1)[-1]

    marks = [dict.fromkeys(range(3), Dim.AUTO(min=2)), Dim.AUTO(min=2)]
    program = spotweld.capture(f, (small(2, 2, 2), 2), dynamic_shapes=marks, fallback=False)
    for size, n in ((2, 2), (8, 4)):
        assert_identical(f, small(size, size, size), n, compiled=program)


def test_resizing_a_batch_that_is_empty_in_the_example():
    agrees(lambda x: F.interpolate(x[2:], size=3), small(2, 3, 4), small(5, 3, 4))


def test_joining_a_part_that_is_always_empty_to_one_that_may_be():
    agrees(lambda x, y: torch.cat([x[2:], y, x[2:]], 1), (small(2, 3), small(0, 4)), (small(2, 5), small(0, 2)))


@pytest.mark.parametrize("alpha", [1, 2])
def test_index_add_checks_no_index_of_an_empty_matrix(alpha):
    calls = [(small(3, columns), torch.tensor([0, 1, 1]), small(3, 3)) for columns in (4, 0, 2)]
    agrees(lambda x, index, source: x.index_add(1, index, source, alpha=alpha), *calls)


def test_a_row_whose_length_is_a_difference_of_small_sizes():
    def f(x, n):
        rest = x.split(n)[-1].exp()
        return rest - rest.amax(0, keepdim=True)

    program = spotweld.capture(f, (torch.zeros(12), 5), dynamic_shapes=[{0: Dim.AUTO(min=1)}, Dim.AUTO(min=1)])
    for length, n in ((12, 5), (200, 70)):
        assert_identical(f, torch.zeros(length), n, compiled=program)
