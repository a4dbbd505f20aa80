"""Compiles a file's entries, and writes them with their weights and state."""

import dataclasses
import os
from collections.abc import Container, Mapping, Sequence

import torch

from spotweld import _core
from spotweld._base import devices
from spotweld._base.errors import UnsupportedError
from spotweld._base.layouts import extent
from spotweld._base.options import Options, read_environment
from spotweld._capture.saving.draft import Used
from spotweld._capture.saving.naming import Tensors
from spotweld._compile import program_cache
from spotweld._importer.builder import Builder
from spotweld._importer.values import Number
from spotweld._runtime import contents, host


def check_targets(targets: Sequence[str] | None) -> None:
    if targets is not None and (isinstance(targets, str) or not all(isinstance(name, str) for name in targets)):
        raise TypeError(f"targets must be a list of names, such as ['avx2', 'avx512'], not {targets!r}")
    if targets is not None and not targets:
        raise ValueError("targets is empty; name one or more of 'avx2', 'avx512' and 'neon', or GPUs such as 'sm_90'")


def check_attachments(attachments: Mapping[str, bytes]) -> None:
    if not isinstance(attachments, Mapping):
        raise TypeError(f"attachments must be a dict of bytes by name, not a {type(attachments).__name__}")
    for name, data in attachments.items():
        if not isinstance(name, str) or not isinstance(data, bytes):
            raise TypeError(
                f"an attachment must be bytes with a str for a name, but {name!r} is a {type(data).__name__}"
            )


def _check_readable(name: str, tensor: torch.Tensor) -> None:
    if not host.is_native(tensor):
        raise UnsupportedError(f"cannot save the program, because kernels cannot read the tensor {name!r}")
    size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
    if size and tensor.untyped_storage().nbytes() < int(tensor.storage_offset()) * tensor.element_size() + size:
        raise ValueError(f"cannot save the program, because the memory of {name!r} has been freed")


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """An alias keeps the memory, even if another thread gives the tensor new data meanwhile."""
    if not tensor.is_cuda:
        return tensor.detach()
    span = tensor.detach().as_strided((extent(tensor.shape, tensor.stride()),), (1,))  # So that the strides stay.
    return span.cpu().as_strided(tensor.shape, tensor.stride())


class File:
    def __init__(self, tensors: Tensors, blank: Container[int]) -> None:
        """The tensors whose ids are `blank` stand for zeros."""
        self.entries: list[contents.Entry] = []
        self._tensors = tensors
        self._weights: list[contents.Held] = []
        self._state: list[contents.Held] = []
        self._alive: list[torch.Tensor] = []
        self._devices: list[int] = []
        self._constants: dict[int, tuple[str, object]] = {}  # By the id of each, which is kept alive.
        for shared in tensors.shared.values():
            tensor = shared.used.tensor
            held = self._hold(shared.names, tensor, id(tensor) in blank)
            (self._state if shared.is_state else self._weights).append(held)

    @property
    def has_state(self) -> bool:
        return bool(self._state)

    def _hold(self, names: Sequence[str], tensor: torch.Tensor | Number, is_blank: bool = False) -> contents.Held:
        if not isinstance(tensor, torch.Tensor):
            tensor = torch.tensor(tensor, dtype=torch.float64 if isinstance(tensor, float) else None, device="cpu")
        _check_readable(names[0], tensor)
        self._alive += [] if is_blank else [_on_cpu(tensor)]
        address = 0 if is_blank else self._alive[-1].data_ptr()
        return contents.Held(names, host.DTYPES[tensor.dtype], list(tensor.shape), list(tensor.stride()), address)

    def variant(self, builder: Builder, used: Sequence[Used]) -> contents.Variant:
        constants = [self._name_constant(x) for x in builder.constants]
        self._devices.append(builder.device)
        return contents.Variant(builder.graph, [*map(self._tensors.name_of, used), *constants])

    def _name_constant(self, constant: torch.Tensor | Number) -> str:
        """Variants that share a constant also share what is packed from it."""
        if id(constant) not in self._constants:
            name = self._tensors.unique(f"constant{len(self._weights)}")
            self._weights.append(self._hold([name], constant))
            self._constants[id(constant)] = name, constant
        return self._constants[id(constant)][0]

    def write(
        self,
        path: str | os.PathLike[str],
        targets: Sequence[str] | None,
        attachments: Mapping[str, bytes],
        options: Options,
    ) -> None:
        """With no `targets`, there is code for this machine's kind of CPU, or for the GPU of the capture."""
        if targets is None and (gpus := [device for device in self._devices if device != devices.CPU]):
            targets = [f"sm_{_core.gpu_architecture(gpus[0])}"]
        names = None if targets is None else list(targets)
        options = dataclasses.replace(options, single_op_fusion=True)  # Nothing is left to eager in a file.
        with program_cache.compiler(options, read_environment()) as settings:
            _core.save_module(self.entries, self._weights, self._state, attachments, os.fspath(path), names, settings)

    def compile(self, attachments: Mapping[str, bytes], options: Options) -> _core.CompiledModule:
        """For this machine, and in memory."""
        environment = read_environment()
        with program_cache.compiler(options, environment) as settings:
            return _core.CompiledModule.compile(
                self.entries, self._weights, self._state, attachments, environment.isa, settings
            )
