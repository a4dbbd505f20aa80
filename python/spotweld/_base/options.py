"""What the user can choose, through `options=`, `mode=` and the environment."""

import dataclasses
import os
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from spotweld import _core
from spotweld._base import progress

# Inductor's modes trade compile time for tuning and CUDA graphs. Spotweld accepts them, and has one way to compile.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
WEIGHT_BITS = {"int8": 8, "int4": 4}
_GUARD_PAGES = {
    "": _core.GuardPages.none,
    "0": _core.GuardPages.none,
    "1": _core.GuardPages.after,
    "after": _core.GuardPages.after,
    "before": _core.GuardPages.before,
}


@dataclasses.dataclass(frozen=True)
class Options:
    cache: bool = True
    fallback: bool = True
    freeze: bool = False
    passes: tuple[Callable[[Any], object], ...] = ()
    quantize: str | None = None
    quantize_except: tuple[str, ...] = ()
    single_op_fusion: bool = True
    # What `capture` makes of its `calibration`, by weight.
    corrections: MutableMapping[Any, Any] = dataclasses.field(default_factory=dict, compare=False)


def parse_options(given: Mapping[str, object] | None, mode: str | None = None) -> Options:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(_MODES)}")
    known = [field.name for field in dataclasses.fields(Options) if field.compare]
    checked: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name == "calibration":
            raise ValueError("option 'calibration' needs the whole program, so only spotweld.capture takes it")
        if name not in known:
            raise ValueError(f"unknown option {name!r}; Spotweld's options are {', '.join(known)}")
        if name == "passes":
            if not isinstance(value, list | tuple | None) or not all(map(callable, value or ())):
                raise ValueError(f"option 'passes' must be a list of functions that take a graph, not {value!r}")
            value = tuple(value or ())
        elif name == "quantize":
            if value not in (None, *WEIGHT_BITS):
                raise ValueError(f"option 'quantize' must be 'int8', 'int4' or None, not {value!r}")
        elif name == "quantize_except":
            if not isinstance(value, list | tuple) or not all(isinstance(pattern, str) for pattern in value):
                raise ValueError(f"option 'quantize_except' must be a list of names, such as ['head'], not {value!r}")
            value = tuple(value)
        elif not isinstance(value, bool):
            raise ValueError(f"option {name!r} must be True or False, not {value!r}")
        checked[name] = value
    if checked.get("quantize") and not checked.setdefault("freeze", True):
        raise ValueError("option 'quantize' freezes the weights, so it cannot go with freeze=False")
    return Options(**checked)


@dataclasses.dataclass(frozen=True)
class Environment:
    isa: str
    dump_folder: bytes
    dump_target: str
    guard_pages: _core.GuardPages
    check: bool = dataclasses.field(default=False, compare=False)  # It changes no program.


def read_environment() -> Environment:
    guard = os.environ.get("SPOTWELD_GUARD_PAGES", "")
    if guard not in _GUARD_PAGES:
        raise ValueError(f"SPOTWELD_GUARD_PAGES is {guard!r}, but must be 0, 1, after or before")
    check = os.environ.get("SPOTWELD_CHECK", "")
    if check not in ("", "0", "1"):
        raise ValueError(f"SPOTWELD_CHECK is {check!r}, but must be 0 or 1")
    isa = os.environ.get("SPOTWELD_TARGET", "")
    if isa:
        _core.describe_target(isa)  # Raises for one that is unknown, or that this machine lacks.
    if dump_target := os.environ.get("SPOTWELD_DUMP_TARGET", ""):
        _core.describe_gpu_target(dump_target)
    return Environment(
        isa=isa,
        dump_folder=os.fsencode(os.environ.get("SPOTWELD_DUMP", "")),
        dump_target=dump_target,
        guard_pages=_GUARD_PAGES[guard],
        check=check == "1",
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the compiler takes of both. python/bindings/options.cpp reads these attributes by name."""

    dump_folder: bytes
    dump_target: str
    single_op_fusion: bool = True
    cached: bool = False
    threads: int = 1
    on_step: Callable[[str], None] = progress.note_step
