"""The random operators, each with the distribution that its results must follow."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.distributions import Cauchy, Exponential, LogNormal, Normal

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Draw:
    function: Callable  # Of a vector of ones, which gives the size and the dtype.
    cdf: Callable


def uniform(low, high):
    return lambda x: ((x - low) / (high - low)).clamp(0, 1)


def integers(low, high):
    return lambda x: uniform(low, high)(x.floor() + 1)


def atoms(weights):
    return lambda x: sum(weight * (x >= value).double() for value, weight in weights.items())


STANDARD = Normal(0, 1).cdf
DRAWS = {
    "rand": Draw(lambda x: torch.rand(x.shape, dtype=x.dtype), uniform(0, 1)),
    "rand.generator": Draw(lambda x: aten.rand.generator(x.shape, generator=None), uniform(0, 1)),
    "rand_like": Draw(torch.rand_like, uniform(0, 1)),
    "rand_like.generator": Draw(lambda x: aten.rand_like.generator(x, generator=None), uniform(0, 1)),
    "uniform": Draw(lambda x: aten.uniform(x, -2, 3), uniform(-2, 3)),
    "randn": Draw(lambda x: torch.randn(x.shape, dtype=x.dtype), STANDARD),
    "randn.generator": Draw(lambda x: aten.randn.generator(x.shape, generator=None), STANDARD),
    "randn_like": Draw(torch.randn_like, STANDARD),
    "randn_like.generator": Draw(lambda x: aten.randn_like.generator(x, generator=None), STANDARD),
    "normal.Tensor_Tensor": Draw(lambda x: torch.normal(x, 2 * x), Normal(1, 2).cdf),
    "normal.Tensor_float": Draw(lambda x: torch.normal(x, 3.0), Normal(1, 3).cdf),
    "normal.float_Tensor": Draw(lambda x: torch.normal(-1.0, x / 2), Normal(-1, 0.5).cdf),
    "normal.float_float": Draw(lambda x: torch.normal(2.0, 3.0, x.shape), Normal(2, 3).cdf),
    "normal_functional": Draw(lambda x: aten.normal_functional(x, 2, 3), Normal(2, 3).cdf),
    "log_normal": Draw(lambda x: aten.log_normal(x, 0.5, 0.25), LogNormal(0.5, 0.25).cdf),
    "exponential": Draw(lambda x: aten.exponential(x, 4), Exponential(4).cdf),
    "cauchy": Draw(lambda x: aten.cauchy(x, 1, 2), Cauchy(1, 2).cdf),
    "geometric": Draw(lambda x: aten.geometric(x, 0.25), lambda x: 1 - 0.75 ** x.floor().clamp(min=0)),
    "randint": Draw(lambda x: torch.randint(7, x.shape), integers(0, 7)),
    "randint.low": Draw(lambda x: torch.randint(-(2**40), 2**41, x.shape), integers(-(2**40), 2**41)),
    "randint.generator": Draw(lambda x: aten.randint.generator(3, x.shape, generator=None), integers(0, 3)),
    "randint.low_generator": Draw(lambda x: aten.randint.low_generator(2, 5, x.shape, generator=None), integers(2, 5)),
    "randint_like": Draw(lambda x: torch.randint_like(x, 10), integers(0, 10)),
    "randint_like.low_dtype": Draw(lambda x: torch.randint_like(x, -3, 4), integers(-3, 4)),
    "randint_like.generator": Draw(lambda x: aten.randint_like.generator(x, 5, generator=None), integers(0, 5)),
    "randint_like.low_generator_dtype": Draw(
        lambda x: aten.randint_like.low_generator_dtype(x, 1, 5, generator=None), integers(1, 5)
    ),
    "random": Draw(lambda x: aten.random(x.to(torch.int8)), integers(0, 128)),
    "random.to": Draw(lambda x: aten.random.to(x, 6), integers(0, 6)),
    "randperm": Draw(lambda x: torch.randperm(len(x)) % 10, integers(0, 10)),
    "randperm.generator": Draw(lambda x: aten.randperm.generator(len(x), generator=None) % 10, integers(0, 10)),
    "bernoulli": Draw(lambda x: torch.bernoulli(x / 4), atoms({0: 0.75, 1: 0.25})),
    "bernoulli.p": Draw(lambda x: aten.bernoulli.p(x, 0.9), atoms({0: 0.1, 1: 0.9})),
    "bernoulli.Tensor": Draw(lambda x: aten.bernoulli.Tensor(x, x / 8), atoms({0: 0.875, 1: 0.125})),
    "native_dropout": Draw(lambda x: F.dropout(x, 0.75), atoms({0: 0.75, 4: 0.25})),
    "multinomial": Draw(
        lambda x: torch.multinomial(x[:3].cumsum(0) - 1, len(x), replacement=True), atoms({1: 1 / 3, 2: 2 / 3})
    ),
    "rrelu_with_noise_functional": Draw(lambda x: F.rrelu(-x, 0.25, 0.75, training=True), uniform(-0.75, -0.25)),
}
