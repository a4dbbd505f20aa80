"""Finds what a trace has changed in the Python state, and takes that back. Other threads' changes stay."""

import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from spotweld._base.locations import Author
from spotweld._calling.routes import Access
from spotweld._capture.state import contents
from spotweld._capture.state.contents import ALL_ITEMS, CLASS_DICT, is_constant, is_same
from spotweld._capture.state.execution import Execution
from spotweld._capture.state.places import ABSENT, Place, store
from spotweld._capture.state.search import Snapshot, State
from spotweld._torch.patches.patching import is_switch
from spotweld._torch.tracing import tracer

# Python and Dynamo leave these on the objects that they meet.
_MARKS = ("__slotnames__", "__warningregistry__", "__annotations__", "_dynamo_")


class Change(NamedTuple):
    place: Place  # Its value is the old one, or ABSENT.
    new: Any

    def write(self, value: Any) -> None:
        assert self.place.parent is not None
        store(self.place.parent.value, self.place.access, self.place.key, value)


def holds_traced(state: State, value: Any) -> bool:
    """Whether it is traced, or a new object that leads to something traced."""
    seen, stack = dict[int, Any](), [value]
    while stack:
        item = stack.pop()
        if tracer.is_traced(item):
            return True
        if is_constant(item) or id(item) in seen or id(item) in state.snapshots:
            continue
        seen[id(item)] = item
        if type(item) is types.FunctionType:
            stack += item.__closure__ or ()
        elif type(item) in (set, frozenset):
            stack += item
        elif not isinstance(item, type | types.ModuleType):
            kind = state.kind_of(item)
            stack += [*contents.items_of(item, kind).values(), *contents.fields_of(item, kind).values()]
    return False


def _differences(snapshot: Snapshot) -> Iterator[Change]:
    place, before = snapshot.place, snapshot.items
    now = contents.items_of(place.value, snapshot.kind)
    if snapshot.kind.is_sequence and len(now) != len(before):
        yield Change(place.child(Access.CALL, ALL_ITEMS, list(before.values())), list(now.values()))
    else:
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if old is new or is_same(old, new):
                continue
            if is_switch(old) or (place.is_namespace and str(key).startswith(_MARKS)):
                before.pop(key) if new is ABSENT else before.update({key: new})
            else:
                is_in_class = place.parent is not None and place.key is CLASS_DICT
                owner = place.parent.child(Access.ATTRIBUTE, key, old) if place.parent and is_in_class else None
                yield Change(owner or snapshot.item(key), new)
    if snapshot.fields:
        fields = contents.fields_of(place.value, snapshot.kind)
        for key, old in snapshot.fields.items():
            can_write = getattr(key, "write", True) is not None
            if key in fields and can_write and not is_same(old, fields[key]):
                yield Change(snapshot.field(key), fields[key])


def _is_a_cache(snapshot: Snapshot, change: Change) -> bool:
    """Whether a library has only added to its own variables. PyTorch's and Python's may change in any way."""
    old, new = change.place.value, change.new
    if change.place.key is contents.RANDOM_STATE or snapshot.author is Author.USER:
        return False
    grew = type(old) is frozenset and old < new
    is_filled = (old is ABSENT or old is None) and type(new) is not bool  # A flag may make later calls differ.
    return snapshot.author is not Author.LIBRARY or is_filled or grew


def _ignore(snapshot: Snapshot, change: Change) -> None:
    """No guard will look at it."""
    snapshot.is_volatile = True
    snapshot.followed_items.discard(change.place.key)
    snapshot.followed_fields.discard(change.place.key)


def undo(state: State, execution: Execution) -> list[Change]:
    """Returns the changes that a call of the function makes."""
    changes = []
    for snapshot in list(state.snapshots.values()):
        own = []
        for change in _differences(snapshot):
            is_traced = holds_traced(state, change.new)
            if _is_a_cache(snapshot, change) and not isinstance(change.place.value, torch.Tensor):
                _ignore(snapshot, change)
                if is_traced:
                    change.write(change.place.value)
            elif is_traced or execution.may_have_made(snapshot, change.place):
                own.append(change)
        for change in own:
            if not execution.had_company:
                change.write(change.place.value)
            elif change.place.key is not contents.RANDOM_STATE:  # Rewinding would repeat another thread's numbers.
                change.write(_restored(state, change))
        if snapshot.kind.is_dict and any(change.new is ABSENT for change in own):
            _restore_order(snapshot)
        changes += own
    for cache, misses in state.caches:
        if cache.cache_info().misses != misses and any(holds_traced(state, x) for x in gc.get_referents(cache)):
            cache.cache_clear()
    for place, _ in changes:  # The trace holds only where they have their old values.
        if place.parent is not None and place.access is Access.ITEM:
            state.follow_item(state.snapshots[id(place.parent.value)], place.key)
    return changes


def _restored(state: State, change: Change) -> Any:
    """The old value, but with what another thread may have appended to a list beside the traced items."""
    old = change.place.value
    if change.place.key is not ALL_ITEMS or not holds_traced(state, change.new):
        return old
    kept = [item for item in change.new if not holds_traced(state, item)]
    return kept if len(kept) >= len(old) and all(map(is_same, old, kept)) else old


def _restore_order(snapshot: Snapshot) -> None:
    owner = snapshot.place.value
    if snapshot.place.key is not CLASS_DICT:
        for key in snapshot.items:
            if (value := dict.get(owner, key, ABSENT)) is not ABSENT:
                store(owner, Access.ITEM, key, ABSENT)
                store(owner, Access.ITEM, key, value)


def forget_patches(state: State) -> None:
    """Once the trace has ended: it ran with some of PyTorch's and Python's variables replaced, and fx wraps others."""
    for snapshot in state.snapshots.values():
        for key in snapshot.followed_items if snapshot.place.is_namespace else ():
            old, now = snapshot.items.get(key), snapshot.place.value.get(key, ABSENT)
            was_wrapped = type(old) is types.FunctionType and getattr(old, "__wrapped__", None) is now
            if was_wrapped or is_switch(old) or snapshot.author > Author.LIBRARY:
                snapshot.items.pop(key, None) if now is ABSENT else snapshot.items.update({key: now})


def redo(changes: Sequence[Change], again: bool) -> None:
    """Makes the changes `again`, or else takes them back."""
    for change in changes:
        change.write(change.new if again else change.place.value)
