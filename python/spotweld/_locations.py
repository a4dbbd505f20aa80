"""Tells the user's code from that of libraries."""

import functools
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

import torch

_PLUMBING = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))
_LIBRARIES = (*_PLUMBING, *{f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")}, "<frozen ")


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


def _is_plumbing(file: str) -> bool:
    return (
        file.startswith(_PLUMBING) or file.endswith(("/contextlib.py", "/unittest/mock.py")) or file.startswith("<eval")
    )


def current_stack() -> str | None:
    """The innermost frame outside PyTorch and Spotweld, as a traceback shows it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}'


def where_raised(error: BaseException) -> str:
    """The innermost line outside PyTorch and Spotweld, and then the user's own if that is a library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_plumbing(frame.filename)]
    own = [frame for frame in frames if not is_library(frame.filename)]
    shown = frames[-1:] + [frame for frame in own[-1:] if frame is not frames[-1]]
    return "".join(f"\n  {frame.filename}:{frame.lineno}: {frame.line}" for frame in shown)
