"""From Dynamo's graph to a functional one, with AOTAutograd."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import CheckpointPolicy

from spotweld._torch.api.dynamo import hidden_from_dynamo, is_autocast_enabled
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.api.tensors import is_fake
from spotweld._torch.distributed.functional_collectives import keeping_collectives
from spotweld._torch.patches.autocast import (
    Autocasts,
    AutocastState,
    autocast_state,
    under_autocast,
    without_autocast,
)
from spotweld._torch.patches.checks import drop_repeated_checks
from spotweld._torch.patches.copies import guard_pads
from spotweld._torch.patches.draws import is_draw
from spotweld._torch.patches.modes import FakeMode, adopt
from spotweld._torch.patches.patching import Stage
from spotweld._torch.patches.table import patched
from spotweld._torch.tracing.retyped_views import keep_retyped_views
from spotweld._torch.tracing.saved_layouts import save_channels_last
from spotweld._torch.tracing.uncertain_copies import checking_copies


def _partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A draw is saved even inside a checkpoint, because drawing it again would take PyTorch's generator."""
    for node in joint.graph.nodes:
        if is_draw(node.target):
            for drawn in (node, *(user for user in node.users if user.target is operator.getitem)):
                drawn.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with keeping_collectives(joint) as parts:
        parts += min_cut_rematerialization_partition(joint, *args, **kwargs)
    forward, backward = parts
    drop_repeated_checks(backward)
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def _describe(module: torch.fx.GraphModule, argument_count: int) -> FunctionalGraph:
    meta = torch._guards.TracingContext.get().fw_metadata
    assert meta is not None
    guard_pads(module.graph)
    first_output = len(meta.tokens) + meta.num_mutated_inp_runtime_indices
    rearranged = len(module.graph.find_nodes(op="placeholder")) - len(meta.tokens) != argument_count
    kinds = [output.output_type.name for output in meta.output_info]
    values = [node.meta.get("val") for node in module.graph.nodes]
    return FunctionalGraph(
        module,
        weights=frozenset(meta.static_input_indices),
        input_views=frozenset(first_output + i for i, k in enumerate(kinds) if k in ("is_input", "alias_of_input")),
        rearranges_inputs=rearranged,
        writes_outside=meta.num_mutated_inp_runtime_indices > 0,
        needs_wrapper=bool(
            rearranged
            or first_output
            or meta.num_outputs_aliased
            or meta.num_intermediate_bases
            or meta.dynamic_outputs
            or meta.grad_enabled_mutation is not None
            or any(info.mutates_data or info.mutates_metadata for info in meta.input_info)
            or (torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in values))
            or is_autocast_enabled()
        ),
    )


def _has_subclass(module: torch.fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    return any(isinstance(value, torch.Tensor) and not is_fake(value) for value in values)


def _as_a_whole_graph() -> contextlib.AbstractContextManager[object]:
    """Under DistributedDataParallel, Dynamo hands over a graph in pieces, one for each bucket.

    AOTAutograd then expects the first call of a piece to be Dynamo's, on fake tensors. Dynamo makes that call only to
    back ends that it knows to use AOTAutograd, and runs the original piece for others.
    """
    torch._guards.TracingContext.get().ddp_optimizer_ctx = None
    return torch._guards.TracingContext.patch(fakify_first_call=False)


def _expect_resolved(module: torch.fx.GraphModule) -> list[int]:
    """The arguments of a backward graph that may be conjugated or negated lazily. The caller must resolve them."""
    positions = []
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if isinstance(traced := node.meta.get("val"), torch.Tensor):
            is_lazy = traced.is_conj() or traced.is_neg()
            positions += [position] * (is_lazy or node.name.startswith("tangents"))
            if is_lazy:
                node.meta["val"] = traced.resolve_conj().resolve_neg()
    return positions


def _boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd that it takes its arguments as a list."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def functionalize(
    module: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[[FunctionalGraph], Callable[..., Any]]
) -> tuple[Callable[..., Any], FunctionalGraph]:
    """Lowers Dynamo's graph with AOTAutograd. Returns what stands for the graph, and its forward part."""
    made: list[tuple[Callable[..., Any], FunctionalGraph]] = []
    autocasts = Autocasts()

    def for_inference(functional: torch.fx.GraphModule, _examples: object) -> Callable[..., Any]:
        graph = _describe(functional, len(examples))
        made.append((keep_retyped_views(functional, compiler(graph)), graph))
        return made[0][0]

    def forward(functional: torch.fx.GraphModule, _examples: object) -> Callable[..., Any]:
        # Weights that are being trained are not worth freezing.
        graph = dataclasses.replace(
            _describe(functional, len(examples)), weights=frozenset(), needs_wrapper=True, is_differentiated=True
        )
        compiled = keep_retyped_views(functional, compiler(graph))
        made.append((compiled, graph))
        autocasts.has_traced = True

        def boxed(arguments: list[Any]) -> Any:
            with without_autocast():
                return compiled(*arguments)

        return _boxed(boxed)

    @hidden_from_dynamo
    def backward(functional: torch.fx.GraphModule, _examples: object) -> Callable[..., Any]:
        lazy = _expect_resolved(functional)
        compiled: dict[AutocastState, Any] = {(): compiler(FunctionalGraph(functional))}

        @hidden_from_dynamo
        def boxed(arguments: list[Any]) -> Any:
            for position in lazy:
                if arguments[position] is not None:
                    arguments[position] = arguments[position].resolve_conj().resolve_neg()
            if (state := autocast_state()) not in compiled:
                with_casts = under_autocast(functional)
                compiled[state] = compiled[()] if with_casts is None else compiler(FunctionalGraph(with_casts))
            with without_autocast():
                return compiled[state].call_consuming(arguments)  # Saved tensors make room for gradients.

        return _boxed(boxed)

    adopt(torch._guards.TracingContext.get().fake_mode)  # Dynamo makes one for the back end.
    with patched(Stage.AOT, autocasts), _as_a_whole_graph(), checking_copies(module):
        wrapped = aot_module_simplified(
            module,
            examples,
            fw_compiler=forward,  # type: ignore[arg-type]
            bw_compiler=backward,  # type: ignore[arg-type]
            partition_fn=_partition,
            inference_compiler=for_inference,  # type: ignore[arg-type]
            keep_inference_input_mutations=True,
        )
    bare, graph = made[0]
    holds_tensors = any(True for _ in (*module.parameters(), *module.buffers()))
    tracks_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in examples)
    return wrapped if graph.needs_wrapper or holds_tensors or tracks_gradients or _has_subclass(module) else bare, graph


def functionalize_again(
    module: torch.fx.GraphModule, arguments: Sequence[Any], compiler: Callable[[FunctionalGraph], Callable[..., Any]]
) -> Callable[..., Any]:
    """As `functionalize`, once Dynamo has finished, for exactly these arguments and the memory that they share."""
    mode = FakeMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with patched(Stage.SHARING), torch._guards.tracing(torch._guards.TracingContext(mode)):
        fakes = [mode.from_tensor(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        return functionalize(module, fakes, compiler)[0]
