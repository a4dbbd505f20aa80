"""Rewrites a training step's graph, so that it writes in place what the function stores in Python objects."""

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from spotweld._base.errors import UnsupportedError
from spotweld._capture.saving.draft import Draft, Used
from spotweld._capture.saving.merging import Merger, Unmergeable
from spotweld._capture.saving.results import common_result
from spotweld._compile.specializer import find_writes
from spotweld._torch.api.fakes import Fakes, compiling
from spotweld._torch.api.symints import expression
from spotweld._torch.api.tensors import storage_id

aten = torch.ops.aten
Stored = Sequence[tuple[Used, Node]]


def _take_writes(draft: Draft) -> dict[Node, Node]:
    """Removes them, and the outputs beyond the result. Returns the new value of each written input."""
    inputs, values = draft.inputs, {}
    draft.set_outputs(draft.outputs[: len(list(draft.result.leaves("")))])
    for write, position in find_writes(draft.module).items():
        values[inputs[position]] = write.args[1]
        draft.module.graph.erase_node(write)
    return values  # type: ignore[return-value]


def _check_unshared(draft: Draft, stored: Stored, values: dict[Node, Node]) -> None:
    """In Python, a later write to such a tensor would show in the other too."""
    owners = {storage_id(node.meta["val"]) for node in (*draft.inputs, *values.values())}
    for used, node in stored:
        if (storage := storage_id(node.meta["val"])) in owners:
            raise UnsupportedError(
                f"cannot save the program, because the tensor that it stores in {used.name!r} shares memory with "
                "another that it keeps. Store a clone."
            )
        owners.add(storage)


class Rewrite:
    def __init__(self, draft: Draft, stored: Stored) -> None:
        self._draft, self._graph = draft, draft.module.graph
        self._mode = draft.inputs[-1].meta["val"].fake_mode
        self._fakes = Fakes(self._mode)
        self._inputs = dict(
            zip((id(x.tensor) for x in draft.tensors), draft.inputs[draft.argument_count :], strict=True)
        )
        self._values = _take_writes(draft)
        self._store(draft, stored, self._values)

    def _store(self, draft: Draft, stored: Stored, values: dict[Node, Node]) -> None:
        """`values` is by the inputs of the graph that is rewritten, and a store overrides a write to the old tensor."""
        replaced = {self._input(used) for used, _ in stored}
        _check_unshared(draft, stored, {x: value for x, value in values.items() if x not in replaced})
        values.update((self._input(used), node) for used, node in stored)

    def _input(self, used: Used) -> Node:
        if id(tensor := used.tensor) not in self._inputs:
            with self._graph.inserting_after(self._draft.inputs[-1]), compiling():
                node = self._inputs[id(tensor)] = self._graph.placeholder(f"state{len(self._inputs)}")
                node.meta["val"] = self._fakes.make(tensor.dtype, tensor.shape, tensor.stride(), 0, 0, tensor.device)
            self._draft.tensors.append(used)
        return self._inputs[id(tensor)]

    def _call(self, target: Any, args: Any, kwargs: Any) -> Node:
        """A `target` that is a name reads that attribute."""
        with self._graph.inserting_before(self._graph.output_node()), compiling():
            if isinstance(target, str):
                node, value = self._graph.get_attr(target), getattr(self._draft.module, target)
                if isinstance(value, torch.Tensor):
                    node.meta["val"] = self._fakes.make(value.dtype, value.shape, value.stride(), 0, 0, value.device)
                return node
            node = self._graph.call_function(target, tuple(args), dict(kwargs))
            with self._mode.shape_env.suppress_guards() if self._mode.shape_env else contextlib.nullcontext():
                node.meta["val"] = self._fakes.run(target, *map_arg((args, kwargs), lambda x: x.meta["val"]))
        return node

    def begin_with(self, first: Draft, stored: Stored, blank: Container[int], flag: Used) -> bool:
        """Makes the first call compute as `first` does. Returns whether that takes the `flag`."""
        draft, count = self._draft, self._draft.argument_count
        if first.trace.settings != draft.trace.settings or len(
            list(common_result([first.result, draft.result]).leaves(""))
        ) != len(draft.outputs):
            raise _differs(first)
        inputs = dict(zip(first.inputs, [*draft.inputs[:count], *map(self._input, first.tensors)], strict=True))
        values = {inputs[written]: value for written, value in _take_writes(first).items()}
        self._store(first, stored, values)
        zeros = {node for key, node in self._inputs.items() if key in blank}
        try:
            merger = Merger(first.module.graph, draft.module, inputs, zeros, self._call, lambda: self._input(flag))
            draft.set_outputs([merger.merge(*pair) for pair in zip(first.outputs, draft.outputs, strict=True)])
            written = self._values | values
            self._values = {x: merger.merge(values.get(x), self._values.get(x, x), x) for x in written}
        except (Unmergeable, RecursionError, ValueError):
            raise _differs(first) from None
        draft.conditions += _in_terms_of(draft, first)
        if id(flag.tensor) not in self._inputs:
            return False
        self._values[self._input(flag)] = self._call(aten.ones_like.default, (self._input(flag),), {})
        draft.assumed.append(first.trace)
        return True

    def finish(self) -> None:
        for written, value in self._values.items():
            if value is not written:
                self._call(aten.copy_.default, (written, value), {})


def _in_terms_of(draft: Draft, other: Draft) -> list[Any]:
    """The other's conditions on sizes."""
    original = functools.partial(expression, original=True)
    own, its = draft.trace.sizes.roots, other.trace.sizes.roots
    renaming = {original(its[root]): original(own[root]) for root in its if isinstance(its[root], torch.SymInt)}
    return [x.xreplace(renaming) for x in other.conditions if x.free_symbols <= renaming.keys()]


def _differs(first: Draft) -> UnsupportedError:
    return UnsupportedError(
        f"cannot save the program, because its first call creates {first.trace.stored[-1]!r}, and differs too much "
        "from the later ones. Call it once first."
    )
