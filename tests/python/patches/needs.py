"""For each patch, a program that needs it. test_patch_needs.py runs each with its patch, and then without.

A probe in NEEDS fails without its patch. One in SAVINGS takes more calls of Python functions.
"""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from programs import assert_identical, native
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld._tools import testing
from spotweld._torch.patches import shapes
from spotweld._torch.tracing.tracer import Tracer

NEEDS, SAVINGS = {}, {}
hop = torch.ops.higher_order


def needs(name, probes=NEEDS):
    return lambda probe: probes.setdefault(name, probe)


def small(*shape):
    return torch.randint(-3, 4, shape).float()


def capture(f, *args, **options):
    return spotweld.capture(f, args, fallback=False, **options)


def captured_like_eager(f, *args):
    assert_identical(f, *args, compiled=capture(f, *args))


def one_trace_serves(f, *calls, lowest=0):
    """Each call is a tensor or a tuple of them. The first is the example, and all its sizes above 1 are dynamic."""
    calls = [args if isinstance(args, tuple) else (args,) for args in calls]
    marks = [{dim: Dim.AUTO(min=lowest) for dim, size in enumerate(x.shape) if size > 1} for x in calls[0]]
    program = capture(f, *calls[0], dynamic_shapes=marks)
    with mock.patch.object(Tracer, "trace", side_effect=AssertionError("it was traced again")):
        for args in calls:
            assert_identical(f, *args, compiled=program)


def trace(f, *shapes_of_arguments, symbolic=False):
    """Without compiling it."""
    tracer = Tracer(lambda: None)

    def fake(shape):
        shape = [shapes.new_size(tracer.shape_env, size, 2, None) if symbolic else size for size in shape]
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        return tracer.fake_with(torch.device("cpu"), torch.float32, shape, strides, 0)

    def body():
        inputs = [tracer.add_input(x) for x in fakes]
        return inputs, [f(*(x.traced for x in inputs))]

    fakes = [*map(fake, shapes_of_arguments)]
    return tracer.trace(body).module.graph


def gradients_like_eager(f, *args):
    def gradients(function):
        leaves = [x.clone().requires_grad_() for x in args]
        return torch.autograd.grad(function(*leaves).sum(), leaves)

    with torch.enable_grad():
        assert_close(gradients(native(f)), gradients(f))


def write_through_windows(x):
    y = x + 1
    y.unfold(0, 2, 3).mul_(2)
    return y


@needs("modes")
def _():
    assert_identical(write_through_windows, small(7), compiled=native(write_through_windows, dynamic=True))


@needs("strides of results")
def _():
    captured_like_eager(lambda x: x + (2 ** x.t()).is_contiguous(), small(3, 4))


@needs("strides of max_pool1d")
def _():
    captured_like_eager(lambda x: F.max_pool1d(x, 2), small(2, 6, 3).mT)


@needs("strides of writes")
def _():
    captured_like_eager(lambda x: (x.t() + 1).tril_(), small(3, 4))


@needs("writes through views")
def _():
    captured_like_eager(write_through_windows, small(7))


@needs("attention")
def _():
    def f(x, keys):
        return F.scaled_dot_product_attention(x.transpose(1, 2), keys * 0, keys)

    one_trace_serves(f, (small(2, 6, 5, 8), small(2, 5, 4, 8)))


@needs("interpolation")
def _():
    graph = trace(lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), (1, 2, 4, 4))
    assert graph.find_nodes(op="call_function", target=torch.ops.aten.upsample_bilinear2d.default)


@needs("unused checks")
def _():
    def f(x, index):
        x.index_select(0, index)
        return x + 1

    with pytest.raises(IndexError, match="out of bounds"):
        native(f, dynamic=True)(small(3), torch.tensor([0, 5]))


@needs("one_hot")
def _():
    program = capture(lambda labels: F.one_hot(labels, 3), torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="smaller than num_classes"):
        program(torch.tensor([0, 5]))


@needs("istft")
def _():
    spectrum = torch.ones(3, 4, dtype=torch.complex64)
    program = capture(lambda window: torch.istft(spectrum, 4, 2, window=window), torch.ones(4))
    with pytest.raises(RuntimeError, match="window overlap add min"):
        program(torch.zeros(4))


@needs("unique slices")
def _():
    captured_like_eager(lambda x: x.unique(dim=-1), small(2, 30))


@needs("lstsq")
def _():
    a, b = torch.eye(3, 2), small(3)
    assert_close(capture(torch.linalg.lstsq, a, b)(a, b), torch.linalg.lstsq(a, b))


@needs("saved sparse matrices")
@torch.enable_grad()
def _():
    def f(values):
        matrix = torch.sparse_coo_tensor(torch.tensor([[0, 1], [1, 1]]), values, (2, 2), check_invariants=False)
        return torch.autograd.grad(torch.sparse.mm(matrix.coalesce(), torch.ones(2, 3)).sum(), values)

    captured_like_eager(f, torch.ones(2, requires_grad=True))


@needs("batched_nms")
def _():
    ops = pytest.importorskip("torchvision.ops")

    def f(boxes, scores):
        return ops.batched_nms(boxes[scores > 0], scores[scores > 0], (scores > 1)[scores > 0].long(), 0.5)

    captured_like_eager(f, torch.rand(9, 4).sort().values, torch.arange(9.0) / 4)


@needs("NumPy arguments")
def _():
    x = small(3)
    assert_close(capture(lambda array: torch.from_numpy(array) + 1, x.numpy())(x.numpy()), x + 1)


@needs("gradient of index_fill")
def _():
    index = torch.tensor([0, 2, 0])
    value = small().requires_grad_()
    with torch.enable_grad():  # Without `fullgraph`, Dynamo allows no size that data decides.
        filled = torch.compile(lambda value: torch.ones(4).index_fill(0, index, value), backend="spotweld")
        with testing.record() as record:
            filled(value).sum().backward()
    assert value.grad == 2 and len(record.ran) == 2


@needs("gradient of sgn")
def _():
    gradients_like_eager(lambda x, y: x.sgn() * y, small(4), small(4))


@needs("masked_select")
def _():
    captured_like_eager(lambda x, mask: x.masked_select(mask), small(3), torch.ones(4, 3, dtype=torch.bool))


@needs("gradient of while_loop")
def _():
    def f(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * x), (torch.tensor(0), x))[1]

    gradients_like_eager(f, torch.rand(3))


@needs("writes in bodies")
def _():
    def write(a):
        torch.mul(a, 2, out=a)
        return (a + 1,)

    x = torch.ones(3)
    capture(lambda x: hop.cond(x.sum() > 0, write, lambda a: (a - 1,), (x,)), x)(x)
    assert x.tolist() == [2, 2, 2]


@needs("sizes of branches")
def _():
    def f(x):
        chosen = hop.cond(x.sum() > 0, lambda a: (a.reshape(-1, 2).flip(1).flatten(),), lambda a: (a + 1,), (x,))[0]
        return chosen * 2 if chosen.shape[0] > 2 else chosen

    one_trace_serves(f, small(6), small(10))


@needs("bodies traced once", SAVINGS)
def _():
    trace(lambda x: hop.cond(x.sum() > 0, lambda a: (a.sin(),), lambda a: (a.cos(),), (x,))[0], (3,))


@needs("conversions in bodies")
def _():
    captured_like_eager(lambda x: torch.cond(x.sum() > 0, lambda: x.double() + 1, lambda: x.double() - 1), small(3))


@needs("fast functionalisation", SAVINGS)
@needs("fast recording", SAVINGS)
def _():
    trace(lambda x: x.sin().sin().sin().sin().sin().sin(), (3,))


@needs("fast batch norm", SAVINGS)
def _():
    FakeTensorMode.cache_clear()
    trace(lambda x: F.batch_norm(x, x[0, :, 0], x[1, :, 0]), (2, 3, 4))


@needs("no summaries", SAVINGS)
def _():
    trace(lambda x: x.t().t().t().t().t().t(), (3, 4), symbolic=True)


@needs("repeated arithmetic", SAVINGS)
def _():
    def f(x):
        for _ in range(6):
            x = x.reshape(-1, 4).reshape(x.shape)
        return x

    with torch.no_grad():
        spotweld.capture(f, (torch.randn(2, 3, 4),), dynamic_shapes=[{0: Dim("batch", min=1), 1: Dim("rows", min=1)}])


@needs("lazy modules", SAVINGS)
def _():
    trace(torch.sin, (3,))


@needs("symbols from sizes")
def _():
    def f(x):
        columns, y = x.shape[1], x + 1
        return hop.cond(y.sum() > 0, lambda a: (a + columns,), lambda a: (a * 2,), (y.sum(),))[0]

    assert not trace(f, (3, 4), symbolic=True).find_nodes(op="call_function", target=torch.ops.aten.sym_stride.int)


@needs("constant sizes in bodies")
def _():
    def f(x, y):
        n = y.shape[0]
        y = y + torch.ones(4)
        return y, hop.cond(x.sum() > 0, lambda a: (a + n * a.shape[0],), lambda a: (a * 2,), (x,))

    one_trace_serves(f, (small(3), small(4)))


@needs("no effect tokens")
def _():
    def f(x):
        torch.ops.aten._print("from the program")
        return x + 1

    assert trace(f, (3,)).find_nodes(op="call_function", target=torch.ops.aten._print.default)


@needs("compiling flag")
def _():
    assert capture(lambda x: x + torch.compiler.is_compiling(), torch.zeros(1))(torch.zeros(1)) == 1


def loop_over_outer_limit(x, limit):
    return torch.while_loop(lambda i, _: i < limit, lambda i, x: (i + 1, x.flip(0) + i), (limit * 0, x))


@needs("stance")
def _():
    with torch.compiler.set_stance("force_eager"):
        captured_like_eager(loop_over_outer_limit, small(7), torch.tensor(2))


@needs("Dynamo in a trace")
def _():
    def adding(step):
        return lambda x: torch.cond(x.sum() > 0, lambda: x + step, lambda: x - 1)

    x = torch.ones(3)
    for step in (0.5, 1.5):
        assert_close(capture(adding(step), x)(x), x + step)


@needs("guards of bodies")
def _():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1 if x.shape[0] % 2 else x * 3, torch.neg, (x,))

    program = capture(f, torch.ones(7), dynamic_shapes=[{0: Dim.AUTO}])
    assert_close(program(torch.ones(8)), torch.full((8,), 3.0))


@needs("slices as operands")
def _():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, torch.neg, (x,))

    program = capture(f, torch.ones(5, 4)[:, 1:3], dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    for x in (torch.ones(5, 4)[:, 1:3], torch.arange(28.0).view(7, 4)[:, 1:]):
        assert_close(program(x), x + 1)


@needs("sizes of 0 in bodies")
def _():
    def f(x):
        return torch.cond(x.sum() >= 0, lambda x: x.sum() + (1 if x.numel() else 5), torch.sum, (x,))

    program = capture(f, torch.ones(3), dynamic_shapes=[{0: Dim.AUTO(min=0)}])
    assert program(torch.ones(3)) == 4 and program(torch.ones(0)) == 5


@needs("rounding to tens")
def _():
    program = capture(lambda x: x + round(x.shape[0], -1), torch.ones(7), dynamic_shapes=[{0: Dim.AUTO}])
    for size in (7, 25, 35):
        assert_close(program(torch.zeros(size)), torch.zeros(size) + round(size, -1))


@needs("inference mode")
def _():
    captured_like_eager(torch.inference_mode()(lambda x: x[1:].mul_(2) + x[:-1]), small(3))


@needs("random state")
def _():
    def step(x):
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    x = torch.ones(99, requires_grad=True)
    with torch.enable_grad():
        result, gradient = capture(step, x)(x)
    assert torch.equal(gradient, 2 * result)


def steps_like_eager(make_optimizer, tolerance):
    def stepper():
        weight = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        optimizer = make_optimizer([weight])

        def step(gradient):
            weight.grad = gradient.clone()
            optimizer.step()
            optimizer.zero_grad()
            return weight.detach().clone()

        step(gradient)
        return step

    gradient = torch.ones(3, dtype=torch.float64)
    assert_close(capture(stepper(), gradient)(gradient), stepper()(gradient), rtol=tolerance, atol=0)


@needs("step counts")
def _():
    steps_like_eager(torch.optim.Adam, 1e-12)


@needs("fused optimisers")
def _():
    steps_like_eager(lambda weights: torch.optim.SGD(weights, momentum=0.5, fused=True), 1e-12)


@needs("optimisers that branch")
def _():
    steps_like_eager(torch.optim.RAdam, 1e-12)


@needs("repeated regions")
def _():
    block = torch.compiler.nested_compile_region(lambda x: x.sin() + 1)
    assert len(trace(lambda x: block(block(x)), (3,)).find_nodes(op="call_function", target=hop.invoke_subgraph)) == 2


def in_a_group(work):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        work()
    finally:
        dist.destroy_process_group()


@needs("collectives")
def _():
    def f(x):
        y = x + 1
        dist.all_reduce(y)
        return y

    in_a_group(lambda: captured_like_eager(f, small(3)))


@needs("DistributedDataParallel")
def _():
    def refuse():
        with pytest.raises(spotweld.CaptureError, match="DistributedDataParallel communicates"):
            capture(nn.parallel.DistributedDataParallel(nn.Linear(2, 2)), small(2))

    in_a_group(refuse)


@needs("floats stay numbers")
def _():
    def f(x, scale):
        return (x * scale).clamp(max=scale), torch.full((2,), scale)

    compiled = native(f, dynamic=True)
    with testing.record() as record:
        for scale in (0.5, 1.5, 2.5):
            assert_identical(f, small(3), scale, compiled=compiled)
    assert len(record.ran) == 1


@needs("autocast in backward")
def _():
    def f(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    x, w = torch.full((2, 3), 1001.0), torch.ones(3, 2, requires_grad=True)
    with torch.enable_grad():
        with torch.autocast("cpu", torch.bfloat16):
            loss = native(f)(x, w).sum()
        loss.backward()
    assert w.grad.eq(2002).all()


@needs("recomputed operands")
def _():
    first, second, saved = small(16, 40).requires_grad_(), small(40, 16).requires_grad_(), []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        native(lambda x: F.gelu(x @ first) @ second)(small(24, 16))
    assert sum(tensor.numel() == 24 * 40 for tensor in saved) == 1


@needs("overlap of fixed sizes")
def _():
    def f(x, y):
        x.add_(1)
        return y.reshape(4, 2) + torch.ones(4, 2) * x * y

    x = small(4, 2)
    assert_identical(f, x, x[...], compiled=native(f, dynamic=True))


@needs("overlap of shared arguments")
def _():
    def run(f):
        x = torch.arange(12.0).view(4, 3)[:, 1:]
        return f(x, x[1:])

    def f(x, rows):
        rows.add_(100)
        return x * 2

    assert_close(run(native(f)), run(f))


@needs("views of shared arguments")
def _():
    def f(x, y):
        x.add_(1)
        return y[1:], x[::2]

    base, compiled = torch.arange(9.0), native(f)
    compiled(small(4), small(6))
    assert_identical(f, base[1:5], base[3:], compiled=compiled)


@needs("plain numbers")
def _():
    captured_like_eager(lambda x, scale: x * scale if isinstance(scale, float) else x, small(3) + 5, 0.5)


@needs("type")
def _():
    captured_like_eager(lambda x: x + (type(x) is torch.Tensor), small(3))


@needs("text of tensors")
def _():
    with pytest.raises(spotweld.CaptureError, match="needs the value"):
        capture(lambda x: x + len(str(x)), small(3))


@needs("tolist")
def _():
    captured_like_eager(lambda x: x * (x + 1).tolist()[0], small(3))


@needs("recurrent layers")
def _():
    gru, x = nn.GRU(2, 3, num_layers=2, dropout=1.0).requires_grad_(False), small(2, 1, 2)
    assert_close(capture(gru, x)(x), gru(x))


@torch.library.custom_op("needs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@needs("custom operators")
def _():
    spotweld.register_decomposition(twice, lambda x: x + x)
    captured_like_eager(lambda x: twice(x), small(3))


@needs("code that Dynamo runs")
def _():
    layer, x = nn.LeakyReLU(0.5), -torch.ones(3)
    program = capture(lambda x: torch.cond(x.sum() < 0, lambda: layer(x), lambda: x + 1), x)
    layer.negative_slope = 0.25
    assert_close(program(x), layer(x))


@needs("square roots")
def _():
    one_trace_serves(lambda x: x * math.sqrt(x.shape[0]), small(4), small(16))


@needs("division by a size")
def _():
    program = capture(lambda x: x.sum() + 6 % x.shape[0] * 0, small(3), dynamic_shapes=[{0: Dim.AUTO}])
    with pytest.raises(ZeroDivisionError):
        program(small(0))


@needs("symbolic scales")
def _():
    one_trace_serves(lambda x: F.interpolate(x, scale_factor=x.shape[0]), small(2, 1, 3))


@needs("generic scans")
def _():
    def f(x):
        return associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic")

    one_trace_serves(f, small(5, 3), small(8, 3))


@needs("solving for sizes")
def _():
    def f(x):
        x[-3:9, 1:].tril_()
        return x + 1

    marks = [dict.fromkeys((0, 1), Dim.AUTO(min=1))]
    program = capture(f, small(3, 3), dynamic_shapes=marks)
    for x in (small(67, 67), small(67, 1), small(5, 4)):
        assert_identical(f, x, compiled=program)


@needs("layouts by example")
def _():
    one_trace_serves(lambda x: torch.cat([x, x], 1), small(2, 6, 3, 4).contiguous(memory_format=torch.channels_last))


@needs("sizes of 0 and 1")
def _():
    one_trace_serves(lambda x: x.t()[1:].sum(1), small(3, 4), small(1, 1), small(0, 2))


@needs("computed sizes of 0 and 1")
def _():
    one_trace_serves(lambda x: x[2:] + x, small(3, 4), small(3, 7))


@needs("signs of indices")
def _():
    def f(x, y):
        end = x[-y.shape[0] :]
        return end + 1 if end.storage_offset() > 0 else end * 2

    one_trace_serves(f, (small(7), small(3)))


@needs("copies for any size")
def _():
    one_trace_serves(lambda x: x.t().reshape(-1).cumsum(0), small(3, 4), small(1, 4), small(3, 1))


@needs("late assumptions")
def _():
    def f(x):
        return x.roll(3, 2)

    def image(height):
        return small(2, 3, height, 4).contiguous(memory_format=torch.channels_last)

    compiled = native(f, dynamic=True)
    for height in (5, 7, 3):
        assert_identical(f, image(height), compiled=compiled)
