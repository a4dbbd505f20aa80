"""Arithmetic in the lanes that a border masks off, which must not show in the result."""

import pytest
import torch
import torch.nn.functional as F
from native import run

OPERATORS = [
    torch.div,
    torch.sub,
    torch.pow,
    torch.fmod,
    torch.atan2,
    torch.eq,
    lambda a, b: a / 0,
    lambda a, b: a.log(),
]


def padded(x):
    return F.pad(x, (0, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("width", [2, 4, 8, 17, 20])
def test_a_border_is_the_same_before_and_after_any_operator(width, dtype):
    def f(*pairs):
        return [
            (padded(operator(*first)), operator(*map(padded, second)).flip(1))
            for operator, first, second in zip(OPERATORS, pairs[::2], pairs[1::2], strict=True)
        ]

    pairs = torch.rand(2 * len(OPERATORS), 2, 3, width, dtype=dtype).add(1).unbind()
    torch.testing.assert_close(run(f, *pairs)[0], f(*pairs), equal_nan=True)
