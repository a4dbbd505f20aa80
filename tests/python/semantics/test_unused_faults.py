"""What eager checks is checked, however little of the result is used."""

import pytest
import torch
import torch.nn.functional as F
from programs import native
from torch import tensor

import spotweld
from spotweld._tools import testing

GOOD, BAD = tensor([1, 2]), tensor([0, 99])  # As indices and as divisors.


def captured(f):
    return spotweld.capture(f, (torch.rand(10, 4), GOOD), fallback=False)


def with_gradients(f):
    compiled = native(f)

    def run(x, i):
        with torch.enable_grad():
            result = compiled(x.requires_grad_(), i)
            result.sum().backward()
        return result.detach()

    return run


def partly(x, i):
    return F.embedding(i, x)[0]


def unused(x, i):
    x.index_select(0, i).sin()
    return x + 1


def unused_division(x, i):
    torch.remainder(7, i)
    return x + 1


def for_its_shape(x, i):
    return x[:2] + torch.ones_like(x[i])


def overwritten(x, i):
    rows = x[i]
    rows[1] = 0
    return rows


def all_overwritten(x, i):
    return (6 // i).fill_(1).sum() * x


def emptied(x, i):
    return torch.cat([x, x[i][:0]])


def without_columns(x, i):
    return x + F.embedding(i, x[:, :0]).sum()


def gathered_from(x, i):
    return x[i][i[:1] * 0]


def strided_over(x, i):
    return F.conv1d(x[i].t(), x[:1, :, None], stride=2)


def scattered(x, i):
    x.index_add(0, i, x[:2])
    return x * 2


def unused_row(x, i):
    x.select(0, i[1].item())
    return x * 2


def unused_loss(x, i):
    F.cross_entropy(x[:2], i)
    return x * 2


def unused_classes(x, i):
    F.one_hot(i, 3)
    return x * 2


def unused_probabilities(x, i):
    F.binary_cross_entropy(i / 4, x[0, :2])
    return x * 2


def in_a_branch(x, i):
    return torch.cond(i.sum() > 0, lambda x, i: x.index_select(0, i)[0] * 2, lambda x, i: x[0] * 2, (x, i))


def in_an_unused_branch(x, i):
    torch.cond(i.sum() > 0, lambda x, i: x.index_select(0, i), lambda x, i: x[:2] * 2, (x, i))
    return x * 2


def in_unused_state(x, i):
    def body(k, rows):
        return k + 1, x.detach().index_select(0, i)

    return x * torch.while_loop(lambda k, _: k < 2, body, (i.new_zeros(()), torch.zeros(2, 4)))[0]


CASES = [
    *(partly, unused, unused_division, for_its_shape, overwritten, all_overwritten, emptied, without_columns),
    *(gathered_from, strided_over, scattered, unused_loss, unused_classes, unused_probabilities, in_a_branch),
    *(in_an_unused_branch, in_unused_state, unused_row),
]


def assert_raises_as_eager(f, compiled):
    x = torch.rand(10, 4)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        f(x, BAD)
    torch.testing.assert_close(compiled(x.clone(), GOOD), f(x, GOOD))
    with pytest.raises(eager.type, match=r"bounds|out of range|ZeroDivisionError|Class values|between 0 and 1"):
        compiled(x.clone(), BAD)


@pytest.mark.parametrize("f", CASES)
def test_through_capture(f):
    assert_raises_as_eager(f, captured(f))


@pytest.mark.parametrize("f", [partly, unused, for_its_shape, overwritten, in_an_unused_branch])
@pytest.mark.parametrize("compiler", [native, with_gradients, lambda f: native(f, dynamic=True)])
def test_through_torch_compile(f, compiler):
    assert_raises_as_eager(f, compiler(f))


def test_after_a_users_pass():
    assert_raises_as_eager(unused, native(unused, passes=[lambda graph: None]))


def test_an_unused_operator_that_runs_in_eager_still_raises():
    def f(x, i):
        torch.linalg.eigvals(x.diag_embed()).index_select(0, i)
        return x + 1

    with pytest.warns(spotweld.FallbackWarning):
        program = spotweld.capture(f, (torch.rand(10, 4), GOOD))
    with pytest.raises(IndexError):
        program(torch.rand(10, 4), BAD)


def test_a_size_of_zero_hides_nothing():
    def f(x, i):
        return x[:, None] * (6 // i), F.embedding(i, x.expand(10, -1))

    program = spotweld.capture(f, (torch.rand(4), GOOD), dynamic_shapes=({0: torch.export.Dim("n", min=0)}, None))
    assert program(torch.rand(0), GOOD)[0].shape == (0, 2)
    for bad, message in ((tensor([0, 1]), "ZeroDivisionError"), (tensor([1, 99]), "out of bounds")):
        with pytest.raises(RuntimeError, match=message):
            program(torch.rand(0), bad)


def test_a_failed_check_leaves_the_arguments_as_they_were():
    def f(x, i):
        x.index_select(0, i)
        x.add_(1)

    x = torch.zeros(10, 4)
    with pytest.raises(IndexError):
        captured(f)(x, BAD)
    assert not x.any()


def test_the_backward_pass_repeats_no_check():
    with testing.record() as record:
        with_gradients(unused)(torch.rand(10, 4), GOOD)
    assert ["fault" in program.text for program in record.compiled] == [True, False]
