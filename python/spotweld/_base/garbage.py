"""Keeps Python's garbage collector out of compiling."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """What a trace allocates stays alive, and a full collection of a process that holds PyTorch takes 0.1 s or more."""
    enabled = gc.isenabled()
    if enabled:  # Or it could undo another thread's `enable`, for good.
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
