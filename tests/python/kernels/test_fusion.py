"""How many kernels a program takes, and how many bytes it keeps between them."""

import pytest
import torch
import torch.nn.functional as F
from native import checked, run
from torch import randn

import spotweld
from spotweld._tools import testing


def rms_norm(x, w):
    return w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotate(q, cos, sin):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat((-high, low), -1) * sin


def laplacian(u):
    p = F.pad(u, (1, 1, 1, 1))
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


ONE_KERNEL = {
    "softmax": (lambda x: x.softmax(-1), [(9, 77)]),
    "softmax over columns": (lambda x: x.softmax(0), [(77, 40)]),
    "layer norm after a residual": (lambda x, r, w, b: F.layer_norm(x + r, (70,), w, b), [(9, 70), (9, 70), 70, 70]),
    "bias with gelu": (lambda x, b: F.gelu(x + b), [(9, 70), 70]),
    "a norm written by hand": (rms_norm, [(3, 5, 70), 70]),
    "siblings": (lambda x: (x.sum(1), x.amax(1), x.exp()), [(20, 50)]),
    "a reshape between rows": (lambda x: x.exp().view(6, 4, 35).softmax(-1).view(24, 35) + 1, [(6, 140)]),
    "a scan and its total": (lambda x: x.cumsum(1) / x.exp().sum(1, keepdim=True), [(5, 50)]),
    "concatenation": (rotate, [(2, 7, 64), (7, 64), (7, 64)]),
    "padding": (laplacian, [(40, 50)]),
    "a transpose": (lambda a, b: (a.t() + b).contiguous(), [(37, 50), (50, 37)]),
    "nested reductions": (lambda p, c: (p[:, None] - c).square().sum(-1).amin(1), [(50, 3), (20, 3)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel_with_no_intermediates(name):
    f, shapes = ONE_KERNEL[name]
    program = checked(f, *map(randn, shapes))
    assert (len(program.launches), program.arena_bytes) == (1, 0)


def test_bias_activation_and_residual_are_a_matmuls_epilogue():
    program = checked(lambda x, w, b, r: F.gelu(x @ w + b) + r, randn(40, 50), randn(50, 16), randn(16), randn(40, 16))
    assert len(program.launches) == 1


def test_a_long_chain_of_shared_values_stays_small():
    def f(x):
        for _ in range(300):
            x = x * 0.5 + x.abs() * 0.25
        return x

    got, program = run(f, x := randn(64))
    assert torch.equal(got, f(x))
    assert len(program.launches) <= 2


def test_identical_layers_compile_once():
    def f(x, *weights):
        for w in weights:
            x = F.layer_norm(F.linear(x, w).relu() + x, (96,))
        return x

    few, many = (checked(f, randn(32, 96), *[randn(96, 96) / 10 for _ in range(n)]) for n in (4, 12))
    assert many.kernel_count == few.kernel_count
    assert many.arena_bytes == few.arena_bytes


@pytest.mark.parametrize("shape", [(300_001,), (3, 100_003), (4099, 300)])
def test_few_long_rows_are_split(shape):
    axis = shape.index(max(shape))
    program = checked(lambda x: (x.sum(axis), x.amax(axis)), randn(shape) + 3)
    assert len(program.launches) == 4  # Whole pieces, what is left, and one to combine each result.


def test_work_on_constants_runs_once():
    program = checked(lambda x: x + torch.arange(50.0).cumsum(0).sqrt(), randn(7, 50))
    assert len(program.launches) == 1
    assert len(program.prepare_launches) == 1


def test_a_cache_is_updated_in_place_and_a_bad_index_leaves_it_alone():
    def step(cache, position, new):
        return cache.index_copy_(1, position, new).sum(1)

    cache, new = randn(4, 500, 20), randn(4, 1, 20)
    want = cache.clone()
    compiled = torch.compile(step, backend="spotweld", options={"fallback": False})
    with testing.record() as record:
        torch.testing.assert_close(compiled(cache, torch.tensor([7]), new), step(want, torch.tensor([7]), new))
    assert record.arena_bytes == 0
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([500]), new)
    assert torch.equal(cache, want)


def test_a_cache_of_several_layers_is_never_copied():
    def step(cache, position, x):
        for layer in range(3):
            cache[layer, :, position] = x.tanh()
            x = cache[layer].sum(1, keepdim=True) / 20
        cache[1, :, :2] += x
        return x

    cache, position, x = randn(3, 4, 500, 20), torch.tensor([7]), randn(4, 1, 20)
    want = cache.clone()
    compiled = torch.compile(step, backend="spotweld", options={"fallback": False})
    with testing.record() as record:
        torch.testing.assert_close((compiled(cache, position, x), cache), (step(want, position, x), want))
    assert record.arena_bytes < cache.nbytes / 100


@pytest.mark.parametrize("place", [slice(1, 3), torch.tensor([1, 2])], ids=["slice", "index"])
def test_an_update_that_faults_leaves_the_argument_alone(place):
    def write(x, table, rows):
        x[place] = table[rows]

    x = randn(5, 40)
    want = x.clone()
    with pytest.raises(IndexError):
        torch.compile(write, backend="spotweld", options={"fallback": False})(x, randn(3, 40), torch.tensor([0, 3]))
    assert torch.equal(x, want)


def test_rows_gathered_from_a_large_table():
    checked(lambda table, rows: table[rows].mean(1), randn(130_000, 70), torch.randint(130_000, (300, 21)))


def test_a_step_with_a_changing_rate_updates_each_parameter_in_place():
    weights = [torch.nn.Parameter(randn(300)) for _ in range(5)]
    for weight in weights:
        weight.grad = randn(300)
    expected = [weight.detach() - 0.5 * weight.grad for weight in weights]
    step = spotweld.capture(torch.optim.SGD(weights, lr=0.5).step, (), fallback=False)
    with testing.record() as record:
        step()
    torch.testing.assert_close([weight.detach() for weight in weights], expected)
    assert record.launches <= len(weights) + 1
    assert record.arena_bytes < weights[0].nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logcumsumexp_keeps_infinities_and_tiny_terms(dtype):
    inf = torch.inf
    rows = [[-inf, -inf, 1, -inf, 2], [0, -40, inf, inf, 3], [1, torch.nan, 2, inf, 0], [-inf, inf, -inf, 0, 0]]
    x = torch.tensor(rows, dtype=dtype).repeat(1, 9)
    got, _ = run(lambda x: x.logcumsumexp(1), x)
    torch.testing.assert_close(got, x.logcumsumexp(1), rtol=1e-6, atol=0, equal_nan=True)
