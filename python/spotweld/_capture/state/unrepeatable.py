"""Refuses the calls whose effect no program could repeat: seeding, Python's random draws, and reading the outside."""

import random
import re
import types
from typing import Any

import torch

from spotweld._base.bytecode import Uses
from spotweld._base.locations import Author, author_of_code
from spotweld._capture.state.contents import RANDOM_STATE
from spotweld._capture.state.search import State
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.frames import is_cudas_own

DRAWS = "draws from {}, which would give the same numbers in every call; draw with torch, or pass them as arguments"
_SEEDS = "it seeds the random generator {}; do that before calling the program"
_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all")
_SETS_GENERATOR = re.compile(r"(manual_)?seed|\w*set_(state|offset)")
_FROM_OUTSIDE = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time|thread_time|clock_gettime|localtime|gmtime)(_ns)?"
    r"|\.(datetime|date)\.(now|utcnow|today)|posix\.(urandom|getrandom|putenv|unsetenv)|_?io\.open|builtins\.input"
)


def _drawing(source: str) -> Untraceable:
    return Untraceable(f"it {DRAWS.format(source)}")


def _check_draw(state: State, generator: object) -> None:
    """A generator that the function makes and seeds gives the same numbers in eager too."""
    is_shared = generator is random.random.__self__  # type: ignore[attr-defined]
    if is_shared or (isinstance(generator, random.Random) and id(generator) in state.snapshots):
        place = state.place_of(generator)
        raise _drawing("Python's `random`" if is_shared or place is None else f"the generator {place.name!r}")


def check_frame(state: State, frame: types.FrameType, author: Author, uses: Uses) -> None:
    """For a Python function that is about to run, once the state has reached what it can use."""
    code = frame.f_code
    if author is Author.TORCH and code.co_name in _SEEDING:
        raise Untraceable(_SEEDS.format("of PyTorch"))
    if code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
        raise _drawing("a `random` generator that has no seed")
    if code.co_filename == random.__file__:
        if isinstance(generator := frame.f_locals.get("self"), random.SystemRandom):
            raise _drawing("the system's random source")
        _check_draw(state, generator)
    if author <= Author.LIBRARY and {"seed", "set_state"} & (uses.methods | uses.attributes | uses.variables):
        for snapshot in state.snapshots.values():
            if RANDOM_STATE in snapshot.fields and snapshot.place.name.rpartition(".")[2] in uses.names:
                raise Untraceable(_SEEDS.format(f"{snapshot.place.name!r} of NumPy"))


def may_refuse(function: Any) -> bool:
    """Whether `check_builtin` can refuse this C function, or this method of another instance."""
    return isinstance(function.__self__, random.Random | torch.Generator) or _reaches_outside(function)


def check_builtin(state: State, frame: types.FrameType, author: Author, function: Any) -> None:
    """For a C function that the frame is about to call."""
    owner, name = function.__self__, function.__name__
    if isinstance(owner, random.Random):
        _check_draw(state, owner)
    elif isinstance(owner, torch.Generator) and _SETS_GENERATOR.fullmatch(name):
        if not is_cudas_own(frame.f_code):  # A checkpoint rewinds the GPU's to where it is.
            place = state.place_of(owner)
            raise Untraceable(_SEEDS.format(repr(place.name) if place else "that it draws from"))
    elif _reaches_outside(function) and (caller_of(frame) if author is Author.PYTHON else author) is Author.USER:
        raise Untraceable(
            f"it calls {function.__qualname__}(), which a program would not do again; call it outside the function"
        )


def _reaches_outside(function: Any) -> bool:
    return _FROM_OUTSIDE.fullmatch(f"{function.__module__ or ''}.{function.__qualname__}") is not None


def caller_of(frame: types.FrameType) -> Author:
    """Of the nearest frame outside Python's library."""
    caller = frame.f_back
    while caller is not None:
        if (author := author_of_code(caller.f_code.co_filename, caller.f_globals)) is not Author.PYTHON:
            return author
        caller = caller.f_back
    return Author.PYTHON
