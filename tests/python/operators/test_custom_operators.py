"""`register_decomposition`."""

import pytest
import torch
from programs import native
from torch import Tensor, randn
from torch.export import Dim
from torch.testing import assert_close

import spotweld


@torch.library.custom_op("tests::scaled_sine", mutates_args=())
def scaled_sine(x: Tensor, scale: float) -> Tensor:
    return torch.from_numpy(x.detach().sin().numpy() * scale).T.contiguous().T


scaled_sine.register_fake(lambda x, scale: x.new_empty(x.shape[::-1]).T)
# Not the true gradient, to show whose is used.
scaled_sine.register_autograd(lambda _, gradient: (gradient * 3, None))
spotweld.register_decomposition(scaled_sine, lambda x, scale: x.sin() * scale)


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: Tensor, amounts: list[Tensor]) -> None:
    x.numpy()[...] += sum(amount.numpy() for amount in amounts)


@spotweld.register_decomposition(torch.ops.tests.bump)
def _(x, amounts):
    return x.add_(sum(amounts))


@pytest.fixture(params=["capture", "torch.compile"])
def compiled(request):
    def capture(f, *args):
        return spotweld.capture(f, args, fallback=False)

    return capture if request.param == "capture" else lambda f, *_: native(f)


def test_it_has_the_operators_values_and_strides(compiled):
    def f(x):
        return scaled_sine(x + 1, 2.0)

    x = randn(3, 4)
    assert_close(compiled(f, x)(x), f(x), check_stride=True)


def test_it_may_write_to_an_argument(compiled):
    def f(x, y):
        bump(x[1], [y, y * 2])
        return x.sum()

    ours, eager, y = torch.ones(2, 3), torch.ones(2, 3), randn(3)
    assert_close((compiled(f, ours, y)(ours, y), ours), (f(eager, y), eager))


@torch.enable_grad()
def test_the_gradient_is_the_one_registered_with_pytorch():
    x = randn(3, 4, requires_grad=True)
    native(lambda x: scaled_sine(x, 2.0))(x).sum().backward()
    assert_close(x.grad, torch.full((3, 4), 3.0))


def test_it_is_saved_with_dynamic_shapes(tmp_path):
    program = spotweld.capture(lambda x: scaled_sine(x, 2.0), (randn(3, 4),), dynamic_shapes=[{0: Dim("n", min=1)}])
    program.save(tmp_path / "f.weld", ["avx2"])
    x = randn(7, 4)
    assert_close(spotweld.load(tmp_path / "f.weld")(x), scaled_sine(x, 2.0))


def test_a_result_is_never_an_argument_itself_and_must_fit_the_fake_kernel():
    @torch.library.custom_op("tests::same", mutates_args=())
    def same(x: Tensor) -> Tensor:
        return x.clone()

    x = torch.ones(3)
    spotweld.register_decomposition(same, lambda x: x)
    assert spotweld.capture(lambda x: same(x).add_(1), (x,), fallback=False)(x).tolist() == [2, 2, 2]
    assert x.tolist() == [1, 1, 1]
    same.register_fake(lambda x: x.double())
    with pytest.raises(ValueError, match=r"gives a torch.float32 tensor of shape \[3\], but its fake kernel gives"):
        spotweld.capture(lambda x: same(x), (x,))


@pytest.mark.parametrize(
    ("operator", "function", "message"),
    [
        (torch.sin, torch.cos, "takes an operator"),
        (torch.ops.aten.add, torch.add, "several overloads"),
        (torch.ops.aten.t.default, torch.t, "returns a view"),
        (bump, 3, "must be a function"),
    ],
)
def test_a_bad_registration_is_named(operator, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spotweld.register_decomposition(operator, function)
