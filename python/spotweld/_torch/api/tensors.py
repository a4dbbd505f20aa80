"""What a tensor is made of."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor

empty_strided: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")

_DEVICES = ("cpu",) if torch.version.hip else ("cpu", "cuda")  # AMD's GPUs go by the name cuda too.
_UNREADABLE = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name))
        for name in ("Conjugate", "Negative", "ZeroTensor", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper")
    ),
)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the memory at its strides holds its values as they are (or would, for a fake tensor)."""
    if isinstance(tensor, fake_tensor.FakeTensor):
        readable = tensor.fake_device.type in _DEVICES
    else:
        readable = (
            tensor.device.type in _DEVICES and type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
        )
    special = (torch._C._dispatch_keys(tensor) & _UNREADABLE).raw_repr()
    return readable and not special and tensor.layout == torch.strided and not tensor.is_nested


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def is_mask(index: torch.Tensor) -> bool:
    """Whether, as an index, it chooses elements and holds no positions."""
    return index.dtype in (torch.bool, torch.uint8)


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def storage_id(value: object) -> int | None:
    """Equal for tensors that are views of one another."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return None


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Whether a subclass or a transform such as vmap gives it a meaning of its own."""
    return overrides_functions(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def overrides_functions(tensor: torch.Tensor) -> bool:
    cls: Any = type(tensor)
    if cls is torch.Tensor:
        return False
    return bool(
        cls.__torch_function__ is not torch._C._disabled_torch_function_impl
        or cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
    )
