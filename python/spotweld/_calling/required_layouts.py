"""The storage offset that a loaded program demands of an argument on which `as_strided` depends.

The runtime checks the strides, but DLPack does not tell it the offset. This needs no PyTorch.
"""

from typing import Any, NamedTuple, NoReturn

from spotweld._base.errors import GuardError


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "base")


def _start_in_memory(array: Any) -> int:
    """How many elements of the array or tensor that owns its memory lie before it."""
    owner = array
    while _is_array(owner.base):
        owner = owner.base
    distance = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return int(distance // array.itemsize + getattr(owner.base, "storage_offset", int)())


def _refuse(name: str, problem: str) -> NoReturn:
    raise GuardError(
        f"argument '{name}' {problem}, and depends on that (through as_strided, contiguous or the like).\n"
        "Pass a tensor of that layout, or capture it again."
    )


class Addressed(NamedTuple):
    position: int  # Among the flat arguments.
    offset: int | None  # None if no call names a storage offset.

    def check_tensor(self, name: str, tensor: Any) -> None:
        if self.offset not in (None, tensor.storage_offset()):
            _refuse(
                name, f"has storage offset {tensor.storage_offset()}, but the program was captured for {self.offset}"
            )

    def check_array(self, name: str, array: Any) -> None:
        """A slice of an array has two offsets: 0 in `torch.from_numpy`, and its place in the whole. Both must fit."""
        if self.offset == 0 and _is_array(array) and array.itemsize and (start := _start_in_memory(array)):
            _refuse(name, f"starts {start} elements into its memory, but the program was captured for 0")
        if self.offset:
            _refuse(name, f"is an array, which has no storage offset, but the program was captured for {self.offset}")
