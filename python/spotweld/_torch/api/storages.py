"""Tells when nothing uses a storage any more.

That rests on two reference counts, PyTorch's and Python's, which neither promises. So they are put to the test on
import. Memory that Spotweld owned instead could not be resized, as an eager result can.
"""

import sys
from collections.abc import Callable

import torch

from spotweld._torch.api.tensors import empty_strided


class WatchedStorage:
    """Holds the storage of a new tensor, and tells when it is the last to do so."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.size = self.storage.nbytes()
        self._address = self.storage.data_ptr()

    def counts(self) -> tuple[int, int]:
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)

    def is_unused(self) -> bool:
        """No tensor and no Python reference is left, and nobody moved the memory or lent it to NumPy."""
        return (
            self.counts() == IDLE_COUNTS
            and (self.storage.data_ptr(), self.storage.nbytes()) == (self._address, self.size)
            and self.storage.resizable()
        )


_USES: list[Callable[[torch.Tensor], object]] = [
    lambda tensor: tensor,
    lambda tensor: tensor[1:],
    torch.Tensor.detach,
    torch.Tensor.untyped_storage,
    torch._C._to_dlpack,
]


def prove_counts() -> tuple[int, int] | None:
    """The counts of an unused storage. None unless each kind of use changes them, for as long as it lasts."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        idle = WatchedStorage(empty_strided((2,), (1,), torch.uint8))
        expected = idle.counts()
        for use in _USES:
            tensor = empty_strided((2,), (1,), torch.uint8)
            watched, user = WatchedStorage(tensor), use(tensor)
            del tensor
            in_use = watched.counts()
            del user
            if in_use == expected or watched.counts() != expected:
                return None
    return expected


IDLE_COUNTS = prove_counts()
