"""What a saved program does in place of changing Python objects, which it does not have.

A gradient or an optimiser's state that a call stores becomes state of the file, written in place. Any other change must
make no difference to what any variant of any entry computes.
"""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from spotweld._base.errors import UnsupportedError
from spotweld._base.nests import leaves
from spotweld._capture.dynamic_shapes import Hints
from spotweld._capture.saving.draft import Draft, Used
from spotweld._capture.saving.rewriting import Rewrite
from spotweld._capture.saving.source import Source
from spotweld._capture.state.places import store
from spotweld._capture.trace import Store, Trace


def _place_of(change: Store) -> tuple[int, Any]:
    key = change.path.steps[-1][1]
    return id(change.path.owner(())), id(key) if isinstance(key, torch.Tensor) else key


def _present(change: Store) -> list[torch.Tensor] | None:
    """The tensors that it replaces, unless it leaves something of another form than it finds."""
    found = change.tree.flatten(change.path.get())
    return found if found is not None and all(isinstance(x, torch.Tensor) for x in found) else None


def _values(trace: Trace, outputs: Sequence[Any]) -> Iterator[tuple[Store, list[Any]]]:
    """Each change, with the outputs that it stores."""
    remaining = iter(outputs[len(list(trace.result.leaves(""))) :])
    for change in trace.changes:
        yield change, [next(remaining) for _ in change.tree.leaves("")]


def _stored(draft: Draft) -> list[tuple[Used, Any]]:
    stored = []
    for change, nodes in _values(draft.trace, draft.outputs):
        if nodes:
            names = [name for name, _ in change.tree.leaves(change.name)]
            for name, tensor, node in zip(names, _present(change) or (), nodes, strict=True):
                stored.append((Used(name, change.path, tensor), node))
    return stored


def _refuse(names: Sequence[str], whose: str = "it") -> UnsupportedError:
    return UnsupportedError(
        f"cannot save the program, because it sets {names[0]!r} in Python, after which {whose} computes "
        "something else. Call it once first, or keep that in a tensor."
    )


class _Traced(NamedTuple):
    source: Source
    hints: Hints
    first: Trace
    later: Trace  # For the Python state that `first` leaves.
    lasting: list[Store]  # The changes that leave that state in another form.


class Effects:
    """For all the entries of one file."""

    def __init__(self, read: Container[int]) -> None:
        """`read` has the ids of the tensors that the entries are known to read."""
        self.blank: set[int] = set()  # The ids of new tensors that stand for zeros. Their memory is never touched.
        self._read = read
        self._created: dict[Any, torch.Tensor] = {}
        self._flags: dict[frozenset[int], Used | None] = {}  # By the new state whose first step they mark.
        self._dropped: dict[int, Used] = {}
        self._traced: dict[int, _Traced] = {}  # By the id of the draft's trace.

    def _new(self, key: Any, like: torch.Tensor) -> torch.Tensor:
        if key not in self._created:
            shape, strides = [*map(int, like.shape)], [*map(int, like.stride())]
            self._created[key] = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            self.blank.add(id(self._created[key]))
        return self._created[key]

    @contextlib.contextmanager
    def _after(self, trace: Trace, lasting: Sequence[Store]) -> Iterator[None]:
        """Meanwhile, the Python state has the form that the changes give it."""
        outputs, chosen = leaves(trace.module.graph.output_node().args), set(map(id, lasting))
        pending = []
        for change, nodes in _values(trace, outputs):
            if id(change) in chosen:
                new = [self._new((_place_of(change), k), node.meta["val"]) for k, node in enumerate(nodes)]
                pending.append(
                    (change.path.owner(()), change.path.steps[-1], change.path.get(), change.tree.build(new))
                )
        with contextlib.ExitStack() as stack:
            for owner, step, old, value in pending:
                store(owner, *step, value)
                stack.callback(store, owner, *step, old)
            yield

    def draft(self, source: Source, hints: Hints, trace: Trace) -> Draft:
        _check_storable(trace)
        if (trace.argument_names, trace.settings) != (source.general.argument_names, source.general.settings):
            raise UnsupportedError(
                "cannot save the program, because it steps an optimiser, or needs a float argument as a plain number, "
                "for only some of its sizes"
            )
        first = Draft.of(source, hints, trace)
        lasting = [change for change in trace.changes if _present(change) is None]
        if not trace.stored:
            if trace.effects and (trace.sequel is None or not trace.computes_like(trace.sequel)):
                raise _refuse(trace.effects)
            draft = first
        elif not lasting:
            draft = self._rewrite(first, None, lasting)
        else:
            with self._after(trace, lasting):
                later = source.trace(hints)
                _check_storable(later)
                if restless := [change.name for change in later.changes if _present(change) is None]:
                    raise _refuse(restless)
                draft = self._rewrite(Draft.of(source, hints, later), first, lasting)
        self._traced[id(draft.trace)] = _Traced(source, hints, trace, draft.trace, lasting)
        return draft

    def _rewrite(self, draft: Draft, first: Draft | None, lasting: Sequence[Store]) -> Draft:
        """A step's gradients are left out, unless something reads them."""
        drafts = [draft] if first is None else [draft, first]
        read = {id(used.tensor) for each in drafts for used in each.tensors}
        steps = any(isinstance(used.tensor, torch.nn.Parameter) for used in draft.written()) or draft.trace.settings

        def kept(each: Draft) -> Iterator[tuple[Used, Any]]:
            for used, node in _stored(each):
                is_gradient = used.path is not None and used.path.steps[-1][1] == "grad"
                if steps and is_gradient and id(used.tensor) not in read and id(used.tensor) not in self._read:
                    self._dropped[id(used.tensor)] = used
                else:
                    yield used, node

        rewrite = Rewrite(draft, list(kept(draft)))
        if first is not None:
            stored = list(kept(first))
            created = frozenset(id(used.tensor) for used, _ in stored) & self.blank
            key: Any = created or frozenset(map(_place_of, lasting))
            flag = self._new(key, torch.empty((), dtype=torch.bool, device=draft.tensors[0].tensor.device))
            used = Used("has_stepped", None, flag)
            needed = used if rewrite.begin_with(first, stored, self.blank, used) else None
            if created and (self._flags.setdefault(created, needed) is None) != (needed is None):
                raise _refuse(first.trace.stored, "another entry or size")
        rewrite.finish()
        return draft

    def check(self, drafts: Sequence[Draft]) -> None:
        """That no variant's changes matter to another."""
        for used in (used for draft in drafts for used in draft.tensors if id(used.tensor) in self._dropped):
            raise UnsupportedError(
                f"cannot save the program, because it replaces {used.name!r} for some sizes and reads it for others"
            )
        traced = [self._traced[id(draft.trace)] for draft in drafts]
        places = [frozenset(map(_place_of, each.lasting)) for each in traced]
        for changed, cause in dict(zip(places, traced, strict=True)).items():
            with self._after(cause.first, cause.lasting):
                for own, other in zip(places, traced, strict=True):
                    if changed and own != changed and not other.source.fits(other.first):
                        again = other.source.trace(other.hints)
                        if not again.computes_like(other.first) and not again.computes_like(other.later):
                            names = [change.name for change in cause.lasting]
                            raise _refuse(names, f"the entry {other.source.name!r}")


def _check_storable(trace: Trace) -> None:
    if patterns := trace.specializer.collectives():
        raise UnsupportedError(
            f"cannot save the program, because it has collectives ({', '.join(patterns)}), "
            "and a saved one has no process group"
        )
    if names := [change.name for change in trace.changes if change.name in trace.stored and not change.is_training]:
        raise UnsupportedError(
            f"cannot save the program, because it assigns to {', '.join(map(repr, names))} in Python. "
            "Update the tensor in place, or return it."
        )
