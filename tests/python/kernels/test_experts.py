"""Mixtures of experts: grouped products, and products with matrices that data chooses."""

import pytest
import torch
from native import checked
from torch import nn, randn, tensor
from torch.export import Dim

import spotweld
from spotweld._tools import testing


def grouped(x, weights, offsets):
    return torch._grouped_mm(x, weights.mT, offsets)


def ends(counts):
    return tensor(counts).cumsum(0, dtype=torch.int32)


@pytest.mark.parametrize(
    ("counts", "dtype"),
    [([0, 1, 0, 1, 0], torch.float32), ([9, 0, 1, 40, 0], torch.float32), ([0, 3, 8, 0, 17], torch.bfloat16)],
)
def test_a_grouped_product_copies_no_expert(counts, dtype, monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")
    x, weights = randn(sum(counts), 256).to(dtype), testing.guarded_copy(randn(5, 200, 256).to(dtype))
    with testing.record() as record:
        got = spotweld.capture(grouped, (x, weights, ends(counts)), fallback=False)(x, weights, ends(counts))
    torch.testing.assert_close(
        got, grouped(x, weights, ends(counts)), rtol=1e-4 if dtype.itemsize == 4 else 1e-2, atol=1e-4
    )
    assert record.ran[0].arena_bytes < weights.nbytes / 2


def test_the_rows_of_a_grouped_product_may_be_dynamic_and_bad_offsets_are_refused():
    weights = randn(3, 24, 32)
    example = randn(20, 32), weights, ends([5, 5, 10])
    program = spotweld.capture(grouped, example, dynamic_shapes=({0: Dim("rows")}, None, None), fallback=False)
    for counts in ([0, 0, 2], [100, 1, 0], [8, 8, 8]):
        args = randn(sum(counts), 32), weights, ends(counts)
        torch.testing.assert_close(program(*args), grouped(*args))
    assert not program(example[0], weights, ends([0, 0, 0])).any()
    with pytest.raises(RuntimeError, match="must not be negative or decrease"):
        program(example[0], weights, ends([10, -5, 15]))


@pytest.mark.parametrize("columns", [1, 11])
def test_a_product_with_indexed_matrices_copies_none(columns):
    weights, x = randn(4, 130, 100), randn(3, 100, columns)
    program = checked(lambda weights, index, x: weights[index] @ x, weights, tensor([2, -1, 2]), x)
    assert program.arena_bytes < weights[0].nbytes
    with pytest.raises(IndexError):
        checked(lambda weights, index, x: weights[index] @ x, weights, tensor([2, 4, 2]), x)


@pytest.mark.parametrize(("quantize", "bound", "counts"), [("int8", 0.018, [0, 1, 1]), ("int4", 0.12, [13, 0, 30])])
def test_experts_are_quantised_and_saved(quantize, bound, counts, tmp_path):
    weights = nn.Parameter(randn(3, 600, 256), requires_grad=False)
    args = randn(sum(counts), 256), ends(counts)
    with testing.record() as record:
        program = spotweld.capture(lambda x, at: grouped(x, weights, at), args, quantize=quantize, fallback=False)
        got = program(*args)
    want = grouped(args[0], weights, args[1])
    assert (got - want).norm() < bound * want.norm()
    assert any("byte_product" in name for name in record.ran[0].launches)
    assert record.ran[0].arena_bytes < weights.numel()
    program.save(path := tmp_path / "experts.weld")
    assert path.stat().st_size < weights.nbytes / (3 if quantize == "int8" else 5)
    torch.testing.assert_close(spotweld.load(path)(*args), got)


def test_the_grouped_product_of_transformers():
    pytest.importorskip("transformers.integrations.moe")
    fallback = torch.ops.transformers.grouped_mm_fallback
    checked(fallback, randn(30, 7), randn(4, 7, 9), tensor([3, 3, 20, 25]))
    checked(fallback, randn(3, 7), randn(4, 7, 9), tensor([1, 1, 9, 9]))
