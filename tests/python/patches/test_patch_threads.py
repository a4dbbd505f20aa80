"""While one thread traces, the others have PyTorch and Python as they were."""

import concurrent.futures
import functools
import logging
import math
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from programs import native
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import spotweld
from spotweld._torch.api.fakes import compiling
from spotweld._torch.patches import patching
from spotweld._torch.patches.patching import Patch, Stage, Wrap


def in_another_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result(timeout=120)


def patched_operators(x, index):
    """Each line is traced otherwise under some patch."""
    x.index_select(0, index)
    y = (2**x.mT).tril_()
    y[0].unfold(1, 2, 2).mul_(2)
    return (
        F.interpolate(x, scale_factor=2.0, mode="linear"),
        F.max_pool1d(x.mT, 2),
        F.scaled_dot_product_attention(x, x, x),
        F.linear(x.mT, x[0].t(), x[0, 0]).flatten(1).sgn(),
        y.reshape(-1).float() * math.sqrt(x.shape[0]) * (type(x) is torch.Tensor),
    )


def ordinary_work():
    """What it sees of tracing and of eager."""
    x, index = torch.arange(48.0).view(2, 4, 6).sin(), torch.tensor([1, 0])
    seen = []
    for mode, f in (("symbolic", patched_operators), ("fake", torch.func.functionalize(patched_operators))):
        module = make_fx(f, tracing_mode=mode)(x, index)
        module.graph.eliminate_dead_code()
        summaries = [str(node.meta.get("tensor_meta")) for node in module.graph.nodes]
        seen += [str(module.graph), summaries]
    with torch.inference_mode():
        seen += [(y.tolist(), y.stride(), y.is_inference()) for y in patched_operators(x, index)]
    torch.set_rng_state(torch.get_rng_state().clone())
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    torch.optim.Adam([weight], fused=True).step()
    return [*seen, torch.nn.ReLU()(weight).tolist(), torch.backends.mkldnn.enabled]


def while_tracing(work, trace):
    """The result of `work`, which another thread does while `trace` is in the middle of recording an operator."""
    results = []

    def pause(usual, graph, op, target, *args, **kwargs):
        if target is torch.ops.aten.cos.default and not results:
            profile = sys.getprofile()
            sys.setprofile(None)
            results.append(in_another_thread(work))
            sys.setprofile(profile)
        return usual(graph, op, target, *args, **kwargs)

    with patching.applying([Patch("pause", Stage.TRACER, "", Wrap("torch.fx.Graph.create_node", pause))], ()):
        trace()
    return results[0]


def traced(x):
    return x.t().reshape(-1).cos() * math.sqrt(x.shape[0]) * (type(x) is torch.Tensor)


@pytest.mark.parametrize("front_end", ["capture", "torch.compile"])
def test_make_fx_and_eager_in_a_second_thread(front_end):
    x = torch.rand(4, 3)

    def trace():
        if front_end == "capture":
            program = spotweld.capture(traced, (x,), dynamic_shapes=[{0: Dim.AUTO}], fallback=False)
        else:
            program = native(traced, dynamic=True)
        torch.testing.assert_close(program(x), traced(x))

    with FakeTensorMode():  # PyTorch 2.11 would crash if this came first in a thread that ends.
        pass
    alone = in_another_thread(ordinary_work)
    assert while_tracing(ordinary_work, trace) == alone


def test_only_the_compiling_threads_warnings_are_ignored():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        with compiling():
            warnings.warn("from a decomposition", stacklevel=1)
            in_another_thread(lambda: warnings.warn("from another thread", stacklevel=1))
        warnings.warn("afterwards", stacklevel=1)
        assert warnings.filters == filters
    assert [str(warning.message) for warning in caught] == ["from another thread", "afterwards"]


def test_only_the_compiling_threads_log_is_ignored(monkeypatch):
    log, messages = logging.getLogger("torch._subclasses.fake_tensor"), []
    monkeypatch.setattr(log, "callHandlers", lambda record: messages.append(record.msg))
    with compiling():
        log.error("from a fake tensor")
        in_another_thread(lambda: log.error("from another thread"))
    assert messages == ["from another thread"]


def test_another_threads_change_to_a_target_stays():
    stance = torch._dynamo.eval_frame._stance
    try:
        while_tracing(
            lambda: torch.compiler.set_stance("force_eager"), lambda: spotweld.capture(torch.cos, (torch.ones(3),))
        )
        assert torch._dynamo.eval_frame._stance.stance == "force_eager"
    finally:
        torch._dynamo.eval_frame._stance = stance


def test_a_wrapper_that_is_added_during_a_trace_has_the_targets_name(monkeypatch):
    """Dynamo wraps the fused optimisers when it first runs, which may be for a `cond` in a captured function."""
    module = sys.modules["torch.optim.sgd"]
    monkeypatch.setattr(module, "_fused_sgd", module._fused_sgd)

    def wrap():
        inner = module._fused_sgd
        module._fused_sgd = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))

    while_tracing(wrap, lambda: spotweld.capture(torch.cos, (torch.ones(3),)))
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    spotweld.capture(torch.optim.SGD([weight], lr=0.5, fused=True).step, fallback=False)()
    assert weight.tolist() == [0.5, 0.5]


def test_the_first_trace_may_be_in_a_thread_that_ends():
    script = """if True:
        import threading, torch, spotweld
        capture = lambda: spotweld.capture(torch.cos, (torch.ones(3),))
        for _ in range(3):
            thread = threading.Thread(target=capture)
            thread.start(), thread.join()
            litter = [bytearray(b"x" * size) for size in range(600, 20000, 7)]
        print(capture()(torch.zeros(3)).tolist())
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1.0, 1.0, 1.0]\n"
