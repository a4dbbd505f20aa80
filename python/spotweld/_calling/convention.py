"""A program's Python calling convention as JSON, for a saved file. Reading it needs no PyTorch and no pickle."""

import collections
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import sys
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

from spotweld._base.errors import UnsupportedError
from spotweld._calling.required_layouts import Addressed
from spotweld._calling.trees import MAX_DEPTH, Kind, Style, Tree, constant, named_tuple, record, sequence

_NUMBERS = {cls.__name__: cls for cls in (bool, int, float)}
_SEQUENCES = {cls.__name__: cls for cls in (tuple, list)}
_KINDS = {kind.name.lower(): kind for kind in inspect._ParameterKind}
_OMITTED = object()  # Stands for a default that has no form in JSON.


class Convention(NamedTuple):
    signature: inspect.Signature
    parameters: Sequence[Tree]
    result: Tree
    addressed: Sequence[Addressed]


class Record(dict[str, Any]):
    """Stands for a result whose class is not at hand. Its fields are keys and attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class _NoForm(Exception):
    pass


def _class_name(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _write_value(value: Any) -> Any:
    cls = type(value)
    if value is None or cls in (bool, int, str):
        return value
    if cls is float:
        return {"float": value.hex()}
    if cls in (tuple, list):
        return {cls.__name__: [_write_value(item) for item in value]}
    if cls.__module__ == "torch" and cls.__name__ in ("dtype", "device", "layout", "memory_format"):
        return {"device" if cls.__name__ == "device" else "torch": str(value).removeprefix("torch.")}
    if isinstance(value, enum.Enum):
        return {"enum": [*_class_name(cls), value.name]}
    if isinstance(value, type):
        return {"class": _class_name(value)}
    raise _NoForm(f"a {cls.__name__}")


def _write_tree(tree: Tree, name: str) -> dict[str, Any]:
    if tree.is_array:
        return _write_tree(tree.children[0], name)
    written: dict[str, Any] = {"kind": tree.kind.name.lower()}
    try:
        if tree.kind is Kind.NUMBER:
            written["type"] = tree.types[0].__name__
        if tree.kind is Kind.CONSTANT or tree.value is not None:
            written["value"] = _write_value(tree.value)
        if tree.keys:
            written["keys"] = [_write_value(key) for key in tree.keys]
    except _NoForm as error:
        raise UnsupportedError(f"cannot save the program, because {name} holds {error}, which a file cannot") from None
    if tree.kind is Kind.OTHER:
        cls = ["torch", "Tensor"] if tree.family == "sparse" else _class_name(tree.types[0])
        written |= {"class": cls, "style": tree.style.value, "family": tree.family}
    if tree.kind not in (Kind.TENSOR, Kind.NUMBER, Kind.CONSTANT):
        written["children"] = list(map(_write_tree, tree.children, tree.child_names(name)))
    return written


def _write_parameter(parameter: Parameter, tree: Tree) -> dict[str, Any]:
    written: dict[str, Any] = {"name": parameter.name, "kind": parameter.kind.name.lower()}
    if parameter.default is not Parameter.empty:
        try:
            written["default"] = _write_value(parameter.default)
        except _NoForm:
            written["default"] = {"omitted": True}
            if tree.kind is Kind.CONSTANT and tree.value is parameter.default:
                return written | {"tree": {"kind": "constant", "value": written["default"]}}
    return written | {"tree": _write_tree(tree, parameter.name)}


def write(convention: Convention) -> str:
    parameters = map(_write_parameter, convention.signature.parameters.values(), convention.parameters)
    written = {"parameters": list(parameters), "result": _write_tree(convention.result, "result")}
    return json.dumps(written | {"addressed": [x._asdict() for x in convention.addressed]})


def _find(module: str, *names: str) -> Any:
    """None if it is not at hand. Only a process that has PyTorch imports anything, because the module may need it."""
    if module not in sys.modules and sys.modules.get("torch") and module.isascii() and "__main__" not in module:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found = sys.modules.get(module)
    for name in ".".join(names).split("."):
        found = getattr(found, name, None)
    return found


def _read_value(written: Any) -> Any:
    if not isinstance(written, dict):
        return written
    ((tag, content),) = written.items()
    if tag == "float":
        return float.fromhex(content)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(_read_value, content))
    if tag in ("torch", "device"):
        torch = sys.modules.get("torch")
        return content if torch is None else torch.device(content) if tag == "device" else getattr(torch, content)
    if tag in ("enum", "class"):
        found = _find(*content)
        return content[-1] if found is None else found
    return {"omitted": _OMITTED}[tag]


def _stand_in(written: dict[str, Any], keys: tuple[Any, ...], children: tuple[Tree, ...]) -> Tree:
    """For a class that is not at hand: any object with the same fields will do."""
    style = Style(written["style"])

    def split(value: Any) -> list[Any] | None:
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if style is Style.POSITIONS:
                return list(value)
            if written["family"] == "mapping" and set(value) != set(keys):
                return None
            return [value[key] if isinstance(value, Mapping) else getattr(value, key) for key in keys]
        return None

    make: Any = tuple if style is Style.POSITIONS else lambda items: Record(zip(keys, items, strict=True))
    if written["family"] == "named tuple":
        make = collections.namedtuple(written["class"][1].rpartition(".")[2], keys, rename=True)._make  # type: ignore[attr-defined]
    return Tree(Kind.OTHER, (), children, style, keys, split=split, make=make)


def _read_other(written: dict[str, Any], keys: tuple[Any, ...], children: tuple[Tree, ...]) -> Tree:
    cls, family = _find(*written["class"]), written["family"]
    if isinstance(cls, type):
        if family == "sequence":
            return sequence(cls, children)
        if family == "named tuple" and getattr(cls, "_fields", None) == keys:
            return named_tuple(cls, children)
        if family == "record":
            return record(cls, keys, children)
        if family == "sparse":
            from spotweld._calling import containers

            return containers.sparse_matrix(_read_value(written["value"]), children)
        if family == "registered" and sys.modules.get("torch"):
            from spotweld._calling import containers
            from spotweld._torch.api import pytrees

            if pytrees.registered_container(cls) is not None:
                return containers.registered(cls, _read_value(written.get("value")), keys or None, children)
    return _stand_in(written, keys, children)


def _read_tree(written: dict[str, Any], depth: int = 0) -> Tree:
    if depth > MAX_DEPTH:
        raise ValueError("it nests too deep")
    kind = Kind[written["kind"].upper()]
    children = tuple(_read_tree(child, depth + 1) for child in written.get("children", ()))
    keys = tuple(map(_read_value, written.get("keys", ())))
    if len(keys) != len(children) and (keys or kind is Kind.DICT):
        raise ValueError("it has not one key for each child")
    if kind is Kind.CONSTANT:
        return dataclasses.replace(constant(_read_value(written["value"])), by_identity=False)
    if kind is Kind.NUMBER:
        return Tree(kind, (_NUMBERS[written["type"]],), value=_read_value(written.get("value")))
    if kind is Kind.DICT:
        return Tree(kind, (dict,), children, Style.KEYS, keys, ordered=False)
    if kind is Kind.OTHER:
        return _read_other(written, keys, children)
    return Tree(kind) if kind is Kind.TENSOR else sequence(_SEQUENCES[written["kind"]], children)


def _read_addressed(written: dict[str, Any]) -> list[Addressed]:
    return [Addressed(x["position"], x["offset"]) for x in written.get("addressed", ())]


def read(text: str) -> Convention:
    """Raises ValueError for text that `write` did not make."""
    try:
        written = json.loads(text)
        parameters = [
            Parameter(
                p["name"], _KINDS[p["kind"]], default=_read_value(p["default"]) if "default" in p else Parameter.empty
            )
            for p in written["parameters"]
        ]
        trees = [_read_tree(p["tree"]) for p in written["parameters"]]
        return Convention(inspect.Signature(parameters), trees, _read_tree(written["result"]), _read_addressed(written))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the file's Python calling convention is damaged ({error!r})") from None
