"""A loaded file and the state of a session, and how they are copied and pickled."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from spotweld import _core
from spotweld._calling.convention import read
from spotweld._runtime.flat_calls import FlatEntry, import_torch
from spotweld._runtime.generating import DESCRIPTION


class LoadedFile:
    """What all sessions share. It pickles as the file's bytes, so that the copy does not depend on the path."""

    def __init__(self, module: _core.Module) -> None:
        self.module = module
        self.entries = [FlatEntry(*fields) for fields in module.entries]
        self.conventions = [read(entry.convention) for entry in self.entries]
        self.entry_positions = {entry.name: k for k, entry in enumerate(self.entries)}
        self.state_positions = {name: k for k, names in enumerate(module.state) for name in names}
        self.can_generate = DESCRIPTION in module.attachments
        self._has_torch = sys.modules.get("torch") is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_file, (self.module.to_bytes(), self._has_torch)


def _unpickle_file(contents: bytes, had_torch: bool) -> LoadedFile:
    if had_torch:
        import_torch()  # The classes of its arguments and results, and its random seeds, are then the original's.
    return LoadedFile(_core.Module.from_bytes(contents))


class Attachments(Mapping[str, bytes]):
    def __init__(self, file: LoadedFile) -> None:
        self._module = file.module
        self._positions = {name: k for k, name in enumerate(file.module.attachments)}

    def __getitem__(self, name: str) -> bytes:
        return self._module.attachment(self._positions[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)


class State(Mapping[str, Any]):
    """The tensors that a session's calls write, by name. Reading and assigning both copy.

    Values are torch tensors on the CPU if torch is imported, and otherwise NumPy arrays.
    """

    def __init__(self, file: LoadedFile, session: _core.Session | None = None) -> None:
        self._file = file
        self._session = session or _core.Session(file.module)

    def _position(self, name: str) -> int:
        if name not in self:
            raise KeyError(f"there is no state {name!r}. The state is: {', '.join(self) or 'empty'}")
        return self._file.state_positions[name]

    def __getitem__(self, name: str) -> Any:
        return self._session.get(self._position(name), sys.modules.get("torch") is not None)

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, values: Mapping[str, Any]) -> None:
        """Sets all of them between two calls, or after an error none. Each keeps its dtype and shape."""
        self._session.set([(self._position(name), _readable(value)) for name, value in values.items()])

    def __contains__(self, name: object) -> bool:
        return name in self._file.state_positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.state_positions)

    def __len__(self) -> int:
        return len(self._file.state_positions)

    def __repr__(self) -> str:
        return f"<the state of a spotweld.Session: {', '.join(self) or 'empty'}>"

    def __copy__(self) -> "State":
        return State(self._file, self._session.copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_state, (self._file, self._session.changes())


def _unpickle_state(file: LoadedFile, changes: list[tuple[int, bytes]]) -> State:
    session = _core.Session(file.module)
    session.restore(changes)
    return State(file, session)


def _readable(value: Any) -> Any:
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor) and not value.is_meta
    return value.detach().cpu().resolve_conj().resolve_neg() if is_tensor else value
