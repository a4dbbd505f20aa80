"""Records what a function does at the dispatcher, as a functional graph.

From the top, an operator passes autograd, the lifting of real tensors, PyTorch's functionalisation, `make_fx`'s
recording and fake tensors. Nothing reaches a real tensor's memory.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import is_accessor_node
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode_temporarily

from spotweld._base.limits import check_operator_count
from spotweld._torch.api.fakes import Untraceable, make_fake
from spotweld._torch.api.functional_graph import FunctionalGraph
from spotweld._torch.api.operators import is_higher_order, is_operator
from spotweld._torch.api.symints import Symbolic
from spotweld._torch.api.tensors import is_dense, storage_id
from spotweld._torch.patches.checks import is_unused_check
from spotweld._torch.patches.draws import Draws
from spotweld._torch.patches.modes import FakeMode, FunctionalMode
from spotweld._torch.patches.view_writes import note_made
from spotweld._torch.tracing.environment import tracing
from spotweld._torch.tracing.known_values import KnownValues
from spotweld._torch.tracing.lifting import Lifting
from spotweld._torch.tracing.shape_environment import ShapeEnvironment

aten = torch.ops.aten
# Forward-mode gradients and sparse tensors ask these. The trace has the answer, and guards on any sizes behind it.
_SHAPE_QUESTIONS = (aten.is_same_size.default, aten._has_same_storage_numel.default, aten.is_coalesced.default)


@dataclasses.dataclass(eq=False)
class Input:
    node: torch.fx.Node
    fake: Any
    traced: Any  # What the function computes with.

    @property
    def is_written(self) -> bool:
        untyped: Any = torch  # Its stubs lack this.
        return bool(untyped._functionalize_has_data_mutation(self.traced.elem))


@dataclasses.dataclass(frozen=True)
class Lifted:
    """A real tensor that the function used, and what autograd may change of it above the tracer."""

    real: torch.Tensor
    input: Input
    version: int | None
    required_grad: bool

    def restore(self) -> None:
        if self.real.requires_grad and not self.required_grad:
            self.real.detach_()
        if self.version is not None and self.real._version != self.version:
            torch._C._autograd._unsafe_set_version_counter((self.real,), (self.version,))


def is_traced(value: object) -> bool:
    """Whether it has a meaning only inside a trace."""
    return isinstance(value, FunctionalTensor | fake_tensor.FakeTensor | Symbolic)


def _is_removable(node: torch.fx.Node) -> bool:
    if node.users or node.op in ("placeholder", "output"):
        return False
    if is_operator(node.target) and node.meta.get("val") is None and node.target not in _SHAPE_QUESTIONS:
        return False  # It is there to raise.
    is_kept = not is_accessor_node(node) and (node.is_impure() or is_unused_check(node))
    return not is_higher_order(node.target) and not is_kept


class Tracer:
    """For one trace. `stack` tells where the program is, in the form of a traceback."""

    def __init__(self, stack: Callable[[], str | None], reads_constants: bool = False) -> None:
        """With `reads_constants`, Python gets the values of tensors that follow from constants."""
        self.shape_env = ShapeEnvironment()
        self.fake_mode = FakeMode(shape_env=self.shape_env, static_shapes=True)
        self.lifted: dict[int, Lifted] = {}  # By the id of the real tensor.
        self.known = KnownValues(self.lifted) if reads_constants else None
        self.draws = Draws()
        self._stack = stack
        self._functional = FunctionalMode()
        self._recorder: Any = None
        self._proxy_mode: Any = None
        self._mode_count = 0

    @property
    def graph(self) -> torch.fx.Graph:
        return self._recorder.graph  # type: ignore[no-any-return]

    def add_input(self, fake: Any) -> Input:
        """For a fake tensor of this tracer's mode, or a symbolic number."""
        name = f"input{len(self.graph.nodes)}"
        if not isinstance(fake, Symbolic) and not fake._has_symbolic_sizes_strides:
            node = self.graph.placeholder(name)
            node.meta["val"] = fake
            with torch._C._DisableTorchDispatch():
                return Input(node, fake, self._wrap(node))
        proxy = self._recorder.create_proxy("placeholder", name, (), {})
        with _disable_current_modes():
            proxy_tensor.track_tensor_tree(fake, proxy, constant=None, tracer=self._recorder)
            proxy.node.meta["val"] = fake
            if isinstance(fake, Symbolic):
                return Input(proxy.node, fake, fake)
            return Input(proxy.node, fake, FunctionalTensor(torch._to_functional_tensor(fake), self._functional))

    def add_call(self, target: Any, args: Any, kwargs: Any, value: Any) -> torch.fx.Node:
        """Records a call without running it. Its result is known."""
        node = self.graph.create_node("call_function", target, args, kwargs, getattr(target, "_opname", None))
        node.meta["val"] = value
        return node

    def wrap(self, node: torch.fx.Node) -> torch.Tensor:
        """A traced tensor for a node of `add_call`'s. No dispatch mode may be active."""
        return note_made(self._wrap(node))

    def _wrap(self, node: torch.fx.Node) -> FunctionalTensor:
        fake = node.meta["val"]
        self._recorder.tensor_tracker[fake] = proxy_tensor._ProxyTensor(torch.fx.Proxy(node, self._recorder), None)
        return FunctionalTensor(torch._to_functional_tensor(fake), self._functional)

    def value_of(self, tensor: torch.Tensor) -> Any:
        """The fake tensor that it holds now. None for a real tensor that has not been used yet."""
        if type(tensor) is not FunctionalTensor:
            if (lifted := self.lifted.get(id(tensor))) is None:
                return None
            tensor = lifted.input.traced
        untyped: Any = torch  # Its stubs lack these.
        inner = tensor.elem
        if untyped._functionalize_has_data_mutation(inner):  # A view is made again, below the modes that wrap results.
            with _pop_mode_temporarily(), disable_functional_mode():
                untyped._functionalize_sync(inner)
        return untyped._from_functional_tensor(inner)

    def node_of(self, fake: torch.Tensor) -> torch.fx.Node | None:
        """None for a constant too."""
        slot = self._recorder.tensor_tracker.get(fake)
        return None if slot is None or slot.constant is not None else slot.proxy.node

    def is_only_dispatch_mode(self) -> bool:
        """Whether an operator would go straight to this trace: through no other mode, and not to a body's graph."""
        return dispatch_mode_count() == self._mode_count and proxy_tensor.get_proxy_mode() is self._proxy_mode

    def fake_of(self, real: torch.Tensor) -> torch.Tensor:
        """It shares memory with nothing, and needs no gradient."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if is_dense(real):
                geometry = real.shape, real.stride(), int(real.storage_offset()), real.untyped_storage().nbytes()
                return make_fake(self.fake_mode, real.device, real.dtype, *geometry)
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            if type(real).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl:
                raise Untraceable(f"it uses a {type(real).__name__}, which has a __torch_dispatch__ of its own")
            return self.fake_mode.from_tensor(real.detach(), static_shapes=True)  # type: ignore[no-any-return]

    def fake_with(
        self, device: torch.device, dtype: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any
    ) -> torch.Tensor:
        with _disable_current_modes():
            return make_fake(self.fake_mode, device, dtype, shape, strides, offset)

    def lift(self, real: torch.Tensor) -> Any:
        """What stands for a tensor that the function did not get as an argument."""
        if id(real) not in self.lifted:
            if torch.nn.parameter.is_lazy(real):
                raise Untraceable("a lazy module has no weights yet; call it once first")
            version = None if real.is_inference() else real._version
            self.lifted[id(real)] = Lifted(real, self.add_input(self.fake_of(real)), version, real.requires_grad)
        return self.lifted[id(real)].input.traced

    def locate_new_nodes(self) -> None:
        check_operator_count(len(self.graph.nodes))
        stack = None
        for node in reversed(self.graph.nodes):
            if "located" in node.meta:
                break
            node.meta["located"] = True
            node.meta["stack_trace"] = stack = stack or self._stack()

    def forget_failed_call(self) -> None:
        """`make_fx` records a call before it runs it, and the function may catch what it raises."""
        last = next(iter(reversed(self.graph.nodes)), None)
        if last is not None and last.op == "call_function" and not {"val", "located"} & last.meta.keys():
            self.graph.erase_node(last)

    def trace(self, body: Callable[[], tuple[Sequence[Input], Sequence[Any]]]) -> FunctionalGraph:
        """`body` returns the graph's inputs in their order, and its outputs: traced tensors and symbolic numbers."""
        order: list[Input] = []
        input_views: set[int] = set()

        def whole() -> list[Any]:
            self._proxy_mode = proxy_tensor.get_proxy_mode()
            self._recorder = self._proxy_mode.tracer
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)):
                with self._functional, Lifting(self):
                    self._mode_count = dispatch_mode_count()
                    inputs, outputs = body()
                order.extend(inputs)
                storages = {storage_id(x.traced) for x in inputs} - {None}
                input_views.update(k for k, output in enumerate(outputs) if storage_id(output) in storages)
                results = [x.from_functional() if isinstance(x, FunctionalTensor) else x for x in outputs]
                for input in inputs:
                    self._write_back(input)
            return results

        grad = torch.is_grad_enabled()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(grad), tracing(self.draws), self.fake_mode:
                # Its function mode must stay on: Dynamo then traces bodies afresh, and its cache would miss new hooks.
                module: torch.fx.GraphModule = proxy_tensor.make_fx(whole)()
        finally:
            for lifted in self.lifted.values():
                lifted.restore()
        self._tidy(module, order)
        return FunctionalGraph(module, input_views=frozenset(input_views))

    def _write_back(self, input: Input) -> None:
        if not isinstance(input.traced, FunctionalTensor):
            return
        inner = input.traced.elem
        untyped: Any = torch  # Its stubs lack some of these.
        if untyped._functionalize_has_metadata_mutation(inner) or untyped._functionalize_was_storage_changed(inner):
            raise Untraceable("it changes the sizes, strides or storage of an argument")
        if input.is_written:
            aten.copy_.default(input.fake, input.traced.from_functional())
            self.locate_new_nodes()

    def _tidy(self, module: torch.fx.GraphModule, order: Sequence[Input]) -> None:
        graph = module.graph
        for unlisted in set(graph.find_nodes(op="placeholder")) - {input.node for input in order}:
            graph.erase_node(unlisted)
        for input in reversed(order):
            first = next(iter(graph.nodes))
            if first is not input.node:
                first.prepend(input.node)
        if self.shape_env.deferred_runtime_asserts:
            with self.fake_mode, _disable_current_modes():
                insert_deferred_runtime_asserts(module, self.shape_env, "capture", export=True)
        for node in reversed(graph.nodes):
            if _is_removable(node):
                graph.erase_node(node)
        module.recompile()


dispatch_mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack


def is_tracing() -> bool:
    """Whether some tracer is recording this thread's operators."""
    return proxy_tensor.get_proxy_mode() is not None or torch._guards.active_fake_mode() is not None
