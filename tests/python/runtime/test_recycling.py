"""The memory of a large result is reused, but never while anything can still see it."""

import pytest
import torch

from spotweld._runtime import recycling
from spotweld._torch.api import storages


def test_a_dropped_result_is_reused():
    compiled = torch.compile(lambda x: x + 1, backend="spotweld")
    x = torch.zeros(3 << 20)
    storage = compiled(x).untyped_storage()._cdata
    again = compiled(x + 1)
    assert again.untyped_storage()._cdata == storage
    assert again.eq(2).all()
    assert again.resize_(4 << 20).numel() == 4 << 20


@pytest.mark.parametrize(
    "keep",
    [
        lambda t: t,
        lambda t: t[3:],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
        torch.Tensor.__dlpack__,
        torch.Tensor._lazy_clone,
    ],
)
def test_a_result_that_is_still_visible_is_not(keep):
    recycler = recycling.Recycler()
    first = recycler.allocate((100,), (1,), torch.float32)
    address, _kept = first.data_ptr(), keep(first)
    del first
    assert recycler.allocate((100,), (1,), torch.float32).data_ptr() != address


def test_only_so_many_are_remembered():
    recycler = recycling.Recycler()
    kept = [recycler.allocate((size,), (1,), torch.uint8) for size in range(1, 100)]
    assert len(recycler._recent) == recycling.MAX_STORAGES < len(kept)


def test_a_result_of_a_new_size_takes_the_place_of_a_dropped_one():
    recycler = recycling.Recycler()
    for size in range(1, 10):
        recycler.allocate((size,), (1,), torch.uint8)
    assert len(recycler._recent) == 1


def test_the_counts_are_proved_on_import():
    assert storages.IDLE_COUNTS is not None


@pytest.mark.parametrize("blind", [lambda own, _: (own, 2), lambda _, pythons: (1, pythons > 0)])
def test_counts_that_miss_a_use_turn_it_off(blind, monkeypatch):
    counts = storages.WatchedStorage.counts
    monkeypatch.setattr(storages.WatchedStorage, "counts", lambda watched: blind(*counts(watched)))
    monkeypatch.setattr(storages, "IDLE_COUNTS", storages.prove_counts())
    assert storages.IDLE_COUNTS is None
    recycler = recycling.Recycler()
    recycler.allocate((100,), (1,), torch.float32)
    assert recycler._recent == []
