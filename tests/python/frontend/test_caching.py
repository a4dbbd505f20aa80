"""What compiles again, and what does not."""

import pytest
import torch
import torch.nn.functional as F
from programs import assert_like_eager, native
from torch.fx.experimental.proxy_tensor import make_fx

from spotweld import _programs, _testing


def compilations(f, calls, **options):
    compiled = native(f, **options)
    with _testing.record() as record:
        for args in calls:
            assert_like_eager(f, compiled, *args)
    return len(record.compiled)


@pytest.mark.parametrize("values", [(0.5, 1.5, -2.0, 1e30, 7.25), (2, 3, 5, -7, 2**40)])
def test_a_number_in_arithmetic_is_no_part_of_the_key(values):
    calls = [(torch.randn(8), value) for value in values]
    assert compilations(lambda x, s: x * s + (s + 1), calls, dynamic=True) == 1


def test_a_float_attribute_that_changes_is_never_stale():
    calls = [(torch.randn(8), slope) for slope in (0.1, 0.2, 0.3, 0.2)]
    assert compilations(lambda x, s: F.softplus(F.leaky_relu(x, s), beta=s), calls) <= 4


@pytest.mark.parametrize("f", [lambda x, n: x.roll(n), lambda x, n: x[n] * 2, lambda x, n: torch.arange(n) + x[0]])
def test_a_number_that_is_an_index_or_a_size_is_specialised(f):
    assert compilations(f, [(torch.randn(9), n) for n in (2, 3, 4, 3, 2)], dynamic=True) == 3


def test_each_size_compiles_once():
    calls = [(torch.randn(rows, 6),) for rows in (3, 4, 5, 4, 3)]
    assert compilations(lambda x: x.t().reshape(-1)[1:].softmax(0) * x.shape[0], calls, dynamic=True) == 3


def test_strides_and_dtypes_are_part_of_the_key():
    x = torch.randn(4, 4)
    compiled = _testing.compile_aten_graph(make_fx(lambda x: x.exp())(x), fallback=False)
    with _testing.record() as record:
        for argument in (x, x.t(), x[0].expand(4, 4), x.double(), x.int(), x.t(), x):
            torch.testing.assert_close(compiled(argument), argument.exp(), check_stride=True)
    assert len(record.compiled) == 5


def test_the_storage_offset_counts_only_where_the_graph_addresses_storage():
    base = torch.arange(20.0)
    for f, expected in ((lambda x: x[1:] * 2, 1), (lambda x: x.as_strided((2,), (1,), 5) * 2, 3)):
        compiled = native(f, dynamic=False)
        with _testing.record() as record:
            for start in (0, 2, 4):
                assert compiled(base[start : start + 8]).tolist() == f(base[start : start + 8]).tolist()
        assert len(record.compiled) == expected


@pytest.mark.parametrize(("cache", "expected"), [(True, 0), (False, 1)])
def test_an_equal_graph_finds_the_program(cache, expected):
    assert compilations(lambda x: x.sin() + 1, [(torch.ones(8),)] * 2, cache=cache) == 1
    assert compilations(lambda y: y.sin() + 1, [(torch.ones(8),)] * 2, cache=cache) == expected


def test_the_least_recently_used_program_goes_first(monkeypatch):
    monkeypatch.setattr(_programs, "cache", _programs.ProgramCache(capacity=2))
    counts = []
    for size in (2, 3, 2, 4, 2, 3):
        torch.compiler.reset()
        counts.append(compilations(lambda x: x + 1, [(torch.ones(size),)]))
    assert counts == [1, 1, 0, 1, 0, 1]


def test_a_graph_keeps_a_bounded_number_of_signatures(monkeypatch):
    monkeypatch.setattr(_programs, "CAPACITY", 2)
    calls = [(torch.ones(size),) for size in (2, 3, 2, 4, 2, 3)]
    assert compilations(lambda x: x + 1, calls, dynamic=True, cache=False) == 4
