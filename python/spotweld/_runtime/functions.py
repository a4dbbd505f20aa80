"""The functions that loaded programs call for their custom operators. python/bindings/loaded_functions.cpp uses it."""

from collections.abc import Callable, Sequence
from typing import Any

from spotweld._base.nests import leaves

_registered: dict[str, Callable[..., Any]] = {}


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"register_function takes a name, such as 'library::operator', not a {type(name).__name__}")
    if "::" not in name:
        raise ValueError(f"an operator's name has the form 'library::operator', but this is {name!r}")


def register(name: str, function: Callable[..., Any]) -> None:
    if not callable(function):
        raise TypeError(f"register_function takes a function, not a {type(function).__name__}")
    _registered[name] = function


def is_registered(name: str) -> bool:
    return name in _registered


def _as_array(result: Any) -> Any:
    if hasattr(result, "detach"):
        return result.detach().resolve_conj().resolve_neg()
    return result.__array__() if hasattr(result, "__array__") else result  # NumPy's reductions give scalars.


def call(name: str, arguments: Sequence[Any], count: int) -> list[Any]:
    """Its `count` flat results."""
    made = _registered[name](*arguments)
    results = [] if made is None else leaves(made)
    if len(results) != count:
        raise RuntimeError(f"the function {name!r} gave {len(results)} results, but the operator has {count}")
    return [*map(_as_array, results)]
