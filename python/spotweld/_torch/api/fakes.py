"""Running and tracing operators on fake tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor, functional_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._base.layouts import extent
from spotweld._base.silence import without_logs, without_warnings

DataDependent = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)

tracing_lock = torch._dynamo.convert_frame.compile_lock


class Untraceable(Exception):
    """The function does something that a graph cannot do."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hides what Spotweld does to fake tensors from the user's modes, and from other threads that trace."""
    with (
        tracing_lock,
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        # Fake tensors log each failure, and deprecation warnings would blame the user for a decomposition.
        without_logs(fake_tensor.log),
        without_warnings(),
    ):
        yield


@contextlib.contextmanager
def fake_mode_with(mode: Any, **options: bool) -> Iterator[None]:
    """Changes options of the mode of one of Spotweld's traces."""
    before = {name: getattr(mode, name) for name in options}
    vars(mode).update(options)
    try:
        yield
    finally:
        vars(mode).update(before)


def make_fake(
    mode: fake_tensor.FakeTensorMode,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sequence[Any],
    strides: Sequence[Any],
    offset: Any,
    storage_bytes: int = 0,
) -> torch.Tensor:
    """Sizes, strides and the offset may be symbolic."""
    if not all(type(number) is int for number in (*shape, *strides, offset)):
        assert mode.shape_env is not None
        with mode.shape_env.suppress_guards():
            reach = offset + 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
            sized = torch.empty(reach, dtype=dtype, device="meta").as_strided(shape, strides, offset)
        return fake_tensor.FakeTensor(mode, sized, device)
    meta = torch.empty(
        max(offset + extent(shape, strides), storage_bytes // dtype.itemsize), dtype=dtype, device="meta"
    )
    return fake_tensor.FakeTensor(mode, meta.as_strided(shape, strides, offset), device)


class Fakes:
    """Makes fake tensors, and finds what operators would make of them. Symbolic sizes need their trace's `mode`."""

    def __init__(self, mode: Any = None, device: torch.device | None = None) -> None:
        self.device = device or torch.device("cpu")  # Of the graph that they are for.
        self._mode = mode or fake_tensor.FakeTensorMode(allow_fallback_kernels=False)

    def owns(self, fake: torch.Tensor) -> bool:
        return getattr(fake, "fake_mode", None) is self._mode

    def make(
        self,
        dtype: torch.dtype,
        shape: Sequence[Any],
        strides: Sequence[Any],
        offset: Any,
        storage_bytes: int = 0,
        device: torch.device | None = None,
    ) -> torch.Tensor:
        return make_fake(self._mode, device or self.device, dtype, shape, strides, offset, storage_bytes)

    def view(self, fake: torch.Tensor, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
        shape_env = self._mode.shape_env
        with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
            return self.run(torch.ops.aten.as_strided.default, (fake, shape, strides, offset), {})

    def run(self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self._mode, enable_python_dispatcher():
            return op(*args, **kwargs)

    def trace(self, function: Callable[..., Any], fakes: Sequence[Any]) -> torch.fx.GraphModule:
        """A graph of functional ATen operators. It may not write to its inputs."""
        mode = functional_tensor.FunctionalTensorMode()
        functional = functional_tensor.dispatch_functionalize(function, mode)
        with self._mode, enable_python_dispatcher(), torch._C._EnableTorchFunction():
            module: torch.fx.GraphModule = make_fx(functional)(*fakes)
        module.graph.eliminate_dead_code()
        return module
