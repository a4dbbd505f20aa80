"""Each patch is needed. If one of these fails with a new PyTorch because a probe passes, delete the patch."""

import sys

import pytest
import torch
from needs import NEEDS, SAVINGS
from torch._subclasses.fake_tensor import FakeTensorMode

from spotweld._tools import testing
from spotweld._torch.api import compatibility
from spotweld._torch.patches import table


def remove(name, monkeypatch):
    monkeypatch.setattr(table, "TABLE", [patch for patch in table.TABLE if patch.name != name])


def forget():
    torch.compiler.reset()
    testing.clear_cache()
    FakeTensorMode.cache.clear()
    torch.manual_seed(0)


def python_calls(work):
    count, previous = 0, sys.gettrace()

    def on_call(*_):
        nonlocal count
        count += 1

    work()  # It fills PyTorch's caches.
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def test_every_patch_has_one_probe():
    assert sorted(patch.name for patch in table.TABLE) == sorted([*NEEDS, *SAVINGS])


@pytest.mark.parametrize("name", NEEDS, ids=lambda name: name.replace(" ", "_"))
def test_a_program_needs_the_patch(name, monkeypatch, request):
    NEEDS[name]()
    # Whether a patch can go is decided on the newest version, unless it is there for older ones alone.
    if compatibility.is_for_older(name) != compatibility.IS_OLDER:
        return
    remove(name, monkeypatch)
    forget()
    request.addfinalizer(forget)
    with pytest.raises((Exception, pytest.fail.Exception)):
        NEEDS[name]()


@pytest.mark.parametrize("name", SAVINGS)
def test_the_patch_saves_work(name, monkeypatch):
    with_patch = python_calls(SAVINGS[name])
    remove(name, monkeypatch)
    without = python_calls(SAVINGS[name])
    assert with_patch < 0.95 * without
