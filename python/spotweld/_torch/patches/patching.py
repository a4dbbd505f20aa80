"""What a patch is, and how it is applied for one thread. Nothing else in Spotweld changes an attribute of PyTorch's.

A patch has one or more changes, each of one of the kinds below. A change names its targets by a dotted path, in which
`{a,b}` lists alternatives and the last part may have a `*`.
"""

import contextlib
import dataclasses
import enum
import fnmatch
import functools
import importlib
import re
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from spotweld._torch.api import compatibility
from spotweld._torch.api.compatibility import PatchError
from spotweld._torch.api.fakes import tracing_lock

AUTOGRAD = torch._C.DispatchKey.Autograd
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ABSENT: Any = object()
_WRONG_CALL = re.compile(r"\(\) (takes|missing|got an unexpected|got multiple)")
_State = TypeVar("_State")


class Stage(enum.Flag):
    """When a patch applies."""

    TRACER = enum.auto()  # Spotweld's own tracer runs, for either front end.
    AOT = enum.auto()  # AOTAutograd runs.
    SHARING = enum.auto()  # It runs again, for arguments that share memory.
    CAPTURE = enum.auto()  # The function that was given to `capture` runs.
    ARRAYS = enum.auto()  # It has NumPy arrays among its arguments.
    SIZES = enum.auto()  # The tracer has symbolic sizes.
    SMALL_SIZES = enum.auto()  # They may be 0 or 1.
    IMPORT = enum.auto()  # The importer runs operators on symbolic sizes.
    SMALL_IMPORT = enum.auto()  # They may be 0 or 1.


class _ForThread:
    """Is `own` for the thread that made it, and `usual` for every other. This alone limits a patch to its thread."""

    def __init__(self, own: Any, usual: Any) -> None:
        self._own, self._usual = own, usual
        self._thread: int | None = threading.get_ident()
        # A wrapper that is put around it meanwhile stays, and takes these. Dynamo adds some when it first runs.
        if type(usual) is types.FunctionType:
            vars(self).update({name: getattr(usual, name) for name in ("__module__", "__name__", "__qualname__")})

    def _chosen(self) -> Any:
        return self._own if threading.get_ident() == self._thread else self._usual

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        """As a method. It adds no frame to the call, since some patches look at who calls them."""
        chosen = self._own if threading.get_ident() == self._thread else self._usual
        if type(chosen) is not functools.partial:
            return chosen.__get__(instance, cls)
        return chosen if instance is None else types.MethodType(chosen, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._chosen()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen(), name)

    def __contains__(self, key: Any) -> bool:
        return key in self._chosen()

    def __iter__(self) -> Any:
        return iter(self._chosen())

    def __getitem__(self, key: Any) -> Any:
        return self._chosen()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._chosen()[key] = self._usual[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._chosen()[key]


def is_switch(value: object) -> bool:
    """Whether a patch has put it in its target's place."""
    return type(value) is _ForThread


def _stored(owner: Any, name: str) -> Any:
    """As it is stored, where `getattr` would bind it."""
    places = owner.__mro__ if isinstance(owner, type) else (owner,)
    return next((vars(place)[name] for place in places if name in vars(place)), _ABSENT)


def _store(owner: Any, name: str, value: Any) -> None:
    """Past `__setattr__`, in which an operator would copy its table of kernels."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    else:
        vars(owner).pop(name) if value is _ABSENT else vars(owner).update({name: value})


@contextlib.contextmanager
def _for_all_threads(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    _store(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:  # Or else someone has set it since, and that stays.
            _store(owner, name, before)


@contextlib.contextmanager
def _for_this_thread(owner: Any, name: str, own: Any, usual: Any = _ABSENT) -> Iterator[None]:
    switch = _ForThread(own, _stored(owner, name) if usual is _ABSENT else usual)
    try:
        with _for_all_threads(owner, name, switch):
            yield
    finally:
        switch._thread = None  # Someone may have kept it.


@functools.cache
def _alternatives(path: str) -> list[str]:
    if (braces := re.search(r"{([^{}]*)}", path)) is None:
        return [path]
    paths = (path[: braces.start()] + part + path[braces.end() :] for part in braces[1].split(","))
    return list(dict.fromkeys(full for each in paths for full in _alternatives(each)))


def _find(path: str) -> Any:
    """A module wins over a function of the same name, such as `cond`."""
    if path in sys.modules:
        return sys.modules[path]
    parent, _, name = path.rpartition(".")
    owner = _find(parent) if parent else _ABSENT
    found = getattr(owner, name, _ABSENT)
    if found is _ABSENT and isinstance(owner, types.ModuleType):
        with contextlib.suppress(ImportError):
            return importlib.import_module(path)
    return found


@dataclasses.dataclass(frozen=True)
class Change:
    path: str

    def targets(self, patch: str) -> Iterator[tuple[Any, str]]:
        """The owner and the name of each."""
        for path in _alternatives(self.path):
            parent, _, pattern = path.rpartition(".")
            owner = _find(parent)
            names = [] if owner is _ABSENT else self._names(owner, pattern)
            if not names and not compatibility.may_lack(path):
                raise PatchError(patch, f"there is no {path}")
            yield from ((owner, name) for name in names)

    def _names(self, owner: Any, pattern: str) -> list[str]:
        return fnmatch.filter(vars(owner), pattern) if "*" in pattern else [pattern] * hasattr(owner, pattern)

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Wrap(Change):
    """Calls of a function or method go to `replacement`, which takes the usual one as its first argument."""

    replacement: Callable[..., Any]
    importers: Callable[[], Iterable[Any]] = tuple  # Modules that may have imported it by name.

    def targets(self, patch: str) -> Iterator[tuple[Any, str]]:
        for owner, name in super().targets(patch):
            yield owner, name
            for module in set(self.importers()) - {owner}:
                if getattr(module, name, None) is getattr(owner, name):
                    yield module, name

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        own = functools.partial(self.replacement, getattr(owner, name))
        vars(own)["__name__"] = name  # Dynamo asks a tensor's methods for it.
        return _for_this_thread(owner, name, staticmethod(own) if type(_stored(owner, name)) is staticmethod else own)


@dataclasses.dataclass(frozen=True)
class Add(Change):
    """Gives a class a method that it lacks. For other threads, `otherwise` does what Python does without one."""

    method: Callable[..., Any]
    otherwise: Callable[..., Any]

    def _names(self, owner: Any, pattern: str) -> list[str]:
        return [pattern]

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        return _for_this_thread(owner, name, self.method, getattr(owner, name, self.otherwise))


@dataclasses.dataclass(frozen=True)
class Swap(Change):
    """Another object takes the target's place. `value` makes it, given the target's name."""

    value: Callable[[str], Any]

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        return _for_this_thread(owner, name, self.value(name))


class _NoCache(dict[Any, Any]):
    """PyTorch reads an operator's cache of kernels from C++, so it cannot differ between threads."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Kernel(Change):
    """A trace writes an operator in terms of others with `kernel`, which takes it first. Without one it stays whole."""

    kernel: Callable[..., Any] | None
    keys: Sequence[Any] = (AUTOGRAD, COMPOSITE)

    @contextlib.contextmanager
    def applied(self, owner: Any, name: str) -> Iterator[None]:
        op = getattr(owner, name)
        kernels = {key: kernel for key, kernel in op.py_kernels.items() if key not in self.keys}
        if self.kernel is not None:
            kernels |= dict.fromkeys(self.keys, functools.partial(self.kernel, op))
        with _for_all_threads(op, "_dispatch_cache", _NoCache()), _for_this_thread(op, "py_kernels", kernels):
            yield
        op._dispatch_cache.clear()  # A kernel may have been registered meanwhile.


@dataclasses.dataclass(frozen=True)
class Setting(Change):
    """One of PyTorch's own settings. The newest version keeps them for each thread, and older ones for the process."""

    value: Any

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        is_config = isinstance(owner, torch.utils._config_module.ConfigModule)
        return owner.patch(name, self.value) if is_config else _for_all_threads(owner, name, self.value)


@dataclasses.dataclass(frozen=True)
class Override(Change):
    """Like `Wrap`, in Spotweld's subclass of a mode: for its dispatch, or its rule for an operator. PyTorch's stay."""

    overrides: list[Callable[..., Any]]  # The subclass's list. Of two, the later runs first.
    replacement: Callable[..., Any]

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        is_listed = self.replacement in self.overrides  # For an earlier target.
        return contextlib.nullcontext() if is_listed else _listed(self.overrides, self.replacement)


stand_ins: list[tuple[Any, Any]] = []  # Of the `Shadow` changes that are applied: each target, and what stands for it.


@dataclasses.dataclass(frozen=True)
class Shadow(Change):
    """In the globals of traced code, `stand_in` hides something of Python's, which itself stays as it is."""

    stand_in: Any

    def applied(self, owner: Any, name: str) -> contextlib.AbstractContextManager[object]:
        return _listed(stand_ins, (getattr(owner, name), self.stand_in))


@contextlib.contextmanager
def _listed(items: list[Any], *new: Any) -> Iterator[None]:
    count = len(items)
    items += new
    try:
        yield
    finally:
        del items[count:]


class Patch:
    """`reason` is for users, and goes into docs/patches.md."""

    def __init__(self, name: str, stages: Stage, reason: str, *changes: Change) -> None:
        self.name, self.stages, self.reason, self.changes = name, stages, reason, changes


# Only the thread that holds the tracing lock uses these.
_applied: list[Patch] = []
_states: list[Any] = []


def state(cls: type[_State]) -> _State:
    """What the innermost stage was given for its patches to work with."""
    return next(each for each in reversed(_states) if type(each) is cls)


def is_patching_thread() -> bool:
    return tracing_lock._is_owned() and bool(_applied)  # type: ignore[attr-defined]


def _blamed(error: Exception, patches: Sequence[Patch]) -> Patch | None:
    """The patch that has missed an attribute, or has made or received a call with the wrong arguments."""
    if isinstance(error, TypeError) and not _WRONG_CALL.search(str(error)):
        return None
    innermost = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)][-1]
    for patch in patches:
        for change in patch.changes:
            own = getattr(change, "replacement", None) or getattr(change, "kernel", None)
            if own and (own.__code__ is innermost or str(error).startswith(f"{own.__qualname__}()")):
                return patch
    return None


@contextlib.contextmanager
def applying(patches: Iterable[Patch], states: Sequence[Any]) -> Iterator[None]:
    """One thread at a time, by the lock that Dynamo takes too. A patch that is applied already stays as it is."""
    with tracing_lock, contextlib.ExitStack() as stack:
        new = [patch for patch in patches if patch not in _applied and compatibility.needs_patch(patch.name)]
        # All are found first, since a module that is imported later could copy a replacement.
        targets = [(change, *x) for patch in new for change in patch.changes for x in change.targets(patch.name)]
        stack.enter_context(_listed(_applied, *new))
        stack.enter_context(_listed(_states, *states))
        for change, owner, name in targets:
            stack.enter_context(change.applied(owner, name))
        try:
            yield
        except (TypeError, AttributeError) as error:
            if compatibility.is_tested(torch.__version__) or (patch := _blamed(error, new)) is None:
                raise
            raise PatchError(patch.name, str(error)) from error
