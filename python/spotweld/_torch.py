"""Every use of PyTorch's private Python APIs. When a release moves one, this is the file to change."""

import contextlib
import dataclasses
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch
import torch._decomp
import torch._dynamo
import torch._functorch._aot_autograd.graph_compile as aot_graph_compile
import torch.utils._pytree as pytree
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_module_simplified
from torch._subclasses import fake_tensor, functional_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._layout import extent

Operator: TypeAlias = torch._ops.OpOverload[..., Any]
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

# Dynamo steers its own work with these, so they must reach it.
DynamoSignal = (torch._dynamo.exc.TorchDynamoException, *torch._dynamo.exc.exceptions_allowed_to_be_fallback)
DataDependent = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)

flatten: Callable[[Any], tuple[list[Any], Any]] = pytree.tree_flatten
unflatten: Callable[[list[Any], Any], Any] = pytree.tree_unflatten
empty_strided: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
view_base: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")

_UNREADABLE = functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(torch._C._dispatch_key_parse(name))
        for name in ("Conjugate", "Negative", "ZeroTensor", "Functionalize", "FuncTorchBatched", "FuncTorchGradWrapper")
    ),
)


def is_dense_cpu(tensor: torch.Tensor) -> bool:
    """Whether the memory at its strides holds its values as they are (or would, for a fake tensor)."""
    if isinstance(tensor, fake_tensor.FakeTensor):
        on_cpu = tensor.fake_device.type == "cpu"
    else:
        on_cpu = tensor.is_cpu and type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl
    special = (torch._C._dispatch_keys(tensor) & _UNREADABLE).raw_repr()
    return on_cpu and not special and tensor.layout == torch.strided and not tensor.is_nested


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, fake_tensor.FakeTensor)


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def storage_id(value: object) -> int | None:
    """Equal for tensors that are views of one another."""
    if isinstance(value, torch.Tensor) and torch._C._has_storage(value):
        return int(value.untyped_storage()._cdata)
    return None


# Operators


class Parameter(NamedTuple):
    name: str
    type: str  # As in the schema, without Optional: "Tensor", "List[int]", "number", "ScalarType"...
    length: int | None  # Of a list for which one item may stand.
    default: Any


_ENUMERATIONS: dict[str, list[Any]] = {
    "ScalarType": [
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.float32, torch.float64),
    ],
    "MemoryFormat": [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d],
    "Layout": [torch.strided],
}


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


@functools.cache
def parameters(op: Operator) -> list[Parameter]:
    found = []
    for argument in op._schema.arguments:
        kind = str(argument.real_type).replace("SymInt", "int")
        if kind.startswith("Optional["):
            kind = kind.removeprefix("Optional[")[:-1]
        default = argument.default_value
        if kind in _ENUMERATIONS and isinstance(default, int):
            default = _ENUMERATIONS[kind][default]
        found.append(Parameter(argument.name, kind, argument.N, default))  # type: ignore[attr-defined]
    return found


def mutates(target: Any) -> bool:
    return is_operator(target) and bool(target._schema.is_mutable)


def decomposition_tables() -> list[Mapping[Any, Callable[..., Any]]]:
    return [torch._decomp.decomposition_table, torch._decomp.pre_autograd_decomposition_table]


def composite_kernel(op: Operator) -> Callable[..., Any] | None:
    """The operator's definition in terms of others, for one that has no kernel of its own."""
    return op.decompose if op._can_decompose() else None


def prim_in_aten(op: Operator) -> Callable[..., Any] | None:
    return getattr(op, "impl_aten", None)


# Symbolic numbers


def symbols(number: object) -> frozenset[Any]:
    return frozenset(number.node.expr.free_symbols) if isinstance(number, Symbolic) else frozenset()


def as_symbol(number: object) -> Any | None:
    """The symbol that is all there is to the number, if so."""
    return number.node.expr if isinstance(number, Symbolic) and number.node.expr.is_Symbol else None


def has_example(number: object) -> bool:
    """Whether the number comes from the caller's Python values and not from a tensor's data."""
    return isinstance(number, Symbolic) and number.node.hint is not None


def substitute(
    number: int | torch.SymInt, values: Mapping[Any, int | float], memo: dict[Any, int | None]
) -> int | None:
    """None if it still depends on data."""
    if isinstance(number, int):
        return number
    expression = number.node.expr
    if expression not in memo:
        known = expression.free_symbols <= values.keys()
        memo[expression] = int(expression.subs({s: values[s] for s in expression.free_symbols})) if known else None
    return memo[expression]


# Tracing


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Hides what Spotweld does to fake tensors from the user's modes, and from other threads that trace."""
    with (
        torch._dynamo.convert_frame.compile_lock,
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        # Fake tensors log each failure, and deprecation warnings would blame the user for a decomposition.
        mock.patch.object(fake_tensor.log, "disabled", True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


class Fakes:
    """Makes fake tensors of known sizes, and finds what operators would make of them."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)

    def owns(self, fake: torch.Tensor) -> bool:
        return getattr(fake, "fake_mode", None) is self._mode

    def make(
        self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int, storage_bytes: int = 0
    ) -> torch.Tensor:
        meta = torch.empty(
            max(offset + extent(shape, strides), storage_bytes // dtype.itemsize), dtype=dtype, device="meta"
        )
        return fake_tensor.FakeTensor(self._mode, meta.as_strided(shape, strides, offset), torch.device("cpu"))

    def run(self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self._mode, enable_python_dispatcher():
            return op(*args, **kwargs)

    def trace(self, function: Callable[..., Any], fakes: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
        """A graph of functional ATen operators. It may not write to its inputs."""
        mode = functional_tensor.FunctionalTensorMode()
        functional = functional_tensor.dispatch_functionalize(function, mode)
        with self._mode, enable_python_dispatcher(), torch._C._EnableTorchFunction():
            module: torch.fx.GraphModule = make_fx(functional)(*fakes)
        module.graph.eliminate_dead_code()
        return module


_RESIZES = (
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)


def _resize(op: Operator, image: torch.Tensor, size: Any, *options: Any) -> Any:
    *flags, scales = options
    size = torch._decomp.decompositions.upsample_compute_output_size(image.shape, size, scales)
    if isinstance(image.shape[0], int) and image.shape[0] == 0:  # Eager takes an empty batch, but fake tensors fail.
        return image.new_empty(0, image.shape[1], *size)
    return op(image, size, *flags, *(scales or ()))


@contextlib.contextmanager
def _whole_resizes() -> Iterator[None]:
    """Tracing would replace interpolations with gathers whose rounding and strides are not eager's."""
    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with contextlib.ExitStack() as stack:
        for packet in (getattr(torch.ops.aten, name) for name in _RESIZES):
            for op in (packet.default, packet.vec):
                kernels = {key: kernel for key, kernel in op.py_kernels.items() if key not in keys}
                if op is packet.vec:
                    kernels |= dict.fromkeys(keys, functools.partial(_resize, packet.default))
                stack.callback(op._dispatch_cache.clear)
                stack.enter_context(mock.patch.dict(op.py_kernels, kernels, clear=True))
                op._dispatch_cache.clear()
        yield


def needs_gradients(module: torch.fx.GraphModule) -> bool:
    """Whether autograd follows a tensor that Dynamo's graph makes. AOTAutograd finds the rarer cases, more slowly."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    given = {id(x) for value in inputs if isinstance(value, torch.Tensor) for x in (value, value._base)}
    owners = (x._base if x._is_view() else x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad)
    return any(owner is not None and owner.requires_grad and id(owner) not in given for owner in owners)


def is_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


@dataclasses.dataclass(frozen=True)
class FunctionalGraph:
    """An inference graph of ATen operators, whose only writes are `copy_` into its inputs at the end."""

    module: torch.fx.GraphModule
    weights: frozenset[int] = frozenset()  # The inputs that are parameters or buffers.
    input_views: frozenset[int] = frozenset()  # The outputs that in eager are an input, or a view of one.
    rearranges_inputs: bool = False  # AOTAutograd has merged inputs that share memory, or has split subclasses.
    writes_outside: bool = False  # AOTAutograd's wrapper changes inputs after the graph has run.
    needs_wrapper: bool = False


class NeedsGradients(Exception):
    pass


def _describe(module: torch.fx.GraphModule, argument_count: int) -> FunctionalGraph:
    meta = torch._guards.TracingContext.get().fw_metadata
    assert meta is not None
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


def inline_regions(module: torch.fx.GraphModule) -> None:
    """Flattens what `nested_compile_region` marked. Identical kernels compile once without its help."""
    if not module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph):
        return
    with contextlib.suppress(ImportError):  # Older versions leave them to eager.
        from torch._higher_order_ops.passes.inline_invoke_subgraph import inline_invoke_subgraph

        inline_invoke_subgraph(module).recompile()


def _keeping_strides() -> contextlib.AbstractContextManager[object]:
    """In eager an in-place operator keeps its target's strides. Functionalised, it would give those of a new result."""
    aten, dispatch = torch.ops.aten, functional_tensor.FunctionalTensorMode.__torch_dispatch__

    def moves_elements(op: Any, target: object) -> bool:
        if not isinstance(target, functional_tensor.FunctionalTensor) or target.layout != torch.strided:
            return False
        if not mutates(op) or op is aten.copy_.default or not op._schema.arguments[0].is_write:
            return False
        if op.namespace != "aten" or torch.Tag.inplace_view in op.tags or len(op._schema.returns) != 1:
            return False
        if torch.Tag.pointwise in op.tags and op.overloadpacket is not aten.masked_fill_:
            return False  # Its result is laid out like its first operand anyway.
        return not torch._prims_common.is_contiguous_or_false(target)

    def by_way_of_a_copy(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not args or not moves_elements(op, args[0]):
            return dispatch(mode, op, types, args, kwargs)
        copy = dispatch(mode, aten.clone.default, types, args[:1], {})
        dispatch(mode, op, types, (copy, *args[1:]), kwargs)
        return dispatch(mode, aten.copy_.default, types, (args[0], copy), {})

    return mock.patch.object(functional_tensor.FunctionalTensorMode, "__torch_dispatch__", by_way_of_a_copy)


def _keeping_assertions() -> contextlib.AbstractContextManager[object]:
    """fx takes an assertion without a message for dead code."""
    effects = torch.fx.node._side_effectful_functions | {torch.ops.aten._assert_async.default}
    return mock.patch.object(torch.fx.node, "_side_effectful_functions", effects)


def functionalize(
    module: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[[FunctionalGraph], Callable[..., Any]]
) -> tuple[Callable[..., Any], FunctionalGraph]:
    """Lowers Dynamo's graph with AOTAutograd. Returns what stands for the graph, and what the compiler was given."""
    made: list[tuple[Callable[..., Any], FunctionalGraph]] = []

    def for_inference(functional: torch.fx.GraphModule, _examples: object) -> Callable[..., Any]:
        graph = _describe(functional, len(examples))
        made.append((compiler(graph), graph))
        return made[0][0]

    def for_training(*_args: object, **_kwargs: object) -> Any:
        raise NeedsGradients

    # AOTAutograd would turn floats into 0-d tensors, which promote differently, or else recompile for each value.
    with (
        mock.patch.object(aot_graph_compile, "tensorify_python_scalars", lambda *_: None, create=True),
        _whole_resizes(),
        _keeping_strides(),
        _keeping_assertions(),
    ):
        wrapped = aot_module_simplified(
            module,
            examples,
            fw_compiler=for_training,
            partition_fn=for_training,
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
    mode = fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with (
        torch._dynamo.convert_frame.compile_lock,
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        # For arguments that it has merged, AOTAutograd would replay an output's views on the wrong tensor.
        torch._functorch.config.patch(view_replay_for_aliased_outputs=False),
    ):
        fakes = [mode.from_tensor(value) if isinstance(value, torch.Tensor) else value for value in arguments]
        return functionalize(module, fakes, compiler)[0]


class WatchedStorage:
    """Holds the storage of a new tensor, and tells when it is the last to do so."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.storage = tensor.untyped_storage()
        self.size = self.storage.nbytes()
        self._address = self.storage.data_ptr()

    def is_unused(self) -> bool:
        """No tensor and no Python reference is left, and nobody moved the memory or lent it to NumPy."""
        return (
            torch._C._storage_Use_Count(self.storage._cdata) == 1
            and sys.getrefcount(self.storage) == 2  # This object's, and the argument's.
            and (self.storage.data_ptr(), self.storage.nbytes()) == (self._address, self.size)
            and self.storage.resizable()
        )
