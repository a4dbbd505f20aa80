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
from spotweld._core import Interest, ProfileHook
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
_SETTER = re.compile(r"_?set_(?!grad_enabled)")


class _Code(NamedTuple):
    code: types.CodeType
    author: Author
    uses: Uses


def _other_threads() -> dict[int, int]:
    """The processor time that each has used."""
    times = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and thread.native_id is not None:
            with contextlib.suppress(OSError):  # It has just ended.
                times[thread.native_id] = time.clock_gettime_ns(~thread.native_id << 3 | 6)  # Linux's clock for it.
    return times


def _event(method: Callable[..., None]) -> Callable[..., None]:
    """Around what the hook calls. It keeps a refusal, since the traced function may catch that."""

    @skipped_by_dynamo
    def guarded(self: "Execution", *arguments: Any) -> None:
        try:
            with without_torch_function():
                method(self, *arguments)
        except Untraceable as refusal:
            self._refusal = refusal
            raise

    return guarded


class Execution:
    _hook: ProfileHook  # While it follows.

    def __init__(self, state: State, numbers: PlainNumbers, has_symbols: bool, on_setting: Callable[[], None]) -> None:
        """`on_setting` is called before the code changes one of PyTorch's settings."""
        self.had_company = False  # Whether another Python thread ran meanwhile.
        self.settings: set[Callable[[], object]] = set()  # PyTorch's getters that the code has called.
        self._state = state
        self._numbers = numbers
        self._on_setting = on_setting
        self._deceived = Author.LIBRARY if has_symbols else Author.USER  # The farthest code that gets the stand-ins.
        self._codes: dict[tuple[int, int], _Code] = {}
        self._refusal: Exception | None = None
        self._stores: set[str] = set()
        self._changed_labels: set[str] = set()  # The names in code that changes items.
        self._changed: set[int] = set()  # The ids of the containers that such code had at hand.

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        threads = _other_threads()
        self._hook = ProfileHook(self)
        try:
            with around_dynamo(self._within_dynamo), profiled_by(self._hook) as is_intact:
                yield
                intact = is_intact()
        finally:
            del self._hook  # The garbage collector cannot see that it holds this object.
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
            self._after_dynamo()

    @_event
    def _after_dynamo(self) -> None:
        self._state.note_imports()
        self._state.follow_all_code()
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

    @_event
    def on_new_code(self, frame: types.FrameType) -> None:
        code = frame.f_code
        author = author_of_code(code.co_filename, frame.f_globals)
        if author is Author.PYTHON and _IGNORED.match(code.co_filename):
            self._hook.skip(frame)
            self._numbers.shadows.show(False)
        elif author is Author.TRACER:
            self._hook.set_interest(frame, Interest.tracer)
            if may_run_dynamos_code(code):
                self._state.follow_all_code()
        elif author is Author.PYTHON and unrepeatable.caller_of(frame) is Author.TRACER:
            self._hook.set_interest(frame, Interest.standard)
        else:
            self._note(frame, author)

    @_event
    def on_skipped_return(self) -> None:
        self._state.note_imports()
        self._numbers.shadows.show(True)

    @_event
    def on_result(self, result: Any) -> None:
        self._state.note_reflection([result], ())

    @_event
    def on_locals(self, frame: types.FrameType) -> None:
        self._note_locals(frame, self._known(frame))

    @_event
    def on_builtin(self, frame: types.FrameType, function: Any) -> None:
        if _MUTATORS.fullmatch(function.__name__):
            self._changed.add(id(function.__self__))
        elif _reads_setting(function, author := self._known(frame).author):
            self.settings.add(function)
        elif unrepeatable.may_refuse(function):
            unrepeatable.check_builtin(self._state, frame, author, function)
        elif _is_torchs(function) and _SETTER.match(function.__name__):
            self._on_setting()
        elif not _reads_setting(function, Author.USER):
            self._hook.mute_builtin(function)

    def _known(self, frame: types.FrameType) -> _Code:
        return self._codes[id(frame.f_code), id(frame.f_globals)]

    def _note(self, frame: types.FrameType, author: Author) -> None:
        code, uses = frame.f_code, uses_of(frame.f_code)
        self._note_reads(frame, author)
        self._note_writes(code, uses)
        unrepeatable.check_frame(self._state, frame, author, uses)
        known = self._codes[id(code), id(frame.f_globals)] = _Code(code, author, uses)
        interest = _interest_in(known)
        if code.co_filename != random.__file__:  # Each of its calls is checked.
            self._hook.set_interest(frame, interest)
        if author <= self._deceived:
            self._numbers.shadows.add(frame.f_globals, uses)
        if interest & Interest.locals:
            self._note_locals(frame, known)

    def _note_reads(self, frame: types.FrameType, author: Author) -> None:
        """Has the state reach what the code can use."""
        code = frame.f_code
        if author is Author.USER and self._state.lacks_closure_of(code):  # Only C or the tracer holds the function.
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType:
                    self._state.add_root(function, "")
        self._state.note_code(code, frame.f_globals)

    def _note_writes(self, code: types.CodeType, uses: Uses) -> None:
        """Keeps the evidence for `may_have_made`."""
        self._stores |= uses.stores
        self.had_company |= code is threading.Thread.start.__code__
        if uses.changes_items:
            self._changed_labels |= uses.names | uses.strings

    def _note_locals(self, frame: types.FrameType, known: _Code) -> None:
        """They are what reflection or a subscript may be applied to, and the names that it may use."""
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


def _interest_in(known: _Code) -> int:
    reflects = known.uses.reflects
    return (
        Interest.builtins
        | Interest.standard * (known.author is Author.PYTHON)
        | Interest.foreign * (known.author <= Author.LIBRARY)
        | Interest.locals * (reflects or known.uses.changes_items)
        | Interest.results * (reflects and known.author <= Author.LIBRARY)
    )


def _reads_setting(function: Any, author: Author) -> bool:
    if isinstance(function.__self__, torch.Generator):
        return bool(function.__name__ == "initial_seed")
    if function is torch.is_inference_mode_enabled:
        return author is Author.USER
    return _is_torchs(function) and _SETTING.match(function.__name__) is not None


def _is_torchs(function: Any) -> bool:
    return function.__module__ in ("torch", "torch._C")
