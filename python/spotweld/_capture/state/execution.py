"""Follows the calls that a function makes while it is traced, through Python's profiler hook.

It tells the state which code is about to run, has each call checked before it is made, and keeps the evidence by
which the trace's changes are told from those of other threads.
"""

import contextlib
import gc
import random
import re
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from spotweld._base.bytecode import Uses, uses_of
from spotweld._base.locations import Author, author_of_code
from spotweld._calling.routes import Access
from spotweld._capture.state import unrepeatable
from spotweld._capture.state.contents import RANDOM_STATE
from spotweld._capture.state.places import ABSENT, Place
from spotweld._capture.state.search import Snapshot, State
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.frames import (
    around_dynamo,
    is_modules_own,
    may_run_dynamos_code,
    profiled_by,
    skipped_by_dynamo,
    without_torch_function,
)
from spotweld._torch.patches.plain_numbers import PlainNumbers

# What they do is no part of the function's result, and neither is what they read.
_IGNORED = re.compile(r"<frozen importlib\._bootstrap>|.*/(logging/__init__|warnings|_py_warnings|traceback)\.py$")
_MUTATORS = re.compile(
    r"(append|extend|pop)(left)?|add|clear|discard|fill|insert|move_to_end|popitem|remove|reverse|rotate|set(default)?"
    r"|sort|\w*update|__(set|del)item__"
)
_SETTING = re.compile(r"_?(get|is)_(?!inference_mode|torch_function|.*autocast)|initial_seed")


class _Code(NamedTuple):
    code: types.CodeType  # Held, so that its id stays its own.
    author: Author
    uses: Uses | None = None  # None for the tracer's own.
    shows_locals: bool = False


def _other_threads() -> dict[int, int]:
    """The processor time that each has used."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            with contextlib.suppress(OSError):  # It has just ended.
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)  # Linux's clock for it.
    return times


class Execution:
    def __init__(self, state: State, numbers: PlainNumbers, has_symbols: bool) -> None:
        self.had_company = False  # Whether another Python thread ran meanwhile.
        self.settings: set[Callable[[], object]] = set()  # PyTorch's getters that the code has called.
        self._state = state
        self._numbers = numbers
        self._deceived = Author.LIBRARY if has_symbols else Author.USER  # The farthest code that gets the stand-ins.
        self._codes: dict[tuple[int, int], _Code] = {}
        self._ignored: types.FrameType | None = None  # With all that it calls.
        self._refusal: Exception | None = None
        self._reflecting: set[int] = set()  # The ids of code that may reflect on what its calls return.
        self._stores: set[str] = set()
        self._changed_labels: set[str] = set()  # The names in code that changes items.
        self._changed: set[int] = set()  # The ids of the containers that such code had at hand.

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        threads = _other_threads()
        try:
            with around_dynamo(self._within_dynamo), profiled_by(self._on_event) as is_intact:
                yield
                intact = is_intact()
        finally:
            self.had_company |= _other_threads() != threads
        if self._refusal is not None:  # The function caught it, and went on in a way that eager would not.
            raise self._refusal
        if not intact:
            raise Untraceable("it starts a profiler of Python's; profile the program's calls instead")

    @contextlib.contextmanager
    def _within_dynamo(self) -> Iterator[None]:
        self._numbers.shadows.show(False)
        try:
            yield
        finally:
            self._guarded(self._state.note_imports)
            self._guarded(self._state.follow_all_code)
            self._numbers.shadows.show(True)

    def may_have_made(self, owner: Snapshot, place: Place) -> bool:
        """Whether this thread can be the one that changed the place."""
        if not self.had_company or place.key is RANDOM_STATE:
            return True
        if owner.place.is_namespace or place.access is Access.ATTRIBUTE:
            is_new = place.value is ABSENT and place.label in self._state.names  # As by `cached_property`.
            return place.label in self._stores or place.key == "requires_grad" or is_new
        is_at_hand = id(owner.place.value) in self._changed or place.label in self._changed_labels
        is_other_key = isinstance(place.key, str) and place.key not in self._changed_labels | self._state.names
        return is_at_hand and not (is_other_key and place.key not in owner.followed_items)

    @skipped_by_dynamo
    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored = None
                self._guarded(self._state.note_imports)
                self._numbers.shadows.show(True)
            return
        known = self._codes.get((id(frame.f_code), id(frame.f_globals)))
        if known is None:
            if event == "call":
                self._guarded(self._enter, frame)
        elif known.author is not Author.TRACER:
            if event == "c_call":
                self._guarded(self._note_builtin, frame, argument, known.author)
            if known.shows_locals and event != "c_return":
                self._guarded(self._note_locals, frame, known)
            if event == "return" and frame.f_back is not None and id(frame.f_back.f_code) in self._reflecting:
                self._guarded(self._state.note_reflection, [argument], ())

    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            with without_torch_function():
                step(*arguments)
        except Untraceable as refusal:
            self._refusal = refusal
            raise

    def _enter(self, frame: types.FrameType) -> None:
        """A frame whose code has not been noted."""
        code, key = frame.f_code, (id(frame.f_code), id(frame.f_globals))
        author = author_of_code(code.co_filename, frame.f_globals)
        if author is Author.PYTHON and _IGNORED.match(code.co_filename):
            self._ignored = frame
            self._numbers.shadows.show(False)
        elif author is Author.TRACER:
            self._codes[key] = _Code(code, author)
            if may_run_dynamos_code(code):
                self._state.follow_all_code()
        elif author is not Author.PYTHON or unrepeatable.caller_of(frame) is not Author.TRACER:
            self._note(frame, author)

    def _note(self, frame: types.FrameType, author: Author) -> None:
        code, uses = frame.f_code, uses_of(frame.f_code)
        self._note_reads(frame, author, uses)
        self._note_writes(code, uses)
        unrepeatable.check_frame(self._state, frame, author, uses)
        known = _Code(code, author, uses, uses.reflects or uses.changes_items)
        if code.co_filename != random.__file__:  # Each of its calls is checked.
            self._codes[id(code), id(frame.f_globals)] = known
        if author <= self._deceived:
            self._numbers.shadows.add(frame.f_globals, uses)
        if known.shows_locals:
            self._note_locals(frame, known)

    def _note_reads(self, frame: types.FrameType, author: Author, uses: Uses) -> None:
        """Has the state reach what the code can use."""
        code = frame.f_code
        if author is Author.USER and self._state.lacks_closure_of(code):  # Only C or the tracer holds the function.
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType:
                    self._state.add_root(function, "")
        self._state.note_code(code, frame.f_globals)
        if uses.reflects and author <= Author.LIBRARY:
            self._reflecting.add(id(code))

    def _note_writes(self, code: types.CodeType, uses: Uses) -> None:
        """Keeps the evidence for `may_have_made`."""
        self._stores |= uses.stores
        self.had_company |= code is threading.Thread.start.__code__
        if uses.changes_items:
            self._changed_labels |= uses.names | uses.strings

    def _note_locals(self, frame: types.FrameType, known: _Code) -> None:
        """They are what reflection or a subscript may be applied to, and the names that it may use."""
        assert known.uses is not None
        if known.author is Author.PYTHON and unrepeatable.caller_of(frame) is Author.TRACER:
            return
        values = list(frame.f_locals.values())
        if known.uses.changes_items:
            self._changed.update(map(id, values))
        if known.uses.reflects:
            names = [value for value in values if type(value) is str]
            if any(name.endswith(("setattr", "delattr", "attr__")) for name in known.uses.wholes):
                self._stores.update(names)
            # A module's own methods pass each name that they look up.
            self._state.note_reflection(() if is_modules_own(known.code) else values, names)

    def _note_builtin(self, frame: types.FrameType, function: Any, author: Author) -> None:
        if _MUTATORS.fullmatch(function.__name__):
            self._changed.add(id(function.__self__))
        elif _reads_setting(function, author):
            self.settings.add(function)
        else:
            unrepeatable.check_builtin(self._state, frame, author, function)


def _reads_setting(function: Any, author: Author) -> bool:
    if isinstance(function.__self__, torch.Generator):
        return bool(function.__name__ == "initial_seed")
    if function is torch.is_inference_mode_enabled:
        return author is Author.USER
    return function.__module__ in ("torch", "torch._C") and _SETTING.match(function.__name__) is not None
