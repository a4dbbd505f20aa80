"""Graphs that write their arguments, whatever memory those share."""

import random

import numpy as np
import pytest
import torch
from programs import assert_like_eager, native, partly_eager

import spotweld
from spotweld._tools import testing
from spotweld._torch.patches.overlap import may_share_bytes


def add_then_multiply(a, b):
    a.add_(1)
    return a * b


APART, OVERLAPPING, SHIFTED = (np.s_[:8], np.s_[8:16]), (np.s_[:8], np.s_[4:12]), (np.s_[3:11], np.s_[1:9])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(None, APART, OVERLAPPING, SHIFTED), (OVERLAPPING, SHIFTED, APART, None)])
def test_sharing_may_change_from_call_to_call(order, dynamic):
    compiled = native(add_then_multiply, dynamic)
    for parts in order * 2:
        outcomes = []
        for f in (compiled, add_then_multiply):
            base = torch.arange(16.0)
            a, b = (base[:8].clone(), base[8:].clone()) if parts is None else (base[parts[0]], base[parts[1]])
            outcomes.append((f(a, b), a, base))
        torch.testing.assert_close(*outcomes)


def test_interleaved_arguments_are_native():
    x = torch.arange(16.0)
    assert_like_eager(add_then_multiply, native(add_then_multiply), x[::2], x[1::2])


def test_a_write_shows_in_a_matrix_with_gaps_that_overlaps_it():
    def run(f):
        x = torch.arange(12.0).view(4, 3)[:, 1:]
        return f(x[1:], x)

    def f(rows, x):
        rows.add_(100)
        return x * 2

    torch.testing.assert_close(run(native(f, fallback=True)), run(f))


def test_overlap_is_found_exactly():
    choices, memory, found = random.Random(0), torch.arange(200), []

    def view():
        rank = choices.randrange(4)
        shape, strides = ([choices.randrange(limit) for _ in range(rank)] for limit in (5, 13))
        return memory.as_strided(shape, strides, choices.randrange(12))

    for _ in range(3000):
        a, b = view(), view()
        found.append(bool(torch.isin(a.contiguous(), b.contiguous()).any()))
        assert may_share_bytes(a, b) == found[-1], (a, b)
    assert 100 < sum(found) < 2900


def test_memory_that_pytorch_does_not_know_is_shared():
    memory = np.ones(12, dtype=np.float32)
    compiled = partly_eager(add_then_multiply)
    compiled(torch.ones(8), torch.ones(8))
    with pytest.warns(spotweld.FallbackWarning, match="shares memory"):
        result = compiled(torch.from_numpy(memory[:8]), torch.from_numpy(memory[4:]))
    assert result.tolist() == [4] * 4 + [2] * 4


@pytest.mark.parametrize("shared_when_traced", [False, True])
def test_memory_shared_under_two_dtypes(shared_when_traced):
    compiled = partly_eager(add_then_multiply)
    if not shared_when_traced:
        compiled(torch.ones(8), torch.ones(8, dtype=torch.int32))
    ours, theirs = torch.arange(8.0), torch.arange(8.0)
    with pytest.warns(spotweld.FallbackWarning):
        result = compiled(ours, ours.view(torch.int32))
    torch.testing.assert_close((result, ours), (add_then_multiply(theirs, theirs.view(torch.int32)), theirs))


def test_writing_an_expanded_argument_raises_as_eager_does():
    x = torch.zeros(1)
    with pytest.raises(RuntimeError, match="more than one element"):
        native(lambda x: x.add_(1))(x.expand(4))
    assert x.item() == 0


def test_a_write_counts_a_version():
    x = torch.ones(3)
    compiled = native(lambda x: x.mul_(2).sum())
    for _ in range(2):
        before = x._version
        compiled(x)
        assert x._version > before


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_a_written_argument_are_returned_without_a_copy(dynamic):
    def f(x):
        x.add_(1)
        return x, x[1, 2:], x.t().split(2)[1]

    compiled = native(f, dynamic)
    for start in (1, 2):
        x = torch.arange(80.0).view(8, 10)[start : start + 4, :6]
        with testing.record() as record:
            whole, row, columns = compiled(x)
        assert whole is x
        for got, want in ((row, x[1, 2:]), (columns, x.t()[2:4])):
            assert (got.data_ptr(), got.shape, got.stride()) == (want.data_ptr(), want.shape, want.stride())
        assert "allocate" not in record.ran[0].text


def test_a_parameter_is_updated_as_an_optimiser_would():
    def step(weight, gradient):
        with torch.no_grad():
            weight.sub_(gradient, alpha=0.5)

    weight = torch.ones(3, requires_grad=True)
    with torch.enable_grad():
        native(step)(weight, torch.ones(3))
    assert (weight.tolist(), weight.is_leaf) == ([0.5] * 3, True)
