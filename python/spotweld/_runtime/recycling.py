"""Reuses the memory of large results that their callers have dropped.

The C allocator hands large blocks back to the system, and faulting their pages in again costs several times what a
kernel takes to fill them.
"""

import threading
from collections.abc import Sequence

import torch

from spotweld._base.layouts import extent
from spotweld._torch.api import storages
from spotweld._torch.api.storages import WatchedStorage
from spotweld._torch.api.tensors import empty_strided

MAX_STORAGES = 64
MAX_BYTES = 512 << 20
MAX_HEAP_BYTES = 32 << 20  # glibc can use a smaller block again once it is free, and maps each larger one afresh.


class Recycler:
    """Remembers the storages of the latest results, and gives one out again once nothing else refers to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: list[WatchedStorage] = []

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = extent(shape, strides) * dtype.itemsize
        # Waiting could deadlock a forked child, or a finaliser that runs a program.
        if size > MAX_BYTES or storages.IDLE_COUNTS is None or not self._lock.acquire(blocking=False):
            return empty_strided(shape, strides, dtype)
        try:
            free = next((held for held in reversed(self._recent) if held.size == size and held.is_unused()), None)
            if free is None:
                self._make_room(size)
                tensor = empty_strided(shape, strides, dtype)
                free = WatchedStorage(tensor)
            else:
                self._recent.remove(free)
                tensor = empty_strided((0,), (1,), dtype).set_(free.storage, 0, shape, strides)
            self._recent.append(free)
            while len(self._recent) > MAX_STORAGES or sum(held.size for held in self._recent) > MAX_BYTES:
                del self._recent[0]
            return tensor
        finally:
            self._lock.release()

    def _make_room(self, size: int) -> None:
        """Frees unused storages of other sizes, from which the C allocator can then fill the request."""
        for held in list(self._recent) if size < MAX_HEAP_BYTES else ():
            if size > 0 and held.size < MAX_HEAP_BYTES and held.is_unused():
                self._recent.remove(held)
                size -= held.size

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
