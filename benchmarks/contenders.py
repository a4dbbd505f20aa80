"""The ways to run a workload, each checked against eager before it may be timed."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import spotweld
from benchmarks.live_set import live_peak
from benchmarks.results import Memory
from benchmarks.workloads import Workload
from spotweld._tools import testing

FOR_FUNCTIONS = ("eager", "inductor", "spotweld")
FOR_MODULES = (*FOR_FUNCTIONS, "inductor-frozen", "onnxruntime", "openvino", "spotweld-frozen")
FOR_PRETRAINED = (*FOR_FUNCTIONS, "capture")

Program = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Entrant:
    program: Program
    memory: Memory | None  # Known only for Spotweld.


def outcome(program: Program, workload: Workload) -> list[torch.Tensor]:
    """The results of one call, and any arguments that it may write."""
    if not workload.writes_arguments:
        return tree_leaves(program(*workload.arguments))
    arguments = [argument.clone() for argument in workload.arguments]
    return tree_leaves((program(*arguments), arguments))


def check(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    """Catches a wrong program. The tests hold Spotweld to far tighter bounds."""
    for got, want in zip(actual, expected, strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise ValueError(f"a result is {got.dtype}{list(got.shape)}, but eager's is {want.dtype}{list(want.shape)}")
        if want.is_floating_point():
            error = torch.dist(got.double(), want.double()) / torch.linalg.vector_norm(want.double())
        else:
            error = (got != want).double().mean()  # Rounding may settle a near tie in argmin the other way.
        if not error <= (1e-2 if want.dtype in (torch.bfloat16, torch.float16) else 1e-3):
            raise ValueError(f"a result differs from eager's, with a relative error of {float(error):.1e}")


def require_vectorised_inductor() -> None:
    from torch._inductor import cpu_vec_isa

    if not cpu_vec_isa.pick_vec_isa():
        raise RuntimeError("Inductor's probe found no vector instructions, so it would run scalar code")


def _inductor(workload: Workload, freeze: bool) -> Program:
    from torch._inductor import config

    require_vectorised_inductor()
    program = torch.compile(workload.program, dynamic=False, options={"freezing": freeze})
    with config.patch(freezing=freeze):  # Dynamo looks here while it traces, and not at the options.
        outcome(program, workload)
    return program


def exported_to_onnx(workload: Workload) -> Any:
    if workload.writes_arguments:
        raise RuntimeError("an ONNX graph cannot update its arguments in place")
    assert isinstance(workload.program, torch.nn.Module)
    exported = torch.onnx.export(workload.program, workload.arguments, dynamo=True, verbose=False)
    assert exported is not None
    return exported.model_proto


def onnxruntime_session(model: bytes) -> Program:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a call, but would otherwise go on spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def program(*arguments: torch.Tensor) -> list[torch.Tensor]:
        feed = {name: argument.numpy() for name, argument in zip(names, arguments, strict=True)}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return program


def openvino_request(workload: Workload, numbers: str) -> Program:
    # OpenVINO and NNCF send usage data through this package. Where it cannot be imported, they send none.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    openvino: Any = __import__("openvino")
    model = openvino.Core().read_model(exported_to_onnx(workload).SerializeToString())
    settings: dict[str, object] = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    settings |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
    if numbers == "int8":
        nncf: Any = __import__("nncf")
        kind = None if workload.arguments[0].is_floating_point() else nncf.ModelType.TRANSFORMER
        examples = nncf.Dataset([[x.numpy() for x in workload.arguments]])
        model = nncf.quantize(model, examples, subset_size=1, model_type=kind)
    else:
        settings["INFERENCE_PRECISION_HINT"] = numbers
    request = openvino.compile_model(model, "CPU", settings).create_infer_request()

    def program(*arguments: torch.Tensor) -> list[torch.Tensor]:
        results = request.infer([x.numpy() for x in arguments], share_inputs=True, share_outputs=True)
        return [torch.from_numpy(result) for result in results.to_tuple()]

    return program


def _compile(contender: str, workload: Workload) -> Program:
    freeze = contender.endswith("-frozen")
    match contender.removesuffix("-frozen"):
        case "eager":
            return workload.program
        case "inductor":
            return _inductor(workload, freeze)
        case "onnxruntime":
            return onnxruntime_session(exported_to_onnx(workload).SerializeToString())
        case "openvino":
            return openvino_request(workload, "f32")
        case "capture":
            return spotweld.capture(workload.program, workload.arguments, fallback=False)
        case "spotweld":
            options: dict[str, Any] = {"fallback": False, "freeze": freeze}
            return torch.compile(workload.program, backend="spotweld", dynamic=False, options=options)
    raise ValueError(f"unknown contender {contender!r}")


def enter(contender: str, workload: Workload, expected: list[torch.Tensor]) -> Entrant:
    """Raises if the contender cannot run the workload, or gets it wrong."""
    # Each has a module of its own, since tracing leaves marks on weights that would steer the next compiler.
    program = _compile(contender, dataclasses.replace(workload, program=copy.deepcopy(workload.program)))
    with testing.record() as record:
        check(outcome(program, workload), expected)
    if not contender.startswith("spotweld"):
        return Entrant(program, None)
    if not record.ran:
        raise RuntimeError("no compiled program ran")
    memory = Memory(
        arena=record.arena_bytes,
        live_peak=max(live_peak(compiled.text) for compiled in record.ran),
        prepared=sum(compiled.prepared_bytes for compiled in record.ran),
        weights=sum(weight.nbytes for weight in workload.weights),
    )
    return Entrant(program, memory)
