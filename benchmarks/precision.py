"""Float32 models in int8 and bfloat16, each contender with its error."""

import copy
import dataclasses
import tempfile
from collections.abc import Collection
from pathlib import Path

import torch

import spotweld
from benchmarks import contenders, machine, peaks
from benchmarks.contenders import Program
from benchmarks.experiments import noting_failure
from benchmarks.results import Row
from benchmarks.timing import interleave, turn_of
from benchmarks.work import count_work
from benchmarks.workloads import Workload

# ONNX Runtime has no bfloat16 products on x86, so there it runs in float32.
CONTENDERS = {
    "int8": ("spotweld-frozen", "onnxruntime-int8", "openvino-int8", "spotweld-int8"),
    "bfloat16": ("spotweld-frozen", "eager-bf16", "onnxruntime", "openvino-bf16", "spotweld-bf16"),
}


def _onnxruntime_int8(workload: Workload) -> Program:
    """As its manual advises: dynamic quantisation for transformers, and static for convolutional networks."""
    from onnxruntime import quantization  # type: ignore[import-untyped]

    proto = contenders.exported_to_onnx(workload)
    del proto.graph.value_info[:]  # The quantiser's own shape inference disagrees with it.
    options = {"per_channel": True, "reduce_range": True}  # Without VNNI, 8-bit weights would saturate.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        if workload.arguments[0].is_floating_point():
            feeds = iter(
                [{given.name: x.numpy() for given, x in zip(proto.graph.input, workload.arguments, strict=True)}]
            )
            reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
            quantization.quantize_static(
                proto, path, reader(), activation_type=quantization.QuantType.QUInt8, **options
            )
        else:
            quantization.quantize_dynamic(proto, path, op_types_to_quantize=["MatMul"], **options)
        return contenders.onnxruntime_session(path.read_bytes())


def _prepare(contender: str, workload: Workload) -> tuple[Program, Workload]:
    """Also returns the workload with the arguments that the program takes."""
    assert isinstance(workload.program, torch.nn.Module)
    model, arguments = copy.deepcopy(workload.program), workload.arguments
    name, _, numbers = contender.partition("-")
    if numbers == "bf16" and name != "openvino":
        model, arguments = model.bfloat16(), tuple(x.bfloat16() if x.is_floating_point() else x for x in arguments)
    own = dataclasses.replace(workload, program=model, arguments=arguments)
    match name:
        case "spotweld":
            quantize = "int8" if numbers == "int8" else None
            return spotweld.capture(model, arguments, fallback=False, freeze=True, quantize=quantize), own
        case "onnxruntime" if numbers:
            return _onnxruntime_int8(own), own
        case "onnxruntime":
            return contenders.onnxruntime_session(contenders.exported_to_onnx(own).SerializeToString()), own
        case "openvino":
            return contenders.openvino_request(own, numbers), own
    return model, own


def relative_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest among the results."""
    pairs = zip(actual, expected, strict=True)
    return max(float(torch.dist(got.double(), want.double()) / want.double().norm()) for got, want in pairs)


def compare(row: Row, workload: Workload, chosen: Collection[str], budget_seconds: float) -> None:
    """Spotweld's float32 and the chosen contenders, beside the machine's limits for the row's numbers."""
    numbers: peaks.Numbers = "int8" if row.group == "int8" else "bfloat16"
    expected = contenders.outcome(workload.program, workload)
    work = count_work(workload)
    turns = {"copy": machine.copy_turn(work.traffic_bytes // (4 if numbers == "int8" else 2))}
    for name in CONTENDERS[numbers]:
        if name == "spotweld-frozen" or name in chosen:
            with noting_failure(row, name):
                program, own = _prepare(name, workload)
                row.errors[name] = relative_error(contenders.outcome(program, own), expected)
                turns[name] = turn_of(program, *own.arguments)
    row.seconds = interleave(turns, budget_seconds)
    threads = torch.get_num_threads()
    row.peak_flops, row.peak_operations = peaks.peak(threads), peaks.peak(threads, numbers)
    row.seconds["peak"] = work.flops / row.peak_operations
