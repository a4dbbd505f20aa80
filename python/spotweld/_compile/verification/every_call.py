"""SPOTWELD_CHECK=1: compares each call with eager, and finds the first value that differs."""

import bisect
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from spotweld._base.errors import MismatchError
from spotweld._base.nests import leaves
from spotweld._base.silence import without_warnings
from spotweld._compile.verification import first_call
from spotweld._compile.verification.differences import Eager, Judge
from spotweld._importer.sites import Site, locate
from spotweld._runtime.watching import Run, with_copies
from spotweld._torch.api.operators import is_higher_order
from spotweld._torch.distributed.collective import collective_operator
from spotweld._torch.patches.draws import is_draw


def _is_unrepeatable(node: Node) -> bool:
    if node.op == "get_attr":
        region = getattr(node.graph.owning_module, str(node.target), None)
        return isinstance(region, GraphModule) and any(map(_is_unrepeatable, region.graph.nodes))
    if is_higher_order(node.target) and node.target.name() == "with_effects":  # type: ignore[union-attr]
        return True
    return is_draw(node.target) or node.target is collective_operator


class _Eager(Eager):
    """Leaves out the `skipped` nodes."""

    def __init__(self, module: GraphModule, skipped: set[Node], widens: bool) -> None:
        super().__init__(module, widens, keeps_values=True)
        self._skipped = skipped

    def run_node(self, n: Node) -> Any:
        return None if n in self._skipped else super().run_node(n)


class _Reference:
    """Every value of one call, by eager. It leaves the arguments alone."""

    def __init__(self, module: GraphModule, skipped: set[Node], arguments: Sequence[Any], written: set[int]) -> None:
        self.arguments = with_copies(arguments, written)
        self._module, self._skipped = module, skipped
        self.values = self._run(widens=False)

    def _run(self, widens: bool) -> dict[Node, Any]:
        eager = _Eager(self._module, self._skipped, widens)
        eager.run(*self.arguments, enable_io_processing=False)
        return eager.env

    @functools.cached_property
    def _exact(self) -> dict[Node, Any]:
        try:
            return self._run(widens=True)
        except Exception:  # Some operators have no float64, and some graphs depend on a dtype's bits.
            return {}

    def difference(self, node: Node, got: Any) -> str | None:
        if node in self._skipped or "empty" in str(node.target):
            return None
        return Judge().difference(got, self.values[node], lambda: self._exact.get(node))


class Checker:
    def __init__(self, module: GraphModule, writes: Mapping[Node, int], compile: Callable[[GraphModule], Run]) -> None:
        """`writes` are the graph's copies into its arguments, and `compile` gives an unchecked program."""
        self._module, self._writes, self._compile = module, writes, compile
        self._skipped = set(writes)
        for node in module.graph.nodes:
            if _is_unrepeatable(node) or not self._skipped.isdisjoint(node.all_input_nodes):
                self._skipped.add(node)

    def __call__(self, run: Run, *arguments: Any) -> list[Any]:
        try:
            with torch.no_grad():
                reference = _Reference(self._module, self._skipped, arguments, set(self._writes.values()))
        except Exception as error:
            run(*arguments)  # It should raise too.
            raise MismatchError(f"Spotweld gave a result where eager raises {type(error).__name__}: {error}") from error
        results = run(*arguments)
        outputs = leaves(self._module.graph.output_node().args)
        written = {write.args[0] for write in self._writes}
        pairs = [(f"result {k}", x, results[k]) for k, x in enumerate(outputs) if not self._shows(x, written)]
        pairs += [(f"the new value of input {k}", write.args[1], arguments[k]) for write, k in self._writes.items()]
        with torch.no_grad():
            for name, node, got in pairs:
                if isinstance(node, Node) and (difference := reference.difference(node, got)):
                    raise MismatchError(f"{name} differs from eager's: {difference}.{self._blame(node, reference)}")
        return results

    @staticmethod
    def _shows(node: Any, written: set[Any]) -> bool:
        """Whether it is a written argument or a view of one, which is compared as that argument."""
        while isinstance(node, Node) and node not in written and getattr(node.target, "is_view", False):
            node = node.args[0]
        return isinstance(node, Node) and node in written

    def _blame(self, wrong: Node, reference: _Reference) -> str:
        """Compiles ever shorter beginnings of what leads to `wrong`, so that they fuse much as the whole did."""
        needed = {wrong}
        for node in reversed(self._module.graph.nodes):
            needed.update(node.all_input_nodes if node in needed else ())
        nodes = [node for node in self._module.graph.nodes if node in needed and node.op != "placeholder"]

        @functools.cache
        def first_difference(count: int) -> tuple[Node, str] | None:
            later = set(nodes[count:])
            alive = [x for x in nodes[:count] if x is wrong or not later.isdisjoint(x.users)]
            alive = [x for x in alive if x.op == "call_function" and isinstance(reference.values[x], torch.Tensor)]
            try:
                with without_warnings(), first_call.skipped():
                    results = self._compile(self._part(nodes[:count], alive))(*reference.arguments)
            except Exception:  # The user's passes may expect the whole graph.
                return None
            found = ((node, reference.difference(node, got)) for node, got in zip(alive, results, strict=True))
            return next(((node, text) for node, text in found if text), None)

        if first_difference(len(nodes)) is None:
            return f"\nIt comes from {self._describe(wrong)}, and is right when compiled without the rest of the graph."
        count = bisect.bisect(range(len(nodes)), False, key=lambda count: first_difference(count) is not None)
        node, text = first_difference(count) or (wrong, "")
        return f"\nThe first value that differs comes from {self._describe(node)}: {text}."

    def _part(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> GraphModule:
        graph = torch.fx.Graph()
        copies: dict[Node, Node] = {}
        for node in (*self._module.graph.find_nodes(op="placeholder"), *nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in outputs])
        return GraphModule(self._module, graph)

    @staticmethod
    def _describe(node: Node) -> str:
        if node.target is operator.getitem:
            node = node.all_input_nodes[0]
        file, line = locate(node.meta.get("stack_trace"))
        return Site(node.target, node.args, node.kwargs).name + (f" at {file}:{line}" if file else "")
