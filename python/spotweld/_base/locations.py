"""Tells the user's code from that of libraries."""

import enum
import functools
import itertools
import re
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, FrameType

import torch

_TORCH, _SPOTWELD = _PLUMBING = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"
_PACKAGES = tuple({f"{sysconfig.get_path(name)}/" for name in ("purelib", "platlib")})
_STANDARD = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
_TORCH_INTERNALS = re.compile(r"_(?!_init__)|fx/|utils/_|overrides\.py|distributed/tensor/(_|placement_types)")
_origins: dict[str, dict[int, str]] = {}  # By the file and the line of an exported program's generated code.


class Author(enum.IntEnum):
    """Whose code a file is, from the nearest to the user to the farthest."""

    USER = 0
    LIBRARY = 1
    TORCH = 2  # Its public modules.
    PYTHON = 3
    TRACER = 4  # Spotweld, and the internals of PyTorch that a trace runs through, with their sympy and tqdm.


@functools.lru_cache(maxsize=4096)
def author_of(file: str) -> Author:
    if file.startswith(_TORCH):
        return Author.TRACER if _TORCH_INTERNALS.match(file, len(_TORCH)) else Author.TORCH
    if file.startswith(_SPOTWELD) or "-packages/sympy/" in file or "-packages/tqdm/" in file:
        return Author.TRACER
    if file.startswith(_PACKAGES) or "/site-packages/" in file or "/dist-packages/" in file:
        return Author.LIBRARY
    return Author.PYTHON if file.startswith(_STANDARD) else Author.USER


def author_of_module(name: object) -> Author:
    if name in sys.builtin_module_names:
        return Author.PYTHON
    variables = getattr(sys.modules.get(name) if isinstance(name, str) else None, "__dict__", {})
    if isinstance(file := variables.get("__file__"), str):
        return author_of(file)
    return author_of_module(name.rpartition(".")[0]) if isinstance(name, str) and "." in name else Author.USER


def author_of_code(file: str, variables: dict[str, object]) -> Author:
    """Generated code, such as a dataclass's methods, belongs to the module whose `variables` it has."""
    return author_of_module(variables.get("__name__")) if file == "<string>" else author_of(file)


def _is_plumbing(file: str) -> bool:
    return (
        file.startswith(_PLUMBING) or file.endswith(("/contextlib.py", "/unittest/mock.py")) or file.startswith("<eval")
    )


def note_origins(module: torch.fx.GraphModule) -> None:
    """The lines of its generated code then count as those that its nodes were traced from."""
    stacks = {node.name: node.meta.get("stack_trace") or "" for node in module.graph.nodes}
    origins = {}
    for number, line in enumerate(module.code.splitlines(), start=1):
        places = re.findall(r'File "(.*)", line (\d+)', stacks.get(line.partition("=")[0].strip(), ""))
        if places := [place for place in places if not _is_plumbing(place[0])] or places:
            origins[number] = '  File "{}", line {}'.format(*places[-1])
    file = type(module).forward.__code__.co_filename
    _origins[file] = origins
    weakref.finalize(module, _origins.pop, file, None)


def current_stack() -> str | None:
    """The innermost frame outside PyTorch and Spotweld, as a traceback shows it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_plumbing(frame.f_code.co_filename):
        if frame.f_code.co_filename in _origins:
            return _origins[frame.f_code.co_filename].get(frame.f_lineno)
        frame = frame.f_back
    return None if frame is None else f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}'


def where_raised(error: BaseException) -> str:
    return _lines(traceback.extract_tb(error.__traceback__))


def frames_within(outer: CodeType) -> list[FrameType]:
    """Those that `outer` has called, from the outermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [*itertools.takewhile(lambda frame: frame.f_code is not outer, frames)][::-1]


def where_in(frames: Sequence[FrameType]) -> str:
    places = ((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) for frame in frames)
    return _lines([traceback.FrameSummary(*place, lookup_line=False) for place in places])


def _lines(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line outside PyTorch and Spotweld, and then the user's own if that is a library's."""
    frames = [frame for frame in stack if not _is_plumbing(frame.filename)]
    own = [frame for frame in frames if author_of(frame.filename) is Author.USER]
    shown = frames[-1:] + [frame for frame in own[-1:] if frame is not frames[-1]]
    return "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in shown)
