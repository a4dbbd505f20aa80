"""What `_core.save_module` writes to a file. src/weld/contents.h has the same records."""

import dataclasses
from collections.abc import Sequence

from spotweld import _core


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    fixed: float | None = None  # Of a float whose value the graphs assume.
    default: bool | int | float | None = None  # Of a number or a 0-d tensor, which C and the command may leave out.
    is_addressed: bool = False  # The result depends on its strides, as with `as_strided`.
    storage_offset: int | None = None  # If the result depends on this too.
    excluded: Sequence[float] = ()  # Values that the graphs assume a float not to have.


@dataclasses.dataclass(frozen=True)
class Variant:
    graph: _core.Graph  # Its inputs are the entry's arguments, and then `tensors`.
    tensors: Sequence[str]  # The names of weights and state.


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    arguments: Sequence[Argument]
    outputs: Sequence[str]
    convention: str  # JSON, which only Python reads.
    variants: Sequence[Variant]  # A call runs the first whose guards hold.


@dataclasses.dataclass(frozen=True)
class Held:
    """A weight or a tensor of the state, in the CPU's memory. The caller keeps that alive."""

    names: Sequence[str]  # Tied tensors have several.
    dtype: _core.DType
    shape: Sequence[int]
    strides: Sequence[int]
    address: int  # Or 0, if all its bytes are zero.
