"""A captured function's float argument, beside a dynamic size or out of range."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import spotweld
from spotweld._tools import testing


@pytest.mark.parametrize(
    "f",
    [
        lambda x, ratio: x + 1 if x.shape[0] * ratio > 3 else x * 2,
        lambda x, ratio: x[: int(x.shape[0] * ratio)] * 2,
        lambda x, ratio: torch.arange(0, x.shape[0], ratio),
    ],
    ids=["branch", "slice", "arange"],
)
@pytest.mark.parametrize("ratio", [0.5, 0.3])
def test_a_condition_on_both_a_size_and_a_float(f, ratio):
    program = spotweld.capture(f, (torch.randn(4), ratio), dynamic_shapes=({0: Dim.AUTO}, None), fallback=False)
    for x in map(torch.randn, (4, 5, 12, 7, 2)):
        torch.testing.assert_close(program(x, ratio), f(x, ratio))


BEYOND_FLOAT32 = {
    "pow": torch.pow,
    "vector_norm": lambda x, s: torch.linalg.vector_norm(x, s, 1),
    "softplus_beta": F.softplus,
    "softplus_threshold": lambda x, s: F.softplus(x, 1.0, s),
    "elu": F.elu,
    "celu": F.celu,
    "leaky_relu": F.leaky_relu,
    "logit": torch.logit,
    "addmm_beta": lambda x, s: x.addmm(x, x, beta=s),
    "addmm_alpha": lambda x, s: x.addmm(x, x, alpha=s),
}


@pytest.mark.parametrize("name", BEYOND_FLOAT32)
def test_a_float_beyond_the_range_of_float32(name):
    f, x = BEYOND_FLOAT32[name], torch.tensor([[0.5, -2.0], [1.0, -1.0]])
    program = spotweld.capture(lambda x, s: f(x, s), (x, 0.25), fallback=False)
    if name in ("pow", "vector_norm"):
        assert torch.equal(program(x, 1e39), f(x, 1e39))
    else:
        for function in (f, program):
            with pytest.raises(RuntimeError, match="without overflow"):
                function(x, 1e39)


@pytest.mark.parametrize("factor", ["alpha", "beta"])
@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 1e5), (torch.float32, 1e39)])
@pytest.mark.parametrize("name", ["addr", "addmv"])
def test_a_factor_beyond_the_range_of_a_product_with_a_vector(name, dtype, large, factor):
    def f(x, s):
        return x.addr(x[0], x[1], **{factor: s}) if name == "addr" else x[0].addmv(x, x[1], **{factor: s})

    x = torch.tensor([[0.5, -2.0], [1.0, -1.0]], dtype=dtype)
    program = spotweld.capture(f, (x, 0.25), fallback=False)
    for s in (3.0, 0.0):
        assert torch.equal(program(x, s), f(x, s))
    for function in (f, program):
        with pytest.raises(RuntimeError, match="without overflow"):
            function(x, large)


@pytest.mark.parametrize("loss", ["mse_loss", "smooth_l1_loss", "huber_loss"])
def test_a_gradient_that_divides_by_a_dynamic_size_compiles_once(loss):
    @torch.enable_grad()
    def f(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(getattr(F, loss)(x, x.detach() * 3), x)

    with testing.record() as record:
        program = spotweld.capture(f, (torch.ones(4, 3),), dynamic_shapes=[{0: Dim("n", min=2)}], fallback=False)
        for x in (torch.randn(2, 3), torch.randn(7, 3)):
            torch.testing.assert_close(program(x), f(x))
    assert len(record.compiled) == 1
