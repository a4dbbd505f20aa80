"""What a function's bytecode may do to the Python state, by name."""

import dataclasses
import dis
import re
import types
import weakref
from collections.abc import Sequence

_FILLERS = frozenset(("CACHE", "EXTENDED_ARG", "NOP", "RESUME", "PUSH_NULL", "PRECALL", "KW_NAMES"))
_GLOBALS = frozenset(("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"))
_BY_STRING = frozenset(("getattr", "hasattr", "setattr", "delattr"))
_ALL_ATTRIBUTES = frozenset(
    ("vars", "dir", "attrgetter", "methodcaller", "__dict__", "__getattribute__", "__setattr__", "__reduce_ex__")
)
_ALL_GLOBALS = frozenset(("globals", "eval", "exec"))
# The instructions of `(a.b, "name")` or `(a.b, "name", default)`. The next is the call.
_CONSTANT_NAME = re.compile(r"(LOAD_(?:FAST\w*|GLOBAL|DEREF|NAME) (?:LOAD_ATTR )*)LOAD_CONST (LOAD_\w+ )?CALL")
_MESSAGES = frozenset(("print", "warn", "warning", "warning_once", "info", "debug", "_assert", "_check"))
IDENTIFIER = re.compile(r"[^\W\d]\w*")


@dataclasses.dataclass
class Uses:
    variables: set[str] = dataclasses.field(default_factory=set)  # Globals and builtins.
    imports: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    methods: set[str] = dataclasses.field(default_factory=set)  # Attributes that are only called.
    stores: set[str] = dataclasses.field(default_factory=set)  # Attributes and variables that it assigns or deletes.
    keys: set[tuple[str, str]] = dataclasses.field(default_factory=set)  # As in `name["key"]`.
    wholes: set[str] = dataclasses.field(default_factory=set)  # Names whose values it uses in any other way.
    bare: set[str] = dataclasses.field(default_factory=set)  # Those of the wholes that no attribute follows.
    strings: set[str] = dataclasses.field(default_factory=set)  # The identifiers in its string constants.
    reflects: bool = False  # It may use attributes whose names it computes.
    reflects_globals: bool = False
    changes_items: bool = False  # By a subscript or an augmented assignment.
    tests_bool_identity: bool = False  # As in `x is True`.

    @property
    def names(self) -> set[str]:
        return self.wholes | {name for name, _ in self.keys}


_known: weakref.WeakKeyDictionary[types.CodeType, Uses] = weakref.WeakKeyDictionary()


def uses_of(code: types.CodeType) -> Uses:
    if (uses := _known.get(code)) is None:
        uses = _known[code] = _analyse(code)
    return uses


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname not in _FILLERS]


def _analyse(code: types.CodeType) -> Uses:
    uses, instructions = Uses(), _instructions(code)
    for k, x in enumerate(instructions):
        if x.opcode in dis.hasname or x.opcode in dis.hasfree:
            _note_name(uses, x, instructions[k + 1 : k + 9])
        elif x.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE") or x.opname.startswith("INPLACE_"):
            uses.changes_items = True
        elif x.opname == "BINARY_OP":
            uses.changes_items |= x.argrepr.endswith("=")
        elif x.opname == "MATCH_CLASS":
            uses.reflects = True
        elif x.opname == "IS_OP":
            uses.tests_bool_identity |= type(instructions[k - 1].argval) is bool
    for constant in code.co_consts:
        for text in constant if isinstance(constant, tuple | frozenset) else (constant,):
            if isinstance(text, str) and ("{" in text or " " not in text):  # A format string, and no prose.
                uses.strings.update(IDENTIFIER.findall(text))
    uses.reflects |= bool(uses.strings & _ALL_ATTRIBUTES) or ("format" in uses.methods and _formats_attributes(code))
    return uses


def _formats_attributes(code: types.CodeType) -> bool:
    return any(isinstance(text, str) and re.search(r"\{\w*\.", text) for text in code.co_consts)


def _note_name(uses: Uses, x: dis.Instruction, following: Sequence[dis.Instruction]) -> None:
    name = x.argval
    if x.opname == "IMPORT_NAME":
        uses.imports.add(name)
        return
    is_method = x.opname == "LOAD_METHOD" or (x.opname == "LOAD_ATTR" and "self" in x.argrepr.replace(name, ""))
    if x.opname in _GLOBALS:
        uses.variables.add(name)
    elif x.opcode in dis.hasname:
        (uses.methods if is_method else uses.attributes).add(name)
    if x.opname.startswith(("STORE_", "DELETE_")):
        uses.stores.add(name)
    elif (key := _constant_key(following)) is not None:
        uses.keys.add((name, key))
        uses.attributes.update([key] if name == "__dict__" else [])
    elif x.opname not in ("MAKE_CELL", "LOAD_CLOSURE"):
        uses.wholes.add(name)
        uses.bare.update(() if following and following[0].opname.endswith(("_ATTR", "_METHOD")) else (name,))
        uses.reflects |= name in _ALL_ATTRIBUTES
        uses.reflects_globals |= name in _ALL_GLOBALS and x.opname in _GLOBALS
        if name in _BY_STRING:
            _note_attribute_by_string(uses, name, following)


def _constant_key(following: Sequence[dis.Instruction]) -> str | None:
    """Of the subscript `["key"]`, if that is what follows."""
    if len(following) < 2 or following[0].opname != "LOAD_CONST" or not isinstance(following[0].argval, str):
        return None
    is_subscript = following[1].opname.endswith("_SUBSCR") or following[1].argrepr == "[]"
    return following[0].argval if is_subscript and not any(x.is_jump_target for x in following[:2]) else None


def _note_attribute_by_string(uses: Uses, function: str, following: Sequence[dis.Instruction]) -> None:
    match = _CONSTANT_NAME.match(" ".join(x.opname for x in following))
    if match is None or not isinstance(name := following[match[1].count(" ")].argval, str):
        uses.reflects = True
        return
    uses.attributes.add(name)
    uses.wholes.add(name)
    uses.stores.update([name] if function in ("setattr", "delattr") else [])


def is_making_a_message(frame: types.FrameType) -> bool:
    """Whether the frame is within a statement that only prints, logs, asserts or raises."""
    instructions = _instructions(frame.f_code)
    here = max(k for k, x in enumerate(instructions) if x.offset <= frame.f_lasti)

    def ends_statement(x: dis.Instruction) -> bool:
        return x.opname.startswith(("STORE_", "POP_", "RETURN_", "RAISE_", "YIELD_", "FOR_")) or "JUMP" in x.opname

    end = next((x for x in instructions[here:] if ends_statement(x)), instructions[-1])
    start = max((k + 1 for k, x in enumerate(instructions[:here]) if ends_statement(x)), default=0)
    names = [x.argval for x in instructions[start:here] if x.opcode in dis.hasname]
    return end.opname == "RAISE_VARARGS" or (end.opname == "POP_TOP" and not _MESSAGES.isdisjoint(names[:2]))


def is_bound_to_raise(frame: types.FrameType) -> bool:
    """Whether every path from where the frame is ends in a `raise`, as while it words a failed assertion."""
    instructions = _instructions(frame.f_code)
    positions = {x.offset: k for k, x in enumerate(instructions)}
    pending, seen = [max(k for offset, k in positions.items() if offset <= frame.f_lasti)], set()
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        if position == len(instructions) or (x := instructions[position]).opname.startswith(("RETURN_", "YIELD_")):
            return False
        if x.opcode in dis.hasjrel or x.opcode in dis.hasjabs:
            pending.append(min(k for offset, k in positions.items() if offset >= x.argval))
        if x.opname not in ("RAISE_VARARGS", "RERAISE") and ("JUMP" not in x.opname or "_IF_" in x.opname):
            pending.append(position + 1)
    return True
