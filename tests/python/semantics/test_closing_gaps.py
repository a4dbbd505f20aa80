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
