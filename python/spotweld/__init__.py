"""Spotweld compiles PyTorch programs into fused native kernels: `torch.compile(model, backend="spotweld")`."""

import os as _os
from collections.abc import Mapping as _Mapping
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from spotweld._base.errors import (
    CaptureError,
    FallbackWarning,
    GuardError,
    InternalError,
    MismatchError,
    OutOfMemoryError,
    UnsupportedError,
)
from spotweld._calling.program import Program
from spotweld._graph.dumping import dump_graphs
from spotweld._graph.graph import Graph, Node, Value
from spotweld._graph.schema import Schema
from spotweld._runtime import functions as _functions
from spotweld._runtime import loaded_program as _loaded_program
from spotweld._runtime.loaded_program import Module, Session
from spotweld._tools.explain.explanation import Explanation

__version__ = "0.1.0"
__all__ = [
    "CaptureError",
    "Explanation",
    "FallbackWarning",
    "Graph",
    "GuardError",
    "InternalError",
    "MismatchError",
    "Module",
    "Node",
    "OutOfMemoryError",
    "Program",
    "Schema",
    "Session",
    "UnsupportedError",
    "Value",
    "capture",
    "dump_graphs",
    "explain",
    "for_generation",
    "load",
    "register_decomposition",
    "register_function",
    "save",
]


def capture(
    f: _Any,
    args: _Sequence[_Any] = (),
    kwargs: _Mapping[str, _Any] | None = None,
    *,
    dynamic_shapes: _Any = None,
    **options: _Any,
) -> Program:
    """Records `f(*args, **kwargs)` as one graph, and compiles it. It changes no tensor and no random state.

    `f` may also be a `torch.export.ExportedProgram`, which has example arguments and dynamic shapes of its own.
    """
    from spotweld._capture import captured_program  # It imports torch, which `load` does without.

    return captured_program.capture(f, args, kwargs, dynamic_shapes, options)


def save(
    path: str | _os.PathLike[str],
    programs: _Mapping[str, Program] | Program,
    targets: _Sequence[str] | None = None,
    *,
    attachments: _Mapping[str, bytes] | None = None,
) -> None:
    """Writes captured programs to one file, as named entries that share their weights and state.

    Each entry serves all the sizes that its `dynamic_shapes` declares. Saving changes no tensor and no Python object.
    `attachments` are bytes, such as a tokenizer, that a loaded module gives back by name.
    """
    from spotweld._capture import captured_program

    captured_program.save(path, programs, targets, {} if attachments is None else attachments)


def for_generation(
    model: _Any, max_length: int | None = None, *, example: _Any = None, preprocess: _Any = None, **options: _Any
) -> _Any:
    """Compiles a transformers model for every prompt and batch. The result has its `generate`, and saves as one file.

    `max_length` bounds a prompt together with its answer; by default it is the model's own limit. `options` are those
    of `capture`. `example` is an encoder's input, for a model whose configuration does not give that shape.
    `preprocess` is compiled in front of the encoder, and `example` is then its input.
    """
    from spotweld._generation import model as generation

    return generation.for_generation(model, max_length, example, preprocess, options)


def register_decomposition(operator: _Any, function: _Any = None) -> _Any:
    """Compiles a custom operator as `function`, which takes the same arguments and uses PyTorch's operators.

    Without `function`, it is a decorator. It applies to programs that are traced afterwards.
    """
    from spotweld._torch.patches import custom_operators

    overload = custom_operators.overload_of(operator)

    def register(function: _Any) -> _Any:
        custom_operators.register(overload, function)
        return function

    return register if function is None else register(function)


def register_function(name: str, function: _Any = None) -> _Any:
    """Has loaded programs call `function` for the custom operator of that name, such as "mine::softsign".

    It takes the operator's arguments in order, and returns its results. Without `function`, this is a decorator.
    """
    _functions.check_name(name)

    def register(function: _Any) -> _Any:
        _functions.register(name, function)
        return function

    return register if function is None else register(function)


def explain(f: _Any, /, *args: _Any, **kwargs: _Any) -> Explanation:
    """Calls `f(*args, **kwargs)` once, compiled, and tells which kernels ran, why, and how fast.

    `f` may be a function, a module, or what `torch.compile` or `capture` has made of one with your options.
    """
    from spotweld._tools.explain.observer import account_for

    return Explanation(account_for(f, args, kwargs))


def load(path: str | _os.PathLike[str], *, mmap: bool = False) -> Module:
    """Reads a file that `Program.save` wrote. It holds machine code, so trust it as you would a shared library.

    With `mmap`, the file is mapped and processes share its pages. It must then not be written to while it is in use.
    """
    return _loaded_program.load(_os.fspath(path), bool(mmap))
