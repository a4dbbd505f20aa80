"""Computes the tensors of a trace that follow from constants, for Python code that needs their values.

The constants are literals and small tensors of the Python state, such as a diffusion scheduler's tables.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._torch.api.operators import is_operator, mutates
from spotweld._torch.api.symints import Symbolic

aten = torch.ops.aten

MAX_ELEMENTS = 1 << 16  # Each call compares the state's tensors, which at this size takes some 20 microseconds.
_READS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def reads_data(op: Any) -> bool:
    return is_operator(op) and op is not aten.index.Tensor and any(tag in _READS_DATA for tag in op.tags)


def _is_repeatable(node: Node) -> bool:
    if node.op == "get_attr" or node.target is operator.getitem:
        return True
    op: Any = node.target
    is_pure = is_operator(op) and op.namespace in ("aten", "prims") and not mutates(op)
    return is_pure and torch.Tag.nondeterministic_seeded not in op.tags


def _is_constant(real: torch.Tensor) -> bool:
    is_plain = type(real) is torch.Tensor and real.is_cpu and real.layout == torch.strided
    return is_plain and not real.requires_grad and real.numel() <= MAX_ELEMENTS


class KnownValues:
    def __init__(self, lifted: Mapping[int, Any]) -> None:
        """`lifted` is the tracer's."""
        self.read: dict[int, torch.Tensor] = {}  # A copy of each tensor of the state that was needed, by its id.
        self._lifted = lifted
        self._values: dict[Node, Any] = {}

    def of(self, traced: Any) -> Any:
        """The same nest with real tensors, or NotImplemented."""
        recorder: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        items, structure = pytree.tree_flatten(traced)
        nodes = {}
        for k, item in enumerate(items):
            if type(item) is FunctionalTensor:
                slot = proxy_tensor.get_proxy_slot(item.from_functional(), recorder, None)
                if slot is None:
                    return NotImplemented
                nodes[k] = slot.proxy.node
            elif isinstance(item, torch.Tensor | Symbolic):
                return NotImplemented
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            if not self._compute(nodes.values(), recorder.root):
                return NotImplemented
            reals = [self._values[nodes[k]].clone() if k in nodes else item for k, item in enumerate(items)]
        return pytree.tree_unflatten(reals, structure)

    def _compute(self, wanted: Iterable[Node], root: torch.nn.Module) -> bool:
        state = {x.input.node: x.real for x in self._lifted.values()}
        needed, pending = set(), list(wanted)
        while pending:
            if (node := pending.pop()) in needed or node in self._values:
                continue
            if not (_is_constant(state[node]) if node in state else _is_repeatable(node)):
                return False
            needed.add(node)
            pending += node.all_input_nodes
        for node in sorted(needed):
            if node in state:
                real = state[node]
                self._values[node] = real.new_empty(0).set_(
                    real.untyped_storage().clone(), real.storage_offset(), real.shape, real.stride()
                )
                self.read[id(real)] = self._values[node]
            elif node.op == "get_attr":
                self._values[node] = getattr(root, str(node.target))
            else:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
                self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return True

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """For an operator whose result, or the size of that, depends on data. Or NotImplemented."""
        if (known := self.of((args, kwargs))) is NotImplemented:
            return NotImplemented
        with _disable_current_modes():
            result = op(*known[0], **known[1])
        return pytree.tree_map_only(torch.Tensor, aten.lift_fresh.default, result)
