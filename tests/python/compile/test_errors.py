"""Bad input gets a clear error, and the next call works."""

import pytest
import torch
import torch.nn.functional as F
from programs import native
from torch.fx.experimental.proxy_tensor import make_fx

import spotweld
from spotweld._tools import testing

X = torch.ones(3)


@pytest.mark.parametrize("count", [4, 200_000])
@pytest.mark.parametrize("f", [lambda t, i: t[i] + 1, lambda t, i: F.embedding(i, t) + 1])
@pytest.mark.parametrize("bad", [10, -11, 2**62])
def test_an_index_out_of_range(f, bad, count):
    table, index = testing.guarded_copy(torch.randn(10, 4)), torch.randint(10, (count,))
    compiled = native(f)
    with pytest.raises(IndexError):
        compiled(table, index.index_fill(0, torch.tensor(count - 1), bad))
    torch.testing.assert_close(compiled(table, index), f(table, index))


def _indexed_first(t, i, d):
    picked = t[i]
    return (i // d).sum(), picked + 1


def _divided_first(t, i, d):
    quotient = i // d
    return t[i].sum(), quotient + 1


def _indexed_before_a_branch(t, i, d):
    picked = t[i]
    return torch.cond(t.sum() > 0, lambda: i // d, lambda: i % d) + picked


@pytest.mark.parametrize("count", [4, 200_000])
@pytest.mark.parametrize(
    ("f", "error"),
    [(_indexed_first, IndexError), (_divided_first, RuntimeError), (_indexed_before_a_branch, IndexError)],
)
def test_of_two_faults_the_first_is_raised(f, error, count):
    index, divisor = torch.zeros(count, dtype=torch.int64), torch.ones(count, dtype=torch.int64)
    index[-1], divisor[0] = 3, 0
    with pytest.raises(error):
        native(f)(X, index, divisor)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fast": True}}, "unknown option 'fast'.* cache, fallback, freeze, passes, quantize"),
        ({"options": {"passes": [1]}}, "option 'passes' must be a list of functions"),
        ({"options": {"fallback": "no"}}, "'fallback' must be True or False, not 'no'"),
        ({"mode": "turbo"}, "unknown mode 'turbo'.*max-autotune"),
    ],
)
def test_a_bad_option(settings, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="spotweld", **settings)(X)
    assert native(lambda x: x + 1)(X).tolist() == [2, 2, 2]


def test_inductors_modes_are_accepted():
    assert torch.compile(lambda x: x + 1, backend="spotweld", mode="max-autotune")(X).tolist() == [2, 2, 2]


@pytest.mark.parametrize("variable", ["SPOTWELD_TARGET", "SPOTWELD_GUARD_PAGES", "SPOTWELD_CHECK"])
def test_a_bad_environment_variable(monkeypatch, variable):
    compiled = native(lambda x: x + 1)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="sideways"):
        patch.setenv(variable, "sideways")
        compiled(X)
    assert compiled(X).tolist() == [2, 2, 2]


def test_a_dump_folder_that_cannot_be_made(monkeypatch, tmp_path):
    (tmp_path / "file").write_text("kept")
    monkeypatch.setenv("SPOTWELD_DUMP", str(tmp_path / "file" / "dumps"))
    with pytest.raises((ValueError, RuntimeError), match="dumps") as raised:
        native(lambda x: x + 1)(X)
    assert raised.type is not spotweld.InternalError
    assert (tmp_path / "file").read_text() == "kept"


def test_a_tensor_whose_memory_was_freed():
    compiled = native(lambda x: x + 1)
    x = torch.ones(3)
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="allocated"):
        compiled(x)


def test_too_few_arguments():
    compiled = testing.compile_aten_graph(make_fx(lambda x, y: x + y)(X, X.clone()))
    with pytest.raises(ValueError, match="takes 2 arguments, but 1"):
        compiled(X)
