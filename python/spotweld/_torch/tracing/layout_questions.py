"""Notes where a function's meaning depends on a tensor's strides, in ways that leave no mark in its graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from spotweld._torch.api.tensors import storage_id
from spotweld._torch.patches.sizes import contiguous_copy

_Tensor = torch.Tensor
_RESHAPES = frozenset((_Tensor.reshape, _Tensor.reshape_as, _Tensor.flatten, torch.reshape, torch.flatten))
_MAY_COPY = _RESHAPES | {_Tensor.contiguous, contiguous_copy, _Tensor.ravel, torch.ravel}
QUESTIONS = frozenset((_Tensor.is_contiguous, _Tensor.stride, _Tensor.dim_order))


class _MaybeCopy(NamedTuple):
    source: torch.Tensor
    result: torch.Tensor
    versions: tuple[int, int]
    is_reshape: bool


class LayoutQuestions:
    def __init__(self) -> None:
        self._asked: list[torch.Tensor] = []
        self._copies: list[_MaybeCopy] = []

    def note_question(self, tensor: torch.Tensor) -> None:
        self._asked.append(tensor)

    def note_call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        may_copy = func in _MAY_COPY or (func is _Tensor.to and "memory_format" in kwargs)
        if may_copy and args and not args[0].is_inference():
            self._copies.append(_MaybeCopy(args[0], result, (args[0]._version, result._version), func in _RESHAPES))

    def arguments(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> set[int]:
        """The positions of those that would mean something else with other strides."""
        returned = set(map(storage_id, outputs))
        decisive = set(map(storage_id, self._asked))
        for source, result, versions, is_reshape in self._copies:
            # The runtime itself copies a returned reshape where the argument's strides allow no view.
            is_handled = is_reshape and storage_id(source) == storage_id(result)
            if versions != (source._version, result._version) or (storage_id(result) in returned and not is_handled):
                decisive.add(storage_id(source))
        return {k for k, argument in enumerate(arguments) if storage_id(argument) in decisive - {None}}
