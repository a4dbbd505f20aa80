"""`reshape` and `contiguous` copy at some dynamic sizes and give a view at others, none of which is 0 or 1."""

import pytest
import torch
from programs import assert_identical, native
from torch.export import Dim

import spotweld

# Each gives a view if `x` has 8 columns and `k` is 8 too, and a copy for the other arguments below.
COPIES = {
    "contiguous": lambda x, k: x[:, :k].contiguous(),
    "flatten": lambda x, k: x[:, :k].flatten(),
    "constant slice": lambda x, k: x[:, :8].reshape(2, -1),
    "steps": lambda x, k: x[:, :8:2].reshape(-1),
    "windows": lambda x, k: x[:, :8].unfold(1, 1, 4).reshape(2, 4, 1),
    "channels last": lambda x, k: (
        x[:, :k, None, None].permute(2, 1, 0, 3).contiguous(memory_format=torch.channels_last)
    ),
    # Its gap stays, and falls between the new dimensions.
    "new shape": lambda x, k: x[:, :6].reshape(-1, 30 - 3 * k),
}


def written(copy):
    def f(x, k):
        y = x * 2
        copy(y, k).add_(1)
        return y

    return f


USES = {"written": written, "returned": lambda copy: copy, "of a temporary": lambda copy: lambda x, k: copy(x * 2, k)}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("order", [1, -1], ids=["copy first", "view first"])
def test_a_gap_that_closes(copy, use, order):
    f = use(copy)
    calls = [(torch.arange(4.0 * n).view(4, n).clone(), k) for n, k in [(11, 6), (8, 8)][::order]]
    captured = spotweld.capture(f, calls[0], dynamic_shapes=[{1: Dim.AUTO}, Dim.AUTO], fallback=False)
    for compiled in (captured, native(f, dynamic=True)):
        for args in calls:
            assert_identical(f, *args, compiled=compiled)


FROM_DATA = {
    **{name: COPIES[name] for name in ("contiguous", "flatten", "channels last")},
    "transposed": lambda x, k: x[:, :k].t().reshape(-1),
    "new shape": lambda x, k: x[:, :k].reshape(2, -1),
    "ravel": lambda x, k: torch.ravel(x[:, :k]),
}


def copy_then_source(x, y):
    y.add_(1)
    return x * 2


def source_then_copy(x, y):
    x.add_(1)
    return y * 2


def copy_alone(x, y):
    before = x.sum()
    return y.add_(1).sum() + before + x.shape[0]


def source_alone(x, y):
    before = y.sum()
    return x.add_(1) + before


def both_ways(f, *args):
    return spotweld.capture(f, args, fallback=False), native(f)


@pytest.mark.parametrize("copy", FROM_DATA.values(), ids=FROM_DATA)
@pytest.mark.parametrize("use", [copy_then_source, source_then_copy, copy_alone, source_alone])
def test_a_gap_that_data_closes(copy, use):
    """The call raises exactly where a copy would give other values than eager's view."""

    def f(x, k, copy=copy):
        x = x * 2
        return use(x, copy(x, k.item()))

    x = torch.arange(32.0).view(4, 8)
    for compiled in both_ways(f, x, torch.tensor(3)):
        refused = 0
        for k in map(torch.tensor, (3, 0, 1, 7, 8, 20)):
            if torch.equal(f(x, k), f(x, k, lambda x, k: copy(x, k).clone())):
                assert torch.equal(compiled(x, k), f(x, k))
            else:
                with pytest.raises(RuntimeError, match="gives a view in eager"):
                    compiled(x, k)
                refused += 1
        assert bool(refused) == (use in (copy_then_source, source_then_copy))


def test_the_caller_would_see_a_write_through_a_gap_that_data_closes():
    def f(x, k):
        return x[:, : k.item()].contiguous().add_(1).sum()

    for compiled in both_ways(f, torch.ones(2, 4), torch.tensor(3)):
        assert compiled(torch.ones(2, 4), torch.tensor(3)) == 12
        with pytest.raises(RuntimeError, match="contiguous gives a view in eager"):
            compiled(torch.ones(2, 4), torch.tensor(4))


@torch.enable_grad()
def test_gradients_pass_a_gap_that_data_may_close():
    def f(x, k):
        return (x * 2)[:, : k.item()].flatten().relu_().sum()

    compiled = native(f)
    for k in map(torch.tensor, (3, 4)):
        x = torch.randn(2, 4, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(g(x, k), x) for g in (compiled, f)))
