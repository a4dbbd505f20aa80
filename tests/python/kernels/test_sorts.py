"""Sorts of rows that are long enough for vectors to prepare their items."""

import pytest
import torch
from native import run

import spotweld


def orders(x):
    return *x.sort(stable=True), *x.sort(stable=True, descending=True), *x.topk(3), *x.t().topk(2, 0, largest=False)


@pytest.mark.parametrize("length", [16, 37, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8])
def test_ties_and_special_values_keep_eager_s_order(dtype, length):
    x = torch.randint(20, (5, length)).to(dtype)
    if dtype.is_floating_point:
        x[:, 3:15:3] = torch.tensor([torch.nan, -0.0, -torch.inf, torch.nan], dtype=dtype)
    torch.testing.assert_close(run(orders, x)[0], orders(x), rtol=0, atol=0, equal_nan=True)


def test_rows_of_any_length():
    length = torch.export.Dim("length", min=3)
    program = spotweld.capture(orders, (torch.randn(4, 40),), dynamic_shapes=({1: length},), fallback=False)
    for x in (torch.randn(4, n) for n in (3, 15, 16, 17, 40, 333)):
        torch.testing.assert_close(program(x), orders(x), rtol=0, atol=0)
