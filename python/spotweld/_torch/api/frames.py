"""Watching Python's frames while PyTorch traces."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from spotweld._core import ProfileHook, unprofiled

_Function = TypeVar("_Function", bound=Callable[..., Any])

# In any trace so far, since Dynamo does not interpret again what it has in its cache.
interpreted_by_dynamo: weakref.WeakSet[CodeType] = weakref.WeakSet()
without_torch_function: Callable[[], contextlib.AbstractContextManager[object]] = torch._C.DisableTorchFunction


def skipped_by_dynamo(function: _Function) -> _Function:
    """With all that it calls. Unlike `torch.compiler.disable`, this adds nothing to a call."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


_enclosures: list[Callable[[], contextlib.AbstractContextManager[object]]] = [contextlib.nullcontext]


@contextlib.contextmanager
def around_dynamo(enclose: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """While `capture` runs a function: Dynamo then compiles within `enclose`."""
    _enclosures.append(enclose)
    try:
        yield
    finally:
        _enclosures.pop()


def compile_unseen(usual: Callable[..., Any], *args: Any) -> Any:
    def enclosed() -> Any:
        with _enclosures[-1]():
            return usual(*args)

    return unprofiled(enclosed)


def note_interpreted(usual: Callable[[Any], None], translator: Any) -> None:
    interpreted_by_dynamo.add(translator.f_code)
    usual(translator)


def may_run_dynamos_code(code: CodeType) -> bool:
    """Whether it is the function that `torch.compile` returns. Control flow calls that on its bodies."""
    return code.co_name == "compile_wrapper" and code.co_filename == torch._dynamo.eval_frame.__file__


def is_modules_own(code: CodeType) -> bool:
    return code.co_filename == torch.nn.modules.module.__file__


def is_cudas_own(code: CodeType) -> bool:
    return code.co_filename == torch.cuda.random.__file__


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


function_mode_count: Callable[[], int] = torch._C._len_torch_function_stack


@contextlib.contextmanager
def profiled_by(hook: ProfileHook) -> Iterator[Callable[[], bool]]:
    """For this thread. It yields a test of whether the hook is still in place."""
    previous: Any = sys.getprofile()
    hook.install()
    try:
        yield lambda: sys.getprofile() is hook
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):  # cProfile's is no function.
            previous.enable()


def foreign_calls() -> int | None:
    """How many calls of the user's or a library's functions the hook has seen. None if it is not watching."""
    hook = sys.getprofile()
    return hook.foreign_calls if isinstance(hook, ProfileHook) else None
