"""Saved programs with the calling conventions that they were captured with. They work where torch is not installed."""

import copy
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spotweld import _core
from spotweld._base.errors import InternalError, UnsupportedError
from spotweld._calling import binding
from spotweld._calling.program import Program
from spotweld._calling.routes import Route
from spotweld._runtime.flat_calls import FlatCaller
from spotweld._runtime.generating import Generator, Output
from spotweld._runtime.loaded_file import Attachments, LoadedFile, State
from spotweld._runtime.text import Tokenizer


class LoadedProgram(Program):
    """One entry of a file, called on one session's state. Without a position, it is the only entry if there is one."""

    def __init__(self, state: State, position: int | None = None) -> None:
        self._state = state
        self._file = state._file
        self._position = 0 if len(self._file.entries) == 1 and not self._file.can_generate else position
        if self._position is None:
            super().__init__(inspect.Signature())
            return
        convention = self._file.conventions[self._position]
        super().__init__(convention.signature)
        caller = FlatCaller(state._session, self._position, self._file.entries[self._position], convention.addressed)
        self._set_routes((_core.Route(Route(convention.parameters, convention.result, run=caller.run)),))

    def __copy__(self) -> "LoadedProgram":
        return type(self)(copy.copy(self._state), self._position)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._state, self._position)

    def save(self, path: str | os.PathLike[str], targets: Sequence[str] | None = None) -> None:
        raise UnsupportedError("a loaded program cannot be saved again; copy its file")

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._position is None:
            names = list(self._file.entry_positions)
            raise TypeError(
                f"the file has the entries {', '.join(names)}, so name one, as in module[{names[0]!r}](...)"
            )
        entry = self._file.entries[self._position]
        settings = (entry.arguments[position] for position in entry.settings)
        if converted := {name: float(kwargs[name]) for name in settings if type(kwargs.get(name)) is int}:
            return self(*args, **kwargs | converted)
        arguments = binding.bind(self.__signature__, args, kwargs)
        binding.pair_arguments(self.__signature__, self._file.conventions[self._position].parameters, arguments)
        raise InternalError("a loaded program refused a call that passes its guards")


class Session(LoadedProgram):
    """State of its own, over a loaded file's weights and code. `session[name]` is an entry that runs on that state.

    If the file has one entry, calling the session calls it. Different sessions run at the same time.
    """

    def __init__(self, state: State, position: int | None = None) -> None:
        super().__init__(state, position)
        self._programs: dict[str, LoadedProgram] = {}

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._file.module)

    def generate(
        self, inputs: Any = None, generation_config: Any = None, *, streamer: Any = None, **kwargs: Any
    ) -> Any:
        """As transformers has it, for a file from `for_generation`. Tokens are tensors, arrays or lists of lists."""
        return self._generator.generate(inputs, streamer, generation_config, kwargs)

    def _call_slowly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._file.can_generate:
            return super()._call_slowly(args, kwargs)
        if len(args) > 1:
            raise TypeError("a saved model takes its input, and all else by name")
        return Output(self._generator.logits(args[0] if args else None, kwargs))

    @property
    def entries(self) -> tuple[str, ...]:
        return tuple(self._file.entry_positions)

    @property
    def state(self) -> State:
        """The tensors that calls write, by name. Reading and assigning both copy."""
        return self._state

    def reset(self) -> None:
        """Returns the state to what was saved, and frees its memory."""
        self._state._session.reset()
        if self._file.can_generate:
            self._generator.native.reset()

    def copy(self) -> "Session":
        """Starts from the state as it is between two calls, and shares the weights and code."""
        return copy.copy(self)

    def __getitem__(self, name: str) -> Program:
        if name not in self._programs:
            if name not in self._file.entry_positions:
                raise KeyError(f"there is no entry {name!r}. The entries are: {', '.join(self.entries)}")
            self._programs[name] = LoadedProgram(self._state, self._file.entry_positions[name])
        return self._programs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __repr__(self) -> str:
        signatures = zip(self.entries, (convention.signature for convention in self._file.conventions), strict=True)
        listed = ", ".join(f"{name}({', '.join(signature.parameters)})" for name, signature in signatures)
        return f"<spotweld.{type(self).__name__}: {listed}>"


class Module(Session):
    """A loaded file. It is a session itself, and makes others."""

    def session(self) -> Session:
        """A new session, whose state is as it was saved."""
        return Session(State(self._file))

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """The bytes that were saved with the programs, by name."""
        return Attachments(self._file)

    @property
    def functions(self) -> tuple[str, ...]:
        """The names that `register_function` must be given before the entries that call them can run."""
        return tuple(self._file.module.functions)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that a model for generation was saved with."""
        return Tokenizer(self.attachments)


def load(path: str, mmap: bool) -> Module:
    return Module(State(LoadedFile(_core.Module(path, mmap))))
