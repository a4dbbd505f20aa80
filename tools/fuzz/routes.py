"""The ways from a Python function to Spotweld. Dynamo is slow, so most programs take a shorter one."""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import spotweld
from fuzz.comparison import Mismatch
from fuzz.oracle import Function
from fuzz.program import Program
from spotweld._compile import backend
from spotweld._tools import testing

OPTIONS = {"fallback": False, "cache": False}
_TARGET = os.environ.get("SPOTWELD_TARGET")  # The user's, before any route sets its own.


# The tracers that call one compiled function again, with new sizes and numbers, through Dynamo. With its `dynamic`.
DYNAMIC_ARGUMENT = {"dynamic": True, "automatic": None}
VARYING = ("sizes", *DYNAMIC_ARGUMENT)


@dataclasses.dataclass(frozen=True)
class Route:
    """`tracer` is 'aten' (make_fx), 'backend' (the back end's own tracing) or 'dynamo' for one call. For a series of
    calls it is 'sizes' (`capture` with dynamic shapes), or Dynamo's 'dynamic' or 'automatic' dynamic shapes."""

    tracer: str
    target: str = ""
    guard_pages: str = ""
    seed: int = 0  # For the new values of a series.
    saves: bool = False  # A captured program is also saved and loaded.
    is_public: bool = False  # It uses the public wrappers of control flow.

    @property
    def environment(self) -> dict[str, str]:
        return {"SPOTWELD_TARGET": self.target, "SPOTWELD_GUARD_PAGES": self.guard_pages}


# The first whose period divides the seed. The periods have no common factor, so every combination comes up.
_PERIODS = {"dynamic": 59, "automatic": 41, "dynamo": 23, "aten": 11, "sizes": 5, "backend": 1}


def tracer_for(seed: int) -> str:
    return next(name for name, period in _PERIODS.items() if seed % period == 0)


def route_for(seed: int, program: Program) -> Route:
    tracer = tracer_for(seed)
    scans = any("scan(" in step.code or "map_impl(" in step.code for step in program.steps)
    if scans:
        # Dynamo takes these only from their public wrappers, which would make eager call Dynamo as well.
        tracer = "sizes" if tracer in DYNAMIC_ARGUMENT else "backend" if tracer == "dynamo" else tracer
    if tracer == "sizes" and any(step.operands for step in program.inputs):
        tracer = "aten"  # `capture` refuses to write to an argument that shares memory.
    target = _TARGET or ("", "avx2")[seed % 2]
    saves = tracer == "sizes" and seed % 7 == 0
    is_public = tracer == "sizes" and program.has_control_flow and not scans and seed % 13 < 6
    return Route(tracer, target, {0: "after", 1: "before"}.get(seed % 9, ""), seed, saves, is_public)


def _through_aten(f: Function, *args: torch.Tensor) -> Any:
    """make_fx does not functionalise, so a graph that writes needs the back end after all."""
    with enable_python_dispatcher():
        module = make_fx(f, tracing_mode="fake")(*args)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in module.graph.nodes):
        return _through_backend(f, *args)
    return testing.compile_aten_graph(module, **OPTIONS)(*args)


def _through_backend(f: Function, *args: torch.Tensor) -> Any:
    """Calls the back end as Dynamo would, with a graph whose one node is the function."""
    graph = torch.fx.Graph()
    graph.output(graph.call_function(f, tuple(graph.placeholder(f"x{k}") for k in range(len(args)))))
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        fakes = [mode.from_tensor(x) for x in args]
        compiled = backend.compile_graph(torch.fx.GraphModule({}, graph), fakes, options=OPTIONS)
    return compiled(*args)


def _has_unequal_branches(module: torch.fx.GraphModule) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if str(node.target) in ("cond", "switch"))
    return any(isinstance(size, torch.SymInt) for call in calls for x in call.meta["val"] for size in x.shape)


def is_verdict(mismatch: Mismatch) -> bool:
    """Whether it is Spotweld's fault whatever PyTorch makes of the program: a wrong result, or one of these errors."""
    return mismatch.__cause__ is None or isinstance(mismatch.__cause__, spotweld.InternalError)


def make_fx_rejects(program: Program) -> bool:
    """Fake tensors refuse a few calls that eager accepts, and they enter the branches that it skips. No back end ever
    sees such a program.

    Nor is it a valid program if, at other sizes than it was written for, its branches disagree on a result's shape.
    """
    try:
        with enable_python_dispatcher():
            module = make_fx(program.function(), tracing_mode="fake")(*program.arguments().values())
    except Exception:
        return True
    return _has_unequal_branches(module)


def dynamo_rejects(tracer: str, f: Function, calls: Iterable[Iterable[Any]]) -> bool:
    """Whether Dynamo fails on the last of the calls without any compiler behind it."""
    torch.compiler.reset()
    compiled = torch.compile(f, backend="eager", fullgraph=True, dynamic=DYNAMIC_ARGUMENT.get(tracer, False))
    rejected = False
    for args in calls:
        try:
            compiled(*args)
            rejected = False
        except Exception as error:
            rejected = isinstance(error, torch._dynamo.exc.TorchDynamoException)
    return rejected


def dynamo_rejects_body(f: Function, args: Iterable[Any]) -> bool:
    """Whether a public wrapper of control flow fails in PyTorch's own symbolic trace."""
    torch.compiler.reset()
    try:
        make_fx(f, tracing_mode="symbolic")(*args)
    except Exception as error:
        return isinstance(error, torch._dynamo.exc.TorchDynamoException)
    return False


def pytorch_rejects(program: Program, tracer: str, mismatch: Mismatch) -> bool:
    """Whether the exception of a single call is PyTorch's own."""
    if is_verdict(mismatch):
        return False
    if tracer == "dynamo":
        return dynamo_rejects(tracer, program.function(), [program.arguments().values()])
    return make_fx_rejects(program)


def compile_by(tracer: str, f: Function) -> Function:
    if tracer in ("dynamo", *DYNAMIC_ARGUMENT):
        torch.compiler.reset()
        dynamic = DYNAMIC_ARGUMENT.get(tracer, False)
        return torch.compile(f, backend="spotweld", fullgraph=True, dynamic=dynamic, options=dict(OPTIONS))
    through = _through_backend if tracer == "backend" else _through_aten
    return lambda *args: through(f, *args)


def compile_program(tracer: str, program: Program) -> Function:
    """Only the back end's own tracing functionalises writes, and corrects interpolation and `max_pool1d`."""
    beyond_make_fx = any(
        step.name is None or re.search(r"sample|interp|max_pool1d|hop\.", step.code) for step in program.steps
    )
    return compile_by("backend" if tracer == "aten" and beyond_make_fx else tracer, program.function())
