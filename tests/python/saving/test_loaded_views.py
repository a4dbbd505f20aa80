"""A loaded program's results share memory and version counters as eager's do."""

import numpy as np
import pytest
import torch
from shell import command

import spotweld


def views(x):
    return x, x[1:], x.t()[::2], x.diagonal(), x[0].expand(2, 4), x.unfold(1, 2, 1), x.view(torch.int32)[1], x[:0]


def versions_after_writing(tensors, written):
    before = [tensor._version for tensor in tensors]
    torch.autograd.graph.increment_version(tensors[written])
    return [tensor._version - old for tensor, old in zip(tensors, before, strict=True)]


@pytest.mark.parametrize(
    "make", [lambda: torch.randn(3, 4), lambda: torch.randn(4, 3).t(), lambda: torch.randn(5, 9)[1:4, 1::2]]
)
def test_a_view_of_an_argument_has_its_memory_and_version_counter_whatever_its_strides(reloaded, make):
    loaded, x = reloaded(views, torch.randn(3, 4)), make()
    got, want = loaded(x), views(x)
    torch.testing.assert_close(got[:-1], want[:-1], check_stride=True)
    assert [view.data_ptr() for view in got[:-1]] == [view.data_ptr() for view in want[:-1]]
    assert versions_after_writing(got, 0) == [1] * len(got)
    for array, view in zip(loaded(x.numpy())[:-1], want[:-1], strict=True):
        assert array.ctypes.data == view.data_ptr() and np.array_equal(array, view)


def test_a_write_through_a_view_is_noticed_by_the_backward_pass(reloaded):
    loaded, x, w = reloaded(lambda x: x[1:], torch.ones(3)), torch.ones(3), torch.ones(3, requires_grad=True)
    with torch.enable_grad():
        loss = (x * w).sum()
        loaded(x).mul_(5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_reshape_is_a_view_just_where_eagers_is(reloaded):
    loaded = reloaded(lambda x: x.reshape(-1), torch.ones(3, 4))
    for x in (torch.randn(3, 8)[:, ::2], torch.randn(4, 3).t()):
        got, want = loaded(x), x.reshape(-1)
        assert torch.equal(got, want) and (got.data_ptr() == x.data_ptr()) == (want.data_ptr() == x.data_ptr())


def test_a_wider_dtype_needs_an_aligned_storage_offset_as_in_eager(reloaded):
    loaded, base = reloaded(lambda x: x.view(torch.int64), torch.ones(4)), torch.randn(6)
    assert torch.equal(loaded(base[2:]), base[2:].view(torch.int64))
    with pytest.raises(RuntimeError, match="storage offset 1"):
        loaded(base[1:5])


def test_results_that_are_views_of_each_other_share_a_version_counter(reloaded):
    def f(x):
        y, z = x * 2, x + 1
        return y.t(), y, y.view(torch.int16), z[2], z[:, 1], z[:0], x - 1

    x = torch.randn(3, 4)
    want = f(x)
    for program in (reloaded(f, x), spotweld.capture(f, (x,))):
        got = program(x)
        torch.testing.assert_close(got, want)
        assert all(versions_after_writing(got, k) == versions_after_writing(want, k) for k in (0, 1, 2, 3, 4, 6))


def test_an_argument_that_was_written_before_a_fault_has_a_new_version(reloaded):
    loaded, x = reloaded(lambda x, i: x.add_(1)[i], torch.ones(3), torch.tensor([0])), torch.ones(3)
    with pytest.raises(spotweld.GuardError):
        loaded(x, torch.tensor([0.5]))
    assert x._version == 0
    with pytest.raises(IndexError):
        loaded(x, torch.tensor([3]))
    assert x._version > 0


def test_a_view_that_a_tensor_cannot_be_is_copied_or_refused(reloaded):
    loaded = reloaded(lambda x, y: (x[1:], y + 1), torch.ones(4), torch.ones(1))
    backwards, frozen = np.arange(4, dtype=np.float32)[::-1], np.frombuffer(bytes(16), np.float32)
    assert loaded(backwards, torch.ones(1))[0].tolist() == [2, 1, 0]
    assert loaded(frozen, torch.ones(1))[0].add_(1).tolist() == [1, 1, 1] and not frozen.any()
    with pytest.raises(spotweld.GuardError, match="'x' is a negated view"):
        loaded(torch.ones(4, dtype=torch.complex64).conj().imag, torch.ones(1))


def test_as_strided_needs_the_captured_layout_of_an_array_and_of_a_file(reloaded, tmp_path):
    def f(x, y):
        return x.as_strided((2,), (3,), 5) * y.as_strided((2,), (1,))

    base = torch.randn(6, 4)
    loaded, array = reloaded(f, base[:3], base[3:].clone()), base.numpy()
    np.testing.assert_array_equal(loaded(array[:3], array[2:5]), f(base[:3], base[2:5]))
    with pytest.raises(spotweld.GuardError, match="'x' starts 4 elements into its memory"):
        loaded(array[1:4], array[:3])
    with pytest.raises(spotweld.GuardError, match=r"'y' has strides \[1, 3\]"):
        loaded(array[:3], np.asfortranarray(array[:3]))
    rows, columns = tmp_path / "rows.npy", tmp_path / "columns.npy"
    np.save(rows, array[:3])
    np.save(columns, np.asfortranarray(array[:3]))
    command("run", tmp_path / "f.weld", rows, rows)
    assert "'y' has strides [1, 3]" in command("run", tmp_path / "f.weld", rows, columns, status=1)

    loaded = reloaded(f, base[1:4], base[3:].clone())
    with pytest.raises(spotweld.GuardError, match="'x' is an array, which has no storage offset"):
        loaded(array[1:4], array[:3])
    assert "'x' starts 0 bytes into its memory" in command("run", tmp_path / "f.weld", rows, rows, status=1)


def test_as_strided_on_a_computed_value_needs_the_layout_that_it_inherits(reloaded):
    def f(x, a, image):
        pooled = torch.nn.functional.adaptive_avg_pool2d(image, 1)
        return (x * 2).as_strided((3,), (1,), 1), (a @ a).as_strided((3,), (1,)), pooled

    x, a, image = torch.randn(4, 4), torch.randn(4, 4), torch.randn(2, 3, 4, 4)
    loaded = reloaded(f, x, a, image.contiguous(memory_format=torch.channels_last))
    shifted = torch.randn(5, 4)[1:]
    torch.testing.assert_close(loaded(shifted, a.t(), image), f(shifted, a.t(), image))
    with pytest.raises(spotweld.GuardError, match=r"'x' has strides \[1, 4\]"):
        loaded(x.t(), a, image)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.contiguous().add_(1).sum(),
        lambda x: x.reshape(-1).add_(1).sum(),
        lambda x: (x[1:].flatten(), x.add_(1))[0].sum(),
        lambda x: x.contiguous(),
        lambda x: x * x.is_contiguous(),
    ],
)
@pytest.mark.parametrize("shapes", [None, [{0: torch.export.Dim("rows", min=1)}]], ids=["static", "dynamic"])
def test_other_strides_are_refused_where_they_would_change_what_is_shared(reloaded, f, shapes):
    x, turned = torch.randn(4, 4), torch.randn(4, 4).t()
    for example, other in ((x, turned), (turned, x)):
        loaded, twin = reloaded(f, example, dynamic_shapes=shapes), example.clone()
        torch.testing.assert_close((loaded(example), example), (f(twin), twin))
        with pytest.raises(spotweld.GuardError, match="'x' has strides"):
            loaded(other)


@pytest.mark.parametrize("f", [lambda x: x.contiguous(), lambda x: x * (x.shape[0] > 2 or x.is_contiguous())])
def test_a_file_that_depends_on_strides_takes_its_example_with_gaps(reloaded, f):
    x = torch.randn(4, 5)[:, :3]
    loaded = reloaded(f, x, dynamic_shapes=[{0: torch.export.Dim("rows", min=1)}])
    for rows in (4, 2, 1):
        torch.testing.assert_close(loaded(x[:rows]), f(x[:rows]))


def test_other_strides_pass_where_a_copy_cannot_be_told_from_a_view(reloaded):
    def f(x):
        return x.contiguous().reshape(-1) * 2

    x = torch.randn(4, 4)
    torch.testing.assert_close(reloaded(f, x)(x.t()), f(x.t()))
