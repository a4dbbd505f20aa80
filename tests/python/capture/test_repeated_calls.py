"""A call that repeats an earlier one is copied and not traced. Nothing else about it may differ."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import spotweld
from spotweld._torch.tracing.lifting import Lifting


@pytest.fixture(autouse=True)
def _without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def check(f, *shapes):
    """On other values than the example's, including what it writes."""
    program = spotweld.capture(f, tuple(map(torch.randn, shapes)), fallback=False)
    ours = [*map(torch.randn, shapes)]
    theirs = [x.clone() for x in ours]
    got, want = program(*ours), f(*theirs)
    assert_close((got, ours), (want, theirs), check_stride=True)
    return got, want


def test_a_repeated_layer_dispatches_only_its_views(monkeypatch):
    def dispatched(layers):
        model = torch.nn.Sequential(
            *(torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(layers))
        )
        seen, usual = [], Lifting._dispatch
        with monkeypatch.context() as patch:
            patch.setattr(Lifting, "_dispatch", lambda self, op, *args: seen.append(op) or usual(self, op, *args))
            check(model, (2, 3, 8))
        return seen

    assert dispatched(5) == dispatched(2)


def test_numbers_that_compare_equal_stay_apart():
    def f(x):
        n = x.long()
        return (x * 0.0).signbit(), (x * -0.0).signbit(), n + 1, n + 1.0, n + True, (x > 0) + True, (x > 0) + 1

    check(f, (6,))


def test_one_tensor_given_twice_does_not_stand_for_two():
    check(lambda x, y: (x - x, x - y, y - y, y - x), (4,), (4,))


def test_layouts_stay_apart():
    check(lambda x: (x.sin(), x.T.sin(), x.reshape(-1) + 1, x.T.reshape(-1) + 1, x[1:].cos(), x[:-1].cos()), (4, 4))


def test_a_copied_call_sees_earlier_writes():
    def f(x):
        row, results = x[0], []
        for _ in range(3):
            results += [row.sin(), x.cos()]
            x.add_(1)
            results.append(row.sin())
            row.mul_(2)
        return results

    check(f, (3, 4))


def test_a_copied_result_can_be_written_and_viewed():
    weight, bias = torch.randn(4, 4), torch.randn(4)

    def f(x):
        results = [F.linear(x, weight, bias) for _ in range(3)]
        flat = results[2].view(-1)
        results[1][0].zero_()
        flat.unfold(0, 2, 5).neg_()
        return results, flat

    (results, flat), _ = check(f, (2, 3, 4))
    assert flat.data_ptr() == results[2].data_ptr() != results[1].data_ptr()


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_call_that_writes_its_operands_does_so_each_time(as_argument):
    def run(compile):
        torch.manual_seed(0)
        x, statistics = torch.randn(5, 3), [(torch.zeros(3), torch.ones(3)) for _ in range(3)]

        def f(x, given):
            return [F.batch_norm(x, *pair, training=True) for pair in (given or statistics) * 2]

        arguments = x, statistics if as_argument else None
        return compile(f, arguments)(*arguments), statistics

    assert_close(run(spotweld.capture), run(lambda f, _: f))


def test_random_calls_draw_each_time():
    a, b = spotweld.capture(lambda x: (F.dropout(x), F.dropout(x)), (torch.ones(256),))(torch.ones(256))
    assert not torch.equal(a, b)


def test_settings_that_change_between_calls_are_followed():
    def f(x):
        n = x.long()
        results = [n / 3]
        torch.set_default_dtype(torch.float64)
        results.append(n / 3)
        torch.set_default_dtype(torch.float32)
        results.append(x @ x)
        with torch.autocast("cpu", torch.bfloat16):
            results.append(x @ x)
        return results

    check(f, (4, 4))


def test_attention_follows_its_choice_of_kernels():
    def f(x):
        heads = x.transpose(1, 2)
        fused = F.scaled_dot_product_attention(heads, heads, heads)
        with sdpa_kernel(SDPBackend.MATH):
            return fused, F.scaled_dot_product_attention(heads, heads, heads)

    check(f, (2, 5, 3, 8))


def test_gradients_flow_through_a_call_that_ran_without_them():
    weight = torch.randn(4, requires_grad=True)

    def f(x):
        first = x * weight
        with torch.enable_grad():
            return first, torch.autograd.grad((x * weight).sum(), weight)

    check(f, (4,))


def test_the_users_code_inside_pytorchs_runs_each_time(monkeypatch):
    usual, scales = torch.layer_norm, []

    def scaled(*args):
        return usual(*args) * scales.pop()

    def f(x):
        scales.extend([2.0, 3.0])
        return F.layer_norm(x, (4,)), F.layer_norm(x, (4,))

    monkeypatch.setattr(torch, "layer_norm", scaled)
    check(f, (3, 4))


def test_a_mode_of_the_users_sees_a_repeated_call():
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            return result * 2 if op is torch.ops.aten.sin.default else result

    def f(x):
        plain = x.sin()
        with Doubling():
            return plain, x.sin()

    check(f, (4,))


def test_a_copied_call_keeps_its_check():
    def f(x, good, bad):
        first = x.index_select(0, good)
        second = x.index_select(0, bad)
        return first, second

    program = spotweld.capture(f, (torch.ones(3), torch.tensor([0]), torch.tensor([1])))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        program(torch.ones(3), torch.tensor([0]), torch.tensor([7]))
