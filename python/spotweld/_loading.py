"""Runs a .weld file on flat arguments. It works where torch is not installed."""

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from spotweld import GuardError, _core


@functools.cache
def _framework() -> _core.Framework:
    from spotweld import _host  # It imports torch.

    return _host.framework(_core.GuardPages.none)


def _import_torch() -> ModuleType | None:
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def _readable(torch: ModuleType, name: str, tensor: Any) -> Any:
    """The tensor in a form that DLPack passes on truthfully."""
    if not tensor.is_cpu:
        raise GuardError(
            f"argument '{name}' is on the device {tensor.device}, but the program was captured for the cpu.\n"
            "Move it to the cpu."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise GuardError(
            f"argument '{name}' requires grad, but a loaded program computes no gradients.\n"
            "Call it under torch.no_grad(), or detach the argument."
        )
    return tensor.resolve_neg()


class SavedProgram:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._loaded = _core.Loaded(os.fspath(path))
        self._names = self._loaded.arguments
        self._written = self._loaded.written
        self.convention = self._loaded.convention

    def run(self, *flat: Any) -> list[Any]:
        """Results are torch tensors if an argument is one, or if all are numbers and torch can be imported."""
        only_numbers = all(isinstance(argument, int | float) for argument in flat)
        torch = _import_torch() if only_numbers else sys.modules.get("torch")
        if torch is None:
            return self._loaded.run(flat, None, False)
        tensors = [i for i, argument in enumerate(flat[: len(self._names)]) if isinstance(argument, torch.Tensor)]
        readable = list(flat)
        for i in tensors:
            readable[i] = _readable(torch, self._names[i], flat[i])
        results = self._loaded.run(tuple(readable), _framework(), only_numbers or bool(tensors))
        for i in self._written:
            if readable[i] is not flat[i]:
                flat[i].copy_(readable[i])
            elif i in tensors:
                torch.autograd.graph.increment_version(flat[i])
        return results
