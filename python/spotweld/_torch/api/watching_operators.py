"""A dispatch mode that sees the operators which eager runs on real data, and does not get in Dynamo's way."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from spotweld._torch.api.fakes import tracing_lock
from spotweld._torch.api.operators import is_operator


class OperatorWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, around: Callable[[str], contextlib.AbstractContextManager[object]]) -> None:
        """`around` gets the name of each operator that does work."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = is_operator(op) and (op.is_view or op is torch.ops.aten._unsafe_view.default)
        is_compiling = tracing_lock._is_owned()  # type: ignore[attr-defined]
        is_ignored = is_free or is_compiling or op.namespace in ("profiler", "prim")
        with contextlib.nullcontext() if is_ignored else self._around(str(op)):
            return op(*args, **(kwargs or {}))
