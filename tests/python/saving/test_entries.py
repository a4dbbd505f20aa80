"""`spotweld.save` with several programs over the same tensors."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import spotweld


@pytest.fixture
def saved(tmp_path):
    def save(**programs):
        spotweld.save(tmp_path / "f.weld", programs, targets=["avx2"])
        return spotweld.load(tmp_path / "f.weld")

    return save


class Memory(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.project = nn.Linear(width, width)
        self.register_buffer("table", torch.randn(width, width))

    def write(self, x):
        self.table.add_(self.project(x))

    def read(self, x):
        return self.project(x) @ self.table


def test_what_one_entry_writes_another_reads_even_under_freeze(saved):
    model, x = Memory(), torch.randn(4, 4)
    loaded = saved(read=spotweld.capture(model.read, (x,), freeze=True), write=spotweld.capture(model.write, (x,)))
    assert list(loaded.state) == ["table"]
    for _ in range(2):
        assert_close(loaded["read"](x), model.read(x))
        loaded["write"](x)
        model.write(x)
    assert_close(loaded.state["table"], model.table)


def test_shared_weights_are_stored_once(saved, tmp_path):
    model, x = nn.Linear(512, 512), torch.randn(8, 512)
    twin = nn.Parameter(model.weight.detach())  # Another object over the same memory.
    saved(a=spotweld.capture(model, (x,)), b=spotweld.capture(lambda x: (x @ twin.T).relu(), (x,)))
    assert (tmp_path / "f.weld").stat().st_size < 1.2 * model.weight.nbytes


def test_state_is_shared_by_its_memory(saved):
    count = torch.zeros(2)
    alias = count.detach()
    loaded = saved(add=spotweld.capture(lambda: count.add_(1)), get=spotweld.capture(lambda: alias * 2))
    loaded["add"]()
    assert loaded["get"]().tolist() == [2, 2] and list(loaded.state) == ["count"]


def test_unrelated_state_of_the_same_name_stays_apart(saved):
    def counter():
        count = torch.zeros(())
        return spotweld.capture(lambda: count.add_(1))

    first, second, x = Memory(), Memory(), torch.ones(4, 4)
    loaded = saved(
        a=counter(), b=counter(), c=spotweld.capture(first.write, (x,)), d=spotweld.capture(second.write, (x,))
    )
    loaded["b"]()
    assert set(loaded.state) == {"count", "b.count", "c.table", "d.table"}
    assert (loaded.state["count"], loaded.state["b.count"]) == (0, 1)


def test_a_part_of_a_model_is_named_as_in_the_whole(saved):
    model, x = nn.Sequential(nn.Identity(), nn.BatchNorm1d(4)), torch.randn(3, 4)
    loaded = saved(part=spotweld.capture(model[1], (x,)), whole=spotweld.capture(model, (x,)))
    assert set(loaded.state) == {name for name, _ in model.named_buffers()}


def test_overlapping_state_is_refused(saved):
    cache = torch.zeros(2, 3)
    row = cache[1]
    with pytest.raises(spotweld.UnsupportedError, match="'cache' and 'row' share memory"):
        saved(fill=spotweld.capture(lambda: cache.add_(1)), get=spotweld.capture(lambda: row * 2))


def test_a_flag_that_one_entry_sets_and_another_reads_is_refused(saved):
    model, x = nn.Dropout(), torch.ones(3)

    def finish(x):
        model.training = False
        return x + 1

    with pytest.raises(spotweld.UnsupportedError, match=r"'model\.training' in Python, after which the entry 'run'"):
        saved(finish=spotweld.capture(finish, (x,)), run=spotweld.capture(model, (x,)))
    assert model.training


def test_bad_arguments_are_named_and_leave_the_file(saved, tmp_path):
    program, path = spotweld.capture(torch.neg, (torch.ones(2),)), tmp_path / "f.weld"
    loaded, before = saved(**{"négatif 1": program}), path.read_bytes()
    assert loaded(torch.ones(2)).tolist() == [-1, -1]
    with pytest.warns(spotweld.FallbackWarning):
        partly_eager = spotweld.capture(lambda x: torch.linalg.eigvals(x.diag_embed()).real + 1, (torch.ones(2),))
    for programs, error, words in [
        ({}, ValueError, "no programs"),
        ([program], TypeError, "not a list"),
        ({1: program}, TypeError, "must be a str"),
        ({"": program}, ValueError, "printable"),
        ({"a": nn.ReLU()}, TypeError, "'a' is a ReLU"),
        ({"a": loaded}, TypeError, "'a' is a loaded program"),
        ({"a": program, "b": partly_eager}, spotweld.UnsupportedError, "(?s)to eager.*in the entry 'b'"),
    ]:
        with pytest.raises(error, match=words):
            spotweld.save(path, programs)
    assert path.read_bytes() == before
