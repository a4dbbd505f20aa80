"""A result that views an argument as another dtype, where AOTAutograd cannot replay the views."""

import pytest
import torch
from programs import assert_identical, native

VIEWS = {
    "narrower": lambda x: x.expand((x.shape[0],)).view(torch.int8),
    "wider": lambda x: x[: x.shape[0] // 4 * 2].view(torch.int64),
    "sliced_afterwards": lambda x: x.view(torch.int8)[1 : x.shape[0]],
    "written": lambda x: x.add_(1).view(x.shape[0], 1).view(torch.int16),
    "beside_other_results": lambda x: (x + 1, x[1 : x.shape[0] - 1], x[2 : x.shape[0] - 1].view(torch.uint8)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_with_dynamic_shapes(name):
    compiled = native(VIEWS[name], dynamic=True)
    for size in (8, 13):
        assert_identical(VIEWS[name], torch.randn(size), compiled=compiled)
    assert_identical(VIEWS[name], torch.randn(12)[2:], compiled=compiled)


def test_as_complex_numbers():
    def f(x):
        return x[: x.shape[0] // 2 * 2].view(torch.complex64)

    x = torch.randn(9)
    view = native(f, dynamic=True)(x)
    assert torch.equal(view, f(x)) and view.data_ptr() == x.data_ptr()


def test_of_arguments_that_share_memory():
    def f(x, y):
        x.add_(1)
        return y.view(torch.int16)[1:]

    base = torch.randn(8)
    assert_identical(f, base[1:5], base[2:])


@torch.enable_grad()
@pytest.mark.parametrize("writes", [False, True])
def test_of_an_argument_that_needs_a_gradient(writes):
    def f(x):
        y = x.mul_(2) if writes else x
        return y.square().sum(), y[1 : y.shape[0] - 1].view(torch.int16)

    def run(function):
        leaf = torch.arange(10.0, requires_grad=True)
        x = leaf.clone()[2:]
        loss, view = function(x)
        loss.backward()
        version = x._version
        view.add_(1)
        return view, x, leaf.grad, x._version - version

    torch.testing.assert_close(run(native(f, dynamic=True)), run(f), rtol=0, atol=0)
