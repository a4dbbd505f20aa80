"""Runs a .weld file on flat arguments. It works where torch is not installed."""

import functools
import importlib
import os
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from spotweld import _core
from spotweld._base.errors import GuardError
from spotweld._calling.required_layouts import Addressed

# A fork waits for it. The child of a thread that is importing would wait for ever for that module's lock.
_importing = threading.RLock()
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)


@functools.cache
def _framework(device: int = -1) -> _core.Framework:
    with _importing:
        if device < 0:
            from spotweld._runtime import lending

            return _core.Framework(lending.Lender(device))
        from spotweld._runtime import host

        return host.framework(_core.GuardPages.none, device)


def framework_if_torch() -> _core.Framework | None:
    return None if sys.modules.get("torch") is None else _framework()


def import_torch() -> ModuleType | None:
    try:
        with _importing:
            return importlib.import_module("torch")
    except ImportError:
        return None


def _readable(torch: ModuleType, name: str, tensor: Any, on_gpu: bool) -> Any:
    """The tensor in a form that DLPack passes on truthfully."""
    if not on_gpu and not tensor.is_cpu:
        raise GuardError(
            f"argument '{name}' is on the device {tensor.device}, but the program was captured for the cpu.\n"
            "Move it to the cpu."
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise GuardError(
            f"argument '{name}' requires grad, but a loaded program computes no gradients.\n"
            "Call it under torch.no_grad(), or detach the argument."
        )
    return tensor.resolve_conj().resolve_neg()


class FlatEntry(NamedTuple):
    """An entry of a loaded file. Its lists hold the positions of arguments."""

    name: str
    convention: str
    arguments: list[str]
    written: list[int]
    returned: list[int]  # They are results, or results are views of them.
    settings: list[int]  # Floats that have defaults.
    on_gpu: list[int] | None  # None for code of the CPU's.


class FlatCaller:
    """Calls one entry in one session."""

    def __init__(self, session: _core.Session, position: int, entry: FlatEntry, addressed: Sequence[Addressed]) -> None:
        self._session = session
        self._position = position
        self._names = entry.arguments
        self._written = entry.written
        self._returned = entry.returned
        self._on_gpu = entry.on_gpu
        self._addressed = addressed

    def _gpu_of(self, flat: Sequence[Any], positions: list[int]) -> int:
        import torch

        from spotweld._base import devices
        from spotweld._runtime import host

        device = None
        for name, argument in ((self._names[i], flat[i]) for i in positions if i < len(flat)):
            if not host.is_native(argument) or devices.index_of(argument) == devices.CPU:
                raise GuardError(f"argument '{name}' is no plain cuda tensor, but the program was captured for one.")
            if device not in (None, devices.index_of(argument)):
                raise GuardError(f"argument '{name}' is on {argument.device}, but an earlier one on cuda:{device}.")
            device = devices.index_of(argument)
        return torch.cuda.current_device() if device is None else device

    def run(self, *flat: Any) -> list[Any]:
        """Results are torch tensors if an argument is one, or if all are numbers and torch can be imported."""
        framework = None if self._on_gpu is None else _framework(self._gpu_of(flat, self._on_gpu))
        only_numbers = all(isinstance(argument, int | float) for argument in flat)
        torch = import_torch() if only_numbers else sys.modules.get("torch")
        given = flat[: len(self._names)]
        tensors = [i for i, argument in enumerate(given) if torch is not None and isinstance(argument, torch.Tensor)]
        for layout in self._addressed:
            check = layout.check_tensor if layout.position in tensors else layout.check_array
            check(self._names[layout.position], flat[layout.position])
        if torch is None:
            return self._session.run(self._position, flat, None, False)
        readable = list(flat)
        for i in tensors:
            readable[i] = _readable(torch, self._names[i], flat[i], i in (self._on_gpu or ()))
            if readable[i] is not flat[i] and i in self._returned:
                how, method = ("conjugated", "resolve_conj") if flat[i].is_conj() else ("negated", "resolve_neg")
                raise GuardError(
                    f"argument '{self._names[i]}' is a {how} view, and the program returns a view of it.\n"
                    f"Pass the result of its {method}()."
                )
        written = [i for i in self._written if i in tensors]
        try:
            as_torch = only_numbers or bool(tensors)
            return self._session.run(self._position, tuple(readable), framework or _framework(), as_torch)
        except GuardError:
            written = []  # Nothing has run. After any other error, some kernels may have.
            raise
        finally:
            for i in written:
                if readable[i] is not flat[i]:
                    flat[i].copy_(readable[i])
                else:
                    torch.autograd.graph.increment_version(flat[i])
