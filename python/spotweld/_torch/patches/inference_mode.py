"""Functionalisation cannot wrap inference tensors. Turning gradients off gives the same values."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def as_no_grad(usual: Callable[[bool], Any], mode: bool) -> Iterator[None]:
    # Leaving inference mode turns autograd's threads on.
    with torch.no_grad() if mode else usual(False), torch.autograd.set_multithreading_enabled(False):
        yield
