"""Puts the stand-ins of `Shadow` changes into the globals of the code that a trace runs."""

import builtins
import types
from typing import Any

from spotweld._base.bytecode import Uses
from spotweld._torch.patches.patching import stand_ins

_ABSENT: Any = object()


class _ModuleWith(types.ModuleType):
    """A module but for one attribute."""

    def __init__(self, module: types.ModuleType, name: str, value: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(vars(module), **{name: value})


def _stand_in(value: Any, uses: Uses) -> Any:
    for usual, own in stand_ins:
        if value is usual:
            return own
        name = usual.__name__
        if (
            type(value) is types.ModuleType
            and name in uses.attributes | uses.methods
            and vars(value).get(name) is usual
        ):
            return _ModuleWith(value, name, own)
    return _ABSENT


class Shadows:
    def __init__(self) -> None:
        self._variables: list[tuple[dict[str, Any], str, Any, Any]] = []  # Globals, a name, its value and a stand-in.

    def add(self, variables: dict[str, Any], uses: Uses) -> None:
        """For code that is about to run with these globals."""
        for name in uses.variables:
            usual = variables.get(name, _ABSENT)
            own = _stand_in(vars(builtins).get(name) if usual is _ABSENT else usual, uses)
            if own is not _ABSENT:
                self._variables.append((variables, name, usual, own))
                variables[name] = own

    def show(self, shown: bool) -> None:
        """Puts all the stand-ins in place, or takes them away. A variable that has been assigned stays as it is."""
        for variables, name, usual, own in self._variables:
            old, new = (usual, own) if shown else (own, usual)
            if variables.get(name, _ABSENT) is old:
                variables.pop(name) if new is _ABSENT else variables.update({name: new})
