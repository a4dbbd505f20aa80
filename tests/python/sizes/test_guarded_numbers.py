"""No call gets a program that was made for another value of an int or a float."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from programs import native, partly_eager
from torch._higher_order_ops import scan
from torch.export import Dim

import spotweld
from spotweld._tools import testing

VALUES = (2, 3, 4, 6, 3, 2)


def agrees(f, compiled, calls):
    for args in calls:
        torch.testing.assert_close(compiled(*args), f(*args), check_stride=True)


def resized(x, k):
    return F.interpolate(x, size=k, mode="bilinear", antialias=True)


def spectrum(x, k):
    return torch.fft.rfft(x, k).real


FIXING = {
    "resize": resized,
    "transform": spectrum,
    "float arange": lambda x, k: torch.arange(0.0, k).sin() + x.sum(),
    "linspace": lambda x, k: torch.linspace(0, 1, k) * x.sum(),
    "ratio": lambda x, k: F.interpolate(x, scale_factor=k / 2, mode="bilinear"),
    "branch": lambda x, k: x + 1 if k > 3 else x * k,
}


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_tensor_that_is_used_only_for_its_shape(dynamic):
    def f(x):
        return torch.arange(0.0, x.size(1)).sin()

    agrees(f, native(f, dynamic), [(torch.ones(2, n),) for n in (4, 6, 9, 6, 1)])


@pytest.mark.parametrize("f", FIXING.values(), ids=FIXING)
@pytest.mark.parametrize("batches", [(2,) * 6, (2, 3, 3, 3, 5, 5)], ids=["static", "dynamic"])
def test_an_int_that_an_operator_fixes(f, batches):
    calls = [(torch.randn(batch, 1, 7, 7), k) for batch, k in zip(batches, VALUES, strict=True)]
    agrees(f, native(f), calls)
    marks = ({0: Dim.AUTO} if len(set(batches)) > 1 else None, Dim.AUTO)
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=marks, fallback=False), calls)


def test_a_fixed_int_leaves_the_batch_dynamic():
    compiled = native(spectrum, dynamic=True)
    with testing.record() as record:
        agrees(spectrum, compiled, [(torch.randn(batch, 2, 7, 7), k) for batch in (3, 4, 5) for k in (6, 8)])
    assert len(record.compiled) == 2


@torch.enable_grad()
def test_a_backward_pass_has_its_own_guards():
    def gradient(f, k):
        x = torch.arange(49.0).view(1, 1, 7, 7).requires_grad_()
        return torch.autograd.grad(f(x, k).square().sum(), x)

    compiled = partly_eager(resized)
    for k in VALUES:
        torch.testing.assert_close(gradient(compiled, k), gradient(resized, k))


def test_the_range_of_a_dynamic_int_is_checked_in_every_call():
    program = spotweld.capture(lambda x, k: x * k, (torch.ones(3), 2), dynamic_shapes=(None, Dim("k", max=5)))
    assert program(torch.ones(3), 5).tolist() == [5, 5, 5]
    with pytest.raises(spotweld.GuardError, match=r"argument 'k' is 6, but it .* between 0 and 5"):
        program(torch.ones(3), 6)


def test_a_function_of_ints_alone(tmp_path):
    def f(k):
        return k + 1 if k > 3 else k * 2

    program = spotweld.capture(f, (2,), dynamic_shapes=(Dim.DYNAMIC,))
    assert [*map(program, VALUES)] == [*map(f, VALUES)]
    program.save(tmp_path / "f.weld")
    loaded = spotweld.load(tmp_path / "f.weld")
    assert [*map(loaded, range(7))] == [*map(f, range(7))]


def test_an_int_beyond_the_range_of_sizes():
    def f(x, k):
        return x[:k] + torch.arange(k, k + 1)

    agrees(f, native(f), [(torch.arange(9), k) for k in (10, 11, 2**31, 2**40, 12, 2**41)])


def test_an_int_beyond_64_bits():
    def f(x, k):
        return x.roll(k % 5)

    agrees(f, partly_eager(f), [(torch.arange(9), k) for k in (1, 2, 2**70, 2**70 + 1, 2**70 + 2, 3)])


def test_a_saved_program_refuses_another_value_of_a_fixed_int(tmp_path):
    def f(x, k):
        return x.flatten(k).sum(-1)

    x = torch.randn(2, 3, 4, 5)
    spotweld.capture(f, (x, 2), dynamic_shapes=(None, Dim.AUTO)).save(tmp_path / "f.weld")
    loaded = spotweld.load(tmp_path / "f.weld")
    agrees(f, loaded, [(x, 2)])
    with pytest.raises(spotweld.GuardError, match="argument 'k' is 1, but it must be 2"):
        loaded(x, 1)


def test_what_a_pass_assumes_of_a_size_does_not_raise_from_torch_compile():
    def rewrite(graph):
        for node in graph.find(lambda node: node.target == "aten.neg.default"):
            negated = graph.insert(lambda x: 0 - x if x.shape[0] > 4 else x * -1, node.operands[0], before=node)
            graph.replace(node, negated)

    agrees(torch.neg, native(lambda x: x.neg(), True, passes=[rewrite]), [(torch.randn(n),) for n in (6, 3, 7, 2)])


def test_a_number_that_only_eager_takes_needs_no_guard():
    def f(x, q):
        return torch.special.zeta(x + 2, q) * 2

    compiled = partly_eager(f, dynamic=True)
    with testing.record() as record:
        agrees(f, compiled, [(torch.rand(3), q) for q in (1.5, 2.5, 3.5)])
    assert len(record.compiled) == 1


def test_a_size_that_is_compared_as_a_float_stays_dynamic(tmp_path):
    def f(x):
        return x + 1 if x.shape[0] * 0.5 > 3 else x * 2

    spotweld.capture(f, (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},)).save(tmp_path / "f.weld")
    loaded = spotweld.load(tmp_path / "f.weld")
    agrees(f, loaded, [(torch.randn(n),) for n in (2, 5, 6, 7, 100)])


def test_a_divisor_of_0_raises_as_in_python():
    def f(x, k):
        return x * (7 // k) + 7 % x.shape[0]

    program = spotweld.capture(f, (torch.ones(3), 2), dynamic_shapes=({0: Dim.AUTO}, Dim.AUTO))
    agrees(f, program, [(torch.ones(4), 3), (torch.ones(1), 1)])
    for size, k in ((3, 0), (0, 3)):
        with pytest.raises(ZeroDivisionError):
            program(torch.ones(size), k)


@pytest.mark.parametrize(
    "f",
    [lambda x, k: x[:k] + k**3 % 1009, lambda x, k: x[:k] * ((k * 6364136223846793 + 1) // 2**20 % 1009)],
    ids=["power", "product"],
)
def test_arithmetic_on_sizes_may_pass_64_bits(f):
    calls = [(torch.arange(3), k) for k in (4, 5, 3 << 21, 1 << 30, 6)]
    agrees(f, partly_eager(f, dynamic=True), calls)
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=(None, Dim.AUTO)), calls)


def test_a_whole_turn_of_roll_drops_the_memory_format():
    def f(x, k):
        return x.roll(k, 2), x.roll(3, 3)

    sizes = ((5, 2), (5, 0), (5, 5), (3, 1), (6, 4))
    calls = [(torch.randn(2, n, n, 3).permute(0, 3, 1, 2), k) for n, k in sizes]
    agrees(f, native(f, dynamic=True), calls)
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO}, Dim.AUTO)), calls)


def test_a_dynamic_int_as_a_scale_factor():
    def f(x, k):
        return F.interpolate(x, scale_factor=k)

    calls = [(torch.randn(1, 2, 3, 3), k) for k in (2, 3, 2)]
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=(None, Dim.AUTO), fallback=False), calls)
    with pytest.raises(spotweld.CaptureError, match="'k' is marked as dynamic, but the function works only where it"):
        spotweld.capture(f, calls[0], dynamic_shapes=(None, Dim.DYNAMIC))


QUESTIONS = {
    "parity": lambda x, k: 1 if x.shape[0] % 2 else 5,
    "bound": lambda x, k: 1 if x.shape[0] / 2 < 3.9 else 5,
    "whole": lambda x, k: (x.shape[0] / 2).is_integer(),
    "range": lambda x, k: len(range(x.shape[0])),
    "pieces": lambda x, k: len(x.split(4)),
    "int": lambda x, k: 1 if k > 3 else 5,
    "int's range": lambda x, k: sum(range(k)),
    "both": lambda x, k: 1 if x.shape[0] == k + 4 else 5,
    "stride": lambda x, k: x.stride(0),
}
BODIES = {
    "cond": lambda g, x: torch.cond(x.sum() > 0, g, torch.sum, (x,)),
    "nested": lambda g, x: torch.cond(x.sum() > 0, lambda x: BODIES["cond"](g, x), torch.sum, (x,)),
    "while_loop": lambda g, x: torch.while_loop(lambda t: t < 9, lambda t: (t + g(x),), (torch.zeros(()),))[0],
    "scan": lambda g, x: scan(lambda t, _: (t + g(x), t.clone()), torch.zeros(()), torch.ones(2))[0],
}


@pytest.mark.parametrize(("question", "body"), [*zip(QUESTIONS, itertools.cycle(BODIES), strict=False)])
def test_a_body_that_asks_about_a_size(question, body):
    def f(x, k):
        return BODIES[body](lambda x: x.sum() + QUESTIONS[question](x, k), x)

    calls = [(torch.ones(n, m), k) for n, m, k in [(7, 2, 3), (8, 3, 3), (9, 2, 5), (7, 4, 4), (7, 2, 3)]]
    marks = ({0: Dim.AUTO, 1: Dim.AUTO}, Dim.AUTO)
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=marks, fallback=False), calls)


def test_a_body_that_asks_nothing_serves_every_size():
    def f(x):
        return torch.cond(x.sum() > 0, lambda a, b: a * 2 + b.sum(), lambda a, b: a - 1, (x[:, 0], (x + 1).t()))

    program = spotweld.capture(f, (torch.ones(4, 5),), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}], fallback=False)
    with testing.record() as record:
        agrees(f, program, [(torch.randn(n, m),) for n, m in [(4, 5), (6, 3), (9, 9)]])
    assert len(record.compiled) <= 1


def test_a_body_calls_a_method_that_is_patched():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x.contiguous() * 2, lambda x: x.contiguous() - 1, (x,))

    calls = [(torch.randn(n, 3).t(),) for n in (4, 6)]
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=[{1: Dim.AUTO}], fallback=False), calls)


def test_a_body_closes_over_a_comparison_of_sizes():
    def f(x):
        is_long = x.shape[0] > 4
        return torch.cond(x.sum() > 0, lambda x: x * 2 if is_long else x * 3, torch.neg, (x,))

    calls = [(torch.ones(n),) for n in (5, 3, 7)]
    agrees(f, spotweld.capture(f, calls[0], dynamic_shapes=[{0: Dim.AUTO}], fallback=False), calls)


def test_an_int_that_is_an_index_only_in_a_body():
    def f(x, other, k):
        return torch.cond(x.sum() > 0, lambda x: x[k - other.shape[0]].clone(), torch.sum, (x,))

    calls = [(torch.arange(50.0), torch.ones(n), k) for n, k in [(3, 2), (7, 4), (4, -5), (3, 9)]]
    agrees(f, native(f, dynamic=True), calls)
