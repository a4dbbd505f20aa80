"""What Spotweld lacks runs in eager, and the user is told."""

import warnings

import pytest
import torch
from programs import assert_like_eager, distinct, native, partly_eager

import spotweld
from spotweld._tools import testing


@torch.library.custom_op("frontend::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("frontend::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


@torch.library.custom_op("frontend::shortened", mutates_args=())
def shortened(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


@torch.library.custom_op("frontend::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("frontend::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if x.min() < 0:
        raise KeyError("negative")
    return x.clone()


for custom in (double, transposed, shortened, positive):
    custom.register_fake(lambda x: x.new_empty(x.shape))


def one_warning(f, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = partly_eager(f, **options)
        assert_like_eager(f, compiled, *args)
        assert_like_eager(f, compiled, *args)
    (message,) = (str(w.message) for w in caught if w.category is spotweld.FallbackWarning)
    return message


def test_one_warning_names_every_operator_and_its_line():
    message = one_warning(lambda x: torch.linalg.eigvals(double(x.sin()).diag_embed()).abs().cos(), torch.randn(16))
    assert "frontend.double.default" in message
    assert "linalg_eig" in message
    assert f"{__file__}:" in message
    assert "aten.sin" not in message


def test_new_sizes_do_not_warn_again():
    compiled = partly_eager(lambda x: double(x + 1), dynamic=True)
    with pytest.warns(spotweld.FallbackWarning) as caught:
        for size in (3, 4, 5):
            assert compiled(torch.ones(size)).tolist() == [4] * size
    assert len([w for w in caught if w.category is spotweld.FallbackWarning]) == 1


def test_without_fallback_the_error_names_the_operator():
    with pytest.raises(spotweld.UnsupportedError, match=r"frontend\.double\.default"):
        native(lambda x: double(x) + 1)(torch.ones(3))


def test_native_regions_are_as_large_as_dependencies_allow():
    def f(x):
        a = double(x.sin())
        b = double(x.cos())
        return (a + b).exp()

    with testing.record() as record:
        one_warning(f, torch.randn(64))
    assert len(record.ran[0].launches) == 2


@pytest.mark.parametrize(("fused", "launches"), [(True, 1), (False, 0)])
def test_a_lone_operator_between_eager_ones(fused, launches):
    with testing.record() as record:
        one_warning(lambda x: double(double(x).sin()), torch.randn(8), single_op_fusion=fused)
    assert len(record.ran[0].launches) == launches


def test_a_graph_with_nothing_native_is_not_compiled():
    with testing.record() as record:
        assert "whole graph" in one_warning(lambda x: double(x), torch.randn(8))
    assert not record.compiled


def test_an_eager_result_with_unexpected_strides_is_read_rightly_and_returned_as_it_is():
    def f(x):
        y = transposed(x)
        return y, y.sum(1)

    one_warning(f, torch.randn(5, 7))


def test_an_eager_result_of_an_unexpected_size_is_an_error():
    with pytest.warns(spotweld.FallbackWarning), pytest.raises(RuntimeError, match=r"shortened.* returned .*\[4\]"):
        partly_eager(lambda x: shortened(x) + 1)(torch.ones(5))


def test_an_eager_operators_exception_passes_through():
    compiled = partly_eager(lambda x: positive(x + 1) * 2)
    with pytest.warns(spotweld.FallbackWarning), pytest.raises(KeyError, match="negative"):
        compiled(torch.tensor([-5.0]))
    assert compiled(torch.tensor([1.0])).item() == 4


def test_an_effect_is_kept_though_nothing_uses_it():
    compiled, identity = partly_eager(lambda x: torch.linalg.inv(x * 2) + 1), torch.eye(2, dtype=torch.complex64)
    with pytest.warns(spotweld.FallbackWarning):
        torch.testing.assert_close(compiled(identity), identity / 2 + 1)
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(identity * 0)


def mutate_with_custom_operator(x):
    before = x.sin()
    increment(x)
    return before, x.cos()


def write_float8(x, z):
    z.copy_(x.exp())
    return z.float() + 1


def branch(x):
    return (
        torch.cond(x.sum() > 0, lambda v: torch.linalg.eigvals(v.diag_embed()).abs(), lambda v: v.cos(), (x * 2,)) + 1
    )


def size_from_data(x):
    chosen = distinct(x.sin())
    return chosen * 2, chosen.sum() + 1, x.new_ones(chosen.shape[0])


@pytest.mark.parametrize(
    ("f", "make"),
    [
        (mutate_with_custom_operator, lambda: [torch.randn(9)]),
        (write_float8, lambda: [torch.randn(9), torch.randn(9).to(torch.float8_e4m3fn)]),
        (branch, lambda: [torch.randn(9)]),
        (size_from_data, lambda: [torch.randn(9)]),
        (lambda x, z: (z.conj().imag, x.exp()), lambda: [torch.randn(9), torch.randn(9, dtype=torch.complex64)]),
        (lambda x: (x + 1).to(torch.float8_e4m3fn).float() * 2, lambda: [torch.randn(9)]),
        (lambda x: (x.exp() * 1j).logcumsumexp(0).imag + 1, lambda: [torch.randn(9)]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_mixed_graphs_agree_with_eager(f, make, dynamic):
    one_warning(f, *make(), dynamic=dynamic)


@pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")
def test_a_lazily_negated_argument_is_not_read_raw():
    z = torch.randn(9, dtype=torch.complex64)
    compiled = partly_eager(lambda x: x * 2 + 1)
    for x in (z.imag, z.conj().imag):
        torch.testing.assert_close(compiled(x), x * 2 + 1)


def test_a_view_chosen_by_data_is_returned_as_a_view():
    x = torch.randn(4, 3)
    row, _ = native(lambda x, i: (x[i][1:], x + 1))(x, torch.tensor(2))
    assert row.data_ptr() == x[2, 1:].data_ptr()


def test_another_device_is_left_to_eager():
    with pytest.warns(spotweld.FallbackWarning, match="meta"):
        a, b = partly_eager(lambda x, y: (x + 1, y + 1))(torch.ones(2), torch.ones(3, device="meta"))
    assert (a.tolist(), b.device.type, b.shape) == ([2, 2], "meta", (3,))


def test_a_result_that_autograd_does_not_follow_is_native():
    x = torch.randn(5, requires_grad=True)
    with torch.enable_grad():
        result = native(lambda x: x.detach().sin())(x)
    assert not result.requires_grad
    torch.testing.assert_close(result, x.sin())
