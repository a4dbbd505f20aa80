"""Every change that Spotweld makes to PyTorch, for both front ends. docs/patches.md is made from this table.

Each patch has a probe of the same name in tests/python/patches/needs.py, which fails without it.
"""

import contextlib
from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

from spotweld._torch.api import frames, numpy_arrays, sparse
from spotweld._torch.distributed import process_groups
from spotweld._torch.patches import (
    attention,
    autocast,
    batch_norm,
    bodies,
    body_symbols,
    checks,
    composites,
    custom_operators,
    detection,
    draws,
    fast_functional,
    fast_recording,
    functional_bodies,
    generic_scan,
    gradients,
    inference_mode,
    least_squares,
    optimizers,
    overlap,
    plain_numbers,
    recurrences,
    repeated_regions,
    sizes,
    view_writes,
)
from spotweld._torch.patches.modes import FakeMode, FunctionalMode, make_subclass
from spotweld._torch.patches.patching import (
    AUTOGRAD,
    COMPOSITE,
    Add,
    Kernel,
    Override,
    Patch,
    Setting,
    Shadow,
    Stage,
    Swap,
    Wrap,
    applying,
)
from spotweld._torch.strides import results, sampling, writes

_EVERY_TRACE = Stage.TRACER | Stage.AOT
_SMALL = Stage.SMALL_SIZES | Stage.SMALL_IMPORT

_ATEN = "torch.ops.aten"
_CONTROL = "torch._higher_order_ops"
_FAKE = "torch._subclasses.fake_tensor.FakeTensorMode"
_FUNCTIONAL = "torch._subclasses.functional_tensor.FunctionalTensorMode"
_TENSOR = "torch._subclasses.functional_tensor.FunctionalTensor"
_PROXY = "torch.fx.experimental.proxy_tensor"
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_BRANCHES, _FLOW = (
    f"torch.ops.higher_order.{{{','.join(x)}}}" for x in (functional_bodies.BRANCHES, functional_bodies.OPERATORS)
)
_GROUPS = "torch._C._distributed_c10d"
_OVERLAP = "torch._functorch._aot_autograd.input_output_analysis.compute_overlapping_tensors"
_RESIZES = (
    f"{_ATEN}.{{{{upsample_nearest,_upsample_nearest_exact}}{{1,2,3}}d,"
    "upsample_{linear1,bilinear2,trilinear3,bicubic2}d}"
)


def _nothing(*_: Any) -> None:
    pass


def _tensors_own(name: str) -> Any:
    return getattr(torch.Tensor, name)


# Of two overrides of one method, the later runs first.
TABLE = [
    # Every trace.
    Patch(
        "modes",
        _EVERY_TRACE,
        "The fake and functional modes that PyTorch makes during a trace must be Spotweld's subclasses too.",
        Wrap(f"{_FAKE}.__init__", make_subclass),
        Wrap(f"{_FUNCTIONAL}.__init__", make_subclass),
    ),
    Patch(
        "fast batch norm",
        _EVERY_TRACE,
        "Speed: fake tensors would do its arithmetic to find the shapes of its results.",
        Override(f"{_FAKE}.dispatch", FakeMode.operators, batch_norm.find_results),
    ),
    Patch(
        "strides of results",
        _EVERY_TRACE,
        "Fake tensors give many results other strides than eager does, which decides whether `reshape` copies.",
        Override(f"{_FAKE}.dispatch", FakeMode.operators, results.with_eager_strides),
    ),
    Patch(
        "strides of max_pool1d",
        _EVERY_TRACE,
        "It would get the strides of `max_pool2d`.",
        Kernel(f"{_ATEN}.max_pool1d.default", results.max_pool1d),
    ),
    Patch(
        "strides of writes",
        _EVERY_TRACE,
        "A tensor that is written in place would get the strides of a new result.",
        Override(f"{_FUNCTIONAL}.__torch_dispatch__", FunctionalMode.operators, writes.keep_strides),
    ),
    Patch(
        "writes through views",
        _EVERY_TRACE,
        "A write through `unfold`, `expand`, `as_strided` or `set_` would give wrong values.",
        Override(f"{_FUNCTIONAL}.__torch_dispatch__", FunctionalMode.operators, view_writes.write_through_views),
    ),
    Patch(
        "attention",
        _EVERY_TRACE,
        "It would lose eager's strides with dynamic shapes, and on a GPU become one of three other operators.",
        Kernel(f"{_ATEN}.scaled_dot_product_attention.default", attention.attend, [COMPOSITE]),
    ),
    Patch(
        "istft",
        _EVERY_TRACE,
        "It would divide by zero where its windows leave a gap, and not raise.",
        Kernel(f"{_ATEN}.istft.default", checks.istft, [COMPOSITE]),
    ),
    Patch(
        "interpolation",
        _EVERY_TRACE,
        "It would become gathers, whose rounding and strides are not eager's.",
        Kernel(f"{_RESIZES}.default", None),
        Kernel(f"{_RESIZES}.vec", composites.resize),
    ),
    Patch(
        "recurrent layers",
        _EVERY_TRACE,
        "They would be unrolled, or become one operator of oneDNN's, and would lose the dropout between layers.",
        Kernel(f"{_ATEN}.{{lstm,gru,rnn_tanh,rnn_relu}}.input", recurrences.run),
        Kernel(f"{_ATEN}.{{lstm,gru,rnn_tanh,rnn_relu}}.data", recurrences.refuse_packed),
    ),
    Patch(
        "custom operators",
        _EVERY_TRACE,
        "One with a registered decomposition would stay whole.",
        Override(f"{_FUNCTIONAL}.__torch_dispatch__", FunctionalMode.operators, custom_operators.decompose),
    ),
    Patch(
        "unused checks",
        _EVERY_TRACE,
        "An operator that checks its data, such as an index, would be dropped if nothing uses its result.",
        Wrap("torch.fx.Node.is_impure", checks.is_impure),
    ),
    Patch(
        "rounding to tens",
        _EVERY_TRACE,
        "`round(n, -1)` would leave a symbolic int as it is.",
        Wrap("torch.SymInt.__round__", sizes.round_to_tens),
    ),
    Patch(
        "one_hot",
        _EVERY_TRACE,
        "Older versions of PyTorch trace it without its checks.",
        Kernel(f"{_ATEN}.one_hot.default", checks.one_hot),
    ),
    Patch(
        "gradient of index_fill",
        _EVERY_TRACE,
        "The value's gradient would have a size that data decides.",
        Kernel(f"{_ATEN}.{{index_fill,index_fill_}}.int_Tensor", gradients.index_fill, [AUTOGRAD]),
    ),
    Patch(
        "gradient of sgn",
        _EVERY_TRACE,
        "It would be a zero tensor without memory, which kernels cannot read.",
        Kernel(f"{_ATEN}.{{sgn,sgn_}}.default", gradients.sgn, [AUTOGRAD]),
    ),
    Patch(
        "masked_select",
        _EVERY_TRACE,
        "The result's size would be bounded by the input's size before broadcasting.",
        Kernel(f"{_ATEN}.masked_select.default", gradients.masked_select, [AUTOGRAD]),
    ),
    Patch(
        "unique slices",
        _EVERY_TRACE,
        "Along any dimension but the first, the result would lack eager's strides, and along -1 its shape.",
        Kernel(f"{_ATEN}.unique_{{dim,consecutive}}.default", composites.unique_slices, [AUTOGRAD]),
    ),
    Patch(
        "gradient of while_loop",
        _EVERY_TRACE,
        "It would use an operator whose result grows as it runs, and an `.item()` that ends the trace.",
        Wrap(f"{_CONTROL}.while_loop.while_loop_stack_output_op", gradients.stack_states),
        Wrap(f"{_CONTROL}.while_loop.WhileLoopAutogradOp.backward", gradients.loop_backward),
    ),
    Patch(
        "writes in bodies",
        _EVERY_TRACE,
        "Some writes in the bodies of control flow would be lost, and operands that share memory refused.",
        Wrap(
            f"{_CONTROL}.{{utils,cond,switch,associative_scan,base_hop}}.check_input_alias_and_mutation_return_outputs",
            bodies.find_writes,
        ),
    ),
    Patch(
        "sizes of branches",
        _EVERY_TRACE,
        "Branches that give equal sizes by different formulas would get a size that data decides.",
        Override(_BRANCHES, FakeMode.rules, functional_bodies.merge_branches),
    ),
    Patch(
        "bodies traced once",
        _EVERY_TRACE,
        "Speed: each body would be traced several times, and again at each level of nesting.",
        Override(_FLOW, FunctionalMode.rules, functional_bodies.functionalize),
        Override(_FLOW, FakeMode.rules, functional_bodies.reuse_results),
    ),
    Patch(
        "conversions in bodies",
        _EVERY_TRACE,
        "Dynamo cannot follow `x.float()` and the like on a traced tensor.",
        Swap(f"{_TENSOR}.{{to,cpu,bool,byte,char,int,long,half,bfloat16,float,double}}", _tensors_own),
    ),
    # Spotweld's tracer.
    Patch(
        "fast recording",
        Stage.TRACER,
        "Speed: `make_fx` copies, summarises and searches every result.",
        Wrap(f"{_PROXY}.proxy_call", fast_recording.record),
    ),
    Patch(
        "fast functionalisation",
        Stage.TRACER,
        "Speed: the functional mode flattens the arguments of every operator five times.",
        Override(f"{_FUNCTIONAL}.__torch_dispatch__", FunctionalMode.shortcuts, fast_functional.functionalize),
    ),
    Patch(
        "no summaries",
        Stage.TRACER,
        "Speed: nothing reads the summary of a result, which takes proofs for symbolic sizes.",
        Wrap(f"{_PROXY}._extract_tensor_metadata", _nothing),
    ),
    Patch(
        "lazy modules",
        Stage.TRACER,
        "Speed: `make_fx` would generate Python code for its graph.",
        Wrap("torch.fx._lazy_graph_module._get_graph_module_cls", lambda _: _LazyGraphModule),
    ),
    Patch(
        "symbols from sizes",
        Stage.TRACER,
        "A size would be read from a stride that equals it, and that may be corrected later.",
        Wrap(f"{_PROXY}.track_tensor", fast_recording.prefer_sizes),
    ),
    Patch(
        "constant sizes in bodies",
        Stage.TRACER,
        "A body of control flow could not use a size that has turned out to be a constant.",
        Wrap(f"{_PROXY}._compute_proxy", fast_recording.pass_constants),
    ),
    Patch(
        "no effect tokens",
        Stage.TRACER,
        "An operator with an effect would need a token, though the graph keeps effects in order without.",
        Wrap(f"{_CONTROL}.effects.has_effects", lambda *_: False),
    ),
    Patch(
        "compiling flag",
        Stage.TRACER,
        "Older versions of PyTorch have no other way to make `torch.compiler.is_compiling()` true.",
        Setting("torch.compiler._is_compiling_flag", True),
    ),
    Patch(
        "stance",
        Stage.TRACER,
        'Under `set_stance("force_eager")`, the bodies of control flow could not use tensors from outside.',
        Swap("torch._dynamo.eval_frame._stance", lambda _: torch._dynamo.eval_frame.DynamoStance()),
    ),
    Patch(
        "Dynamo in a trace",
        Stage.TRACER,
        "Dynamo would refuse to run in a trace, or make a body's sizes and floats symbolic after an earlier capture.",
        Setting("torch._dynamo.config.{error_on_nested_fx_trace,automatic_dynamic_shapes}", False),
        Setting("torch._dynamo.config.specialize_float", True),
    ),
    Patch(
        "guards of bodies",
        Stage.TRACER,
        "A test of a size inside a branch or a loop would keep the example's answer at every size.",
        Wrap("torch._dynamo.guards.CheckFunctionManager.__init__", body_symbols.guard_outer_trace),
    ),
    Patch(
        "inference mode",
        Stage.TRACER,
        "Inference tensors cannot be traced, so `inference_mode` acts as `no_grad`.",
        Wrap("torch._C._InferenceMode", inference_mode.as_no_grad),
    ),
    Patch(
        "random state",
        Stage.TRACER,
        "Activation checkpointing rewinds the generator, and dropout must then repeat its mask.",
        Wrap("torch.get_rng_state", draws.get_state),
        Wrap("torch.set_rng_state", draws.set_state),
    ),
    Patch(
        "step counts",
        Stage.TRACER,
        "A traced optimiser would compute its bias correction in float32, and eager does so in float64.",
        Wrap("torch.optim.optimizer._get_value", optimizers.read_step_count, optimizers.modules),
    ),
    Patch(
        "fused optimisers",
        Stage.TRACER,
        "The operators behind `fused=True` cannot be traced. Spotweld fuses their plain forms.",
        Wrap("torch.optim.{adagrad._fused_adagrad,adam._fused_adam,sgd._fused_sgd}", optimizers.step_unfused),
    ),
    Patch(
        "optimisers that branch",
        Stage.TRACER,
        "RAdam, ASGD and Adafactor would need the values of tensors in Python.",
        Wrap("torch.optim.{radam._single_tensor_radam,asgd._single_tensor_asgd}", optimizers.step_in_tensors),
        Wrap(
            "torch.optim.{radam._multi_tensor_radam,asgd._multi_tensor_asgd,_adafactor._multi_tensor_adafactor}",
            optimizers.step_unfused,
        ),
        Add("torch.optim._adafactor.max", torch.sym_max, max),
        Add("torch.optim._adafactor.min", torch.sym_min, min),
    ),
    Patch(
        "repeated regions",
        Stage.TRACER,
        "Without Dynamo, `nested_compile_region` would leave no mark in the graph.",
        Wrap(f"{_CONTROL}.invoke_subgraph.invoke_subgraph_placeholder", repeated_regions.trace_through),
    ),
    Patch(
        "collectives",
        Stage.TRACER,
        "A trace must record the in-place collectives, also those in hooks, and communicate nothing.",
        Wrap(f"{_GROUPS}.{{ProcessGroup,Backend}}.__getattribute__", process_groups.look_up),
        Swap(f"{_GROUPS}.{{ProcessGroup,Backend}}.{{{','.join(process_groups.METHODS)}}}", process_groups.stand_in),
    ),
    Patch(
        "DistributedDataParallel",
        Stage.TRACER,
        "It communicates from C++, where no trace sees it, so it is refused.",
        Wrap("torch.nn.parallel.DistributedDataParallel.forward", process_groups.refuse_wrapper),
    ),
    # AOTAutograd.
    Patch(
        "floats stay numbers",
        Stage.AOT,
        "A float argument would become a 0-d tensor, which promotes differently, or else be compiled for each value.",
        Wrap("torch._functorch._aot_autograd.graph_compile.tensorify_python_scalars", _nothing),
    ),
    Patch(
        "autocast in backward",
        Stage.AOT,
        "The backward pass would get the forward pass's autocast state, and not that of the call of `backward`.",
        Setting("torch._functorch.config.backward_pass_autocast", "off"),
        Wrap("torch.autocast.__enter__", autocast.note_start),
        Wrap("torch.autocast.__exit__", autocast.mark_nodes),
        Wrap("torch._C._is_any_autocast_enabled", autocast.hide_from_wrappers),
    ),
    Patch(
        "recomputed operands",
        Stage.AOT,
        "Memory: a matmul's operand would be saved for the backward pass even if it is cheap to compute again.",
        Setting("torch._functorch.config.ban_recompute_materialized_backward", False),
    ),
    Patch(
        "overlap of fixed sizes",
        Stage.AOT,
        "Arguments that share memory could not be compared if all their dynamic sizes have turned out to be constants.",
        Wrap(_OVERLAP, overlap.find_symbolically),
    ),
    Patch(
        "overlap of shared arguments",
        Stage.SHARING,
        "Some that overlap would be taken for disjoint, so that a write to one would not show in the other.",
        Wrap(_OVERLAP, overlap.find_exactly),
    ),
    Patch(
        "views of shared arguments",
        Stage.SHARING,
        "A result that is a view of one of them would be made from the wrong tensor.",
        Setting("torch._functorch.config.view_replay_for_aliased_outputs", False),
    ),
    # The function that was given to `capture`.
    Patch(
        "plain numbers",
        Stage.CAPTURE,
        "Symbolic sizes and floats must behave as `int`, `float` and `bool` do in your code.",
        Wrap("torch.Sym{Int,Float,Bool}.__getattribute__", plain_numbers.number_class),
        Add("torch.Sym{Int,Float,Bool}.__getattr__", plain_numbers.number_attribute, plain_numbers.no_attribute),
        Wrap("torch.Sym{Int,Float,Bool}.__{repr,str,format}__", plain_numbers.number_text),
        Wrap("torch.Sym{Int,Float,Bool}.__hash__", plain_numbers.number_hash),
        Wrap("torch.Sym{Int,Float}.__{eq,ne,lt,le,gt,ge}__", plain_numbers.number_compare),
        Wrap("torch.SymFloat.is_integer", plain_numbers.number_is_integer),
        Add("torch.SymInt.__invert__", lambda number: -number - 1, plain_numbers.no_inverse),
        Add("torch.Sym{Int,Float}.__divmod__", plain_numbers.number_divmod, lambda *_: NotImplemented),
        Add("torch.Sym{Int,Float}.__rdivmod__", plain_numbers.number_rdivmod, lambda *_: NotImplemented),
    ),
    Patch(
        "type",
        Stage.CAPTURE,
        "`type(x)` would give the class of a traced tensor or a symbolic number.",
        Shadow("builtins.type", plain_numbers.Type),
    ),
    Patch(
        "text of tensors",
        Stage.CAPTURE,
        "Text that is made of a tensor would lack its values, so it is refused except in a message.",
        Wrap(f"{_TENSOR}.__repr__", plain_numbers.tensor_text),
    ),
    Patch(
        "tolist",
        Stage.CAPTURE,
        "A traced tensor's own `tolist` would read past the tracer.",
        Swap(f"{_TENSOR}.tolist", _tensors_own),
    ),
    Patch(
        "code that Dynamo runs",
        Stage.CAPTURE,
        "Dynamo interprets the bodies of control flow, and the Python state that they read needs guards too.",
        Wrap("torch._dynamo.convert_frame.CatchErrorsWrapper.__call__", frames.compile_unseen),
        Wrap("torch._dynamo.symbolic_convert.InstructionTranslatorBase.run", frames.note_interpreted),
    ),
    Patch(
        "lstsq",
        Stage.CAPTURE,
        "Fake tensors cannot run it.",
        Kernel(f"{_ATEN}.linalg_lstsq.default", least_squares.solve, [AUTOGRAD]),
    ),
    Patch(
        "saved sparse matrices",
        Stage.CAPTURE,
        "Fake tensors would fail when autograd saves a sparse matrix.",
        Override(f"{_FAKE}.dispatch", FakeMode.operators, sparse.copy_for_alias),
    ),
    Patch(
        "batched_nms",
        Stage.CAPTURE,
        "torchvision's function branches on the number of boxes, which data often decides, and loops over classes.",
        Wrap("torchvision.ops.boxes.batched_nms", detection.batched_nms, detection.importers),
    ),
    Patch(
        "NumPy arguments",
        Stage.ARRAYS,
        "These would refuse what stands for an array in the trace. They change only if an argument is an array.",
        Wrap("torch.from_numpy", numpy_arrays.from_numpy),
        Wrap("numpy.{array,asarray,ascontiguousarray}", numpy_arrays.convert),
    ),
    # Symbolic sizes.
    Patch(
        "square roots",
        Stage.SIZES,
        "`math.sqrt` of a size would fix that size.",
        Shadow("math.sqrt", plain_numbers.sqrt),
    ),
    Patch(
        "division by a size",
        Stage.SIZES,
        "A divisor of 0 would not raise.",
        Wrap("torch.SymInt.__{floordiv,mod}__", sizes.divide),
        Wrap("torch.SymInt.__r{floordiv,mod}__", sizes.divide_reflected),
    ),
    Patch(
        "symbolic scales",
        Stage.SIZES,
        "`interpolate` would refuse a scale factor that is computed from sizes.",
        Wrap("torch._C._nn.*upsample*", sizes.with_plain_scales),
    ),
    Patch(
        "slices as operands",
        Stage.SIZES,
        "A branch or a loop could not take an operand of dynamic size that has gaps or an offset.",
        Wrap("torch._subclasses.meta_utils.MetaTensorDescriber.describe_storage", body_symbols.describe_storage),
    ),
    Patch(
        "generic scans",
        Stage.SIZES,
        '`associative_scan` with `combine_mode="generic"` would fix the length of the sequence.',
        Wrap(f"{_CONTROL}.associative_scan.generic_associative_scan", generic_scan.scan),
    ),
    Patch(
        "solving for sizes",
        Stage.SIZES,
        "From `a * b == b`, PyTorch would conclude that `a` is 1, even where `b` is 0.",
        Wrap(f"{_SHAPES}.try_solve", sizes.solve),
    ),
    Patch(
        "repeated arithmetic",
        Stage.SIZES,
        "Speed: `make_fx` would record the same products and comparisons of sizes again for every operator.",
        Wrap(
            "torch.fx.experimental.sym_node.SymNode.{add,sub,mul,eq,ne,lt,le,gt,ge,sym_max}",
            fast_recording.compute_once,
        ),
    ),
    Patch(
        "layouts by example",
        Stage.SIZES | Stage.IMPORT,
        "Proving a result's layout is slow, and gives another than eager's where the proof fails.",
        Override(f"{_FAKE}.dispatch", FakeMode.operators, sampling.by_example),
    ),
    Patch(
        "sizes of 0 and 1",
        _SMALL,
        "Operators would assume that no size is 0 or 1.",
        Setting("torch.fx.experimental._config.backed_size_oblivious", True),
    ),
    Patch(
        "sizes of 0 in bodies",
        Stage.SMALL_SIZES,
        "Inside a branch or a loop, Python would be told that no size is 0.",
        Wrap(f"{_SHAPES}.ShapeEnv.create_symbol", body_symbols.create_symbol),
    ),
    Patch(
        "computed sizes of 0 and 1",
        _SMALL,
        "A size such as `n - 2` would not broadcast where it is 1 in the example.",
        Wrap(f"{_SHAPES}._guard_or", sizes.guard_or),
    ),
    Patch(
        "signs of indices",
        _SMALL,
        "An index such as `n - 1` would give a size that data decides.",
        Override(f"{_FAKE}.dispatch", FakeMode.operators, sizes.index_by_sign),
        Wrap("torch._subclasses.fake_impls._compute_slice_index", sizes.slice_index),
    ),
    Patch(
        "copies for any size",
        Stage.SMALL_SIZES,
        "These would assume that no size is 0 or 1, only to choose between a view and a copy.",
        Wrap(f"{_TENSOR}.contiguous", sizes.contiguous),
        Kernel(f"{_ATEN}.reshape.default", sizes.reshape),
        Kernel(f"{_ATEN}.flatten.using_ints", sizes.flatten),
        Kernel(f"{_ATEN}.linear.default", sizes.linear),
    ),
    Patch(
        "late assumptions",
        Stage.IMPORT,
        "What operators assume of sizes after the trace has ended must become guards of the program.",
        Wrap(f"{_SHAPES}.ShapeEnv.evaluate_expr", sizes.note_assumption),
        Wrap(f"{_SHAPES}.ShapeEnv._check_frozen", _nothing),
    ),
]


def patched(stages: Stage, *states: Any) -> contextlib.AbstractContextManager[None]:
    """Applies the patches of these stages for this thread. They find the `states` by their classes."""
    return applying((patch for patch in TABLE if patch.stages & stages), states)
