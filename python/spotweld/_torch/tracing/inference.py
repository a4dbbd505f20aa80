"""From Dynamo's graph to a functional one without AOTAutograd, which takes several times as long."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from spotweld._torch.api.compatibility import PatchError
from spotweld._torch.api.dynamo import is_autocast_enabled
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.api.operators import is_higher_order
from spotweld._torch.api.symints import Symbolic
from spotweld._torch.api.tensors import is_dense, is_fake
from spotweld._torch.tracing.tracer import Input, Tracer


def _is_static(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return is_fake(value) and not value._has_symbolic_sizes_strides
    return all(map(_is_static, value)) if isinstance(value, list | tuple) else not isinstance(value, Symbolic)


def _is_plain_inference(module: torch.fx.GraphModule, examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd would have nothing to add: no gradient, subclass, symbol or nested graph."""
    if is_autocast_enabled() or not all(isinstance(x, torch.Tensor) and is_dense(x) for x in examples):
        return False
    nodes = module.graph.nodes
    records = torch.is_grad_enabled() or any(node.target is torch._C._set_grad_enabled for node in nodes)
    if records and any(example.requires_grad for example in examples):
        return False
    return all(
        node.op not in ("get_attr", "call_module")
        and not is_higher_order(node.target)
        and _is_static(node.meta.get("example_value"))
        for node in nodes
    )


def _is_weight(node: torch.fx.Node, example: torch.Tensor) -> bool:
    marks = node.meta.get("tensor_dict", {})
    return isinstance(example, torch.nn.Parameter) or bool(marks.get("_dynamo_static_input_type"))


class _Interpreter(torch.fx.Interpreter):
    stack: str | None = None

    def run_node(self, node: torch.fx.Node) -> Any:
        self.stack = node.meta.get("stack_trace")
        return super().run_node(node)


def trace_inference(module: torch.fx.GraphModule, examples: Sequence[Any]) -> FunctionalGraph | None:
    """None if the graph needs AOTAutograd. That also covers one that fails, for which it has the error."""
    if not _is_plain_inference(module, examples):
        return None
    interpreter = _Interpreter(module, garbage_collect_values=False)
    interpreter.extra_traceback = False
    tracer = Tracer(lambda: interpreter.stack)

    def body() -> tuple[list[Input], list[Any]]:
        grad = torch.is_grad_enabled()
        inputs = [tracer.add_input(tracer.fake_of(example)) for example in examples]
        outputs = interpreter.run(*(input.traced for input in inputs))
        plain = isinstance(outputs, list | tuple) and not any(getattr(x, "requires_grad", True) for x in outputs)
        if not plain or tracer.lifted or torch.is_grad_enabled() != grad or is_autocast_enabled():
            raise Untraceable
        return inputs, list(outputs)

    try:
        with torch._guards.tracing(None):
            graph = tracer.trace(body)
    except PatchError:
        raise
    except Exception:
        return None
    if not all(_is_static(node.meta.get("val")) for node in graph.module.graph.nodes):
        return None
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    return dataclasses.replace(graph, weights=frozenset(k for k, pair in enumerate(inputs) if _is_weight(*pair)))
