"""What branches and loops cost, and how they fail."""

import operator
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from programs import native
from torch import cond, while_loop
from torch._higher_order_ops import associative_scan, scan
from torch.testing._internal.hop_db import hop_db

import spotweld
from spotweld._tools import testing

hop = torch.ops.higher_order
NATIVE = ("cond", "switch", "while_loop", "scan", "map", "associative_scan", "invoke_subgraph")


def captured(f, *args, **options):
    with testing.record() as record:
        program = spotweld.capture(f, args, fallback=False, cache=False, **options)
    (compiled,) = record.compiled
    return program, compiled


def repeat(n, body, *state):
    start = torch.zeros((), dtype=torch.int64)
    return while_loop(lambda i, *_: i < n, lambda i, *now: (i + 1, *body(i, *now)), (start, *state))[1:]


def in_loop(compiled):
    """The kernels that each iteration launches."""
    lines = [line.split()[0] for line in compiled.text.partition("\nsteps")[2].splitlines()[1:]]
    steps = [word for word in lines if word in ("launch", "jump")]
    first, last = steps.index("jump"), len(steps) - steps[::-1].index("jump")
    return compiled.launches[first : steps[:last].count("launch")]


@pytest.mark.parametrize("info", [x for x in hop_db if x.name in NATIVE], ids=lambda x: x.full_name)
def test_pytorchs_samples(info):
    for sample in info.sample_inputs("cpu", torch.float32):
        args = (sample.input, *sample.args)
        torch.testing.assert_close(native(info.op)(*args), info.op(*args))


def test_a_cache_is_updated_in_place():
    def f(n, cache, other, x):
        def body(i, keys):
            keys = keys.clone()
            keys[0].index_copy_(1, i[None], keys[1, :, :1] + x)
            keys[1, :, 7] = keys[0, :, 0] + 1
            flag = cond(i % 2 == 0, lambda: other.index_add_(0, i[None], x.t()).sum(), lambda: x.sum())
            keys[2, 0, i] = flag
            return (keys,)

        return repeat(n, body, cache)

    given = torch.tensor(5), torch.randn(3, 4, 1000), torch.randn(1000, 4), torch.randn(4, 1)
    program, compiled = captured(f, *given)
    ours, theirs = ([x.clone() for x in given] for _ in range(2))
    torch.testing.assert_close((program(*ours), ours), (f(*theirs), theirs))
    assert [name for name in in_loop(compiled) if "000" in name and "sum" not in name] == []


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_are_packed_outside_the_loop(freeze):
    layer = torch.nn.Linear(48, 48)

    def f(n, x):
        return repeat(n, lambda i, h: (F.conv1d(h[None], layer.weight.exp()[..., None] / 48)[0].tanh(),), x)

    given = torch.tensor(3), torch.randn(48, 64)
    program, compiled = captured(f, *given, freeze=freeze)
    torch.testing.assert_close(program(*given), f(*given))
    assert not any("exp" in name for name in in_loop(compiled))
    assert any("exp" in name for name in (compiled.prepare_launches if freeze else compiled.launches))


def test_pointwise_state_takes_one_kernel_and_the_counter_another():
    _, compiled = captured(lambda n, x: repeat(n, lambda i, a: (a.sin() + 1,), x), torch.tensor(3), torch.randn(99))
    assert len(in_loop(compiled)) == 2


def test_a_pointwise_associative_scan_is_one_kernel():
    _, compiled = captured(lambda x: associative_scan(lambda a, b: a + b + a * b, x, 0), torch.rand(100, 3))
    assert len(compiled.launches) == 1


def test_a_repeated_region_compiles_once():
    @torch.compiler.nested_compile_region
    def block(x, w):
        return (x @ w).softmax(-1)

    def layers(x, weights):
        for w in weights:
            x = block(x, w)
        return x

    few, many = (captured(layers, torch.randn(8, 32), [torch.randn(32, 32) for _ in range(n)])[1] for n in (4, 12))
    assert many.kernel_count == few.kernel_count < len(many.launches)


def test_draws_differ_between_iterations_and_follow_the_seed():
    def f(x):
        return scan(lambda c, _: (c + 1, scan(lambda d, e: (d + 1, torch.rand(2) + e), c.clone(), x)[1]), x[0] + 0, x)[
            1
        ]

    program, _ = captured(f, torch.zeros(6))
    draws = [(torch.manual_seed(seed), program(torch.zeros(6)))[1] for seed in (1, 1, 2)]
    assert torch.equal(draws[0], draws[1])
    assert torch.cat(draws[1:]).unique().numel() == 2 * 6 * 6 * 2


def test_only_what_runs_can_fault():
    table, beyond = torch.nn.Buffer(torch.randn(4, 20)), torch.nn.Buffer(torch.tensor([9, 9]))

    def f(n, x):
        def asserted():
            torch._assert_async(n != 2, "two")
            return x + 1

        x = cond(n == 1, lambda: x + table[beyond].sum(), asserted)
        return repeat(n - 3, lambda i, a: (a + table[beyond].exp().sum(1),), x)[0]

    program, _ = captured(f, torch.tensor(0), torch.zeros(2), freeze=True)
    for n, error, message in ((1, IndexError, "out of bounds"), (2, RuntimeError, "two"), (4, IndexError, "bounds")):
        with pytest.raises(error, match=message):
            program(torch.tensor(n), torch.zeros(2))
        assert program(torch.tensor(3), torch.zeros(2)).tolist() == [1, 1]


def test_a_python_int_never_wraps_around():
    def f(n):
        return while_loop(lambda i, _: n > i, lambda i, power: (i + 1, power * 3), (0, 1))[1]

    program, _ = captured(f, torch.tensor(1))
    assert program(torch.tensor(39)) == 3**39
    with pytest.raises(RuntimeError, match="more than 64 bits"):
        program(torch.tensor(40))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_an_endless_loop(saved, tmp_path):
    program, _ = captured(lambda x: while_loop(lambda a: a.sum() != 0, lambda a: (a * a,), (x,)), torch.zeros(3))
    if saved:
        program.save(tmp_path / "loop.weld", targets=["avx2"])
        program = spotweld.load(tmp_path / "loop.weld")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()  # It needs the GIL.
        program(torch.ones(3))
    assert program(torch.full((3,), 0.5))[0].tolist() == [0, 0, 0]


def test_a_region_with_an_unknown_operator_falls_back_whole():
    def f(n, x, y):
        return (
            repeat(n, lambda i, a: (torch.linalg.eigvals(a.diag_embed()).real * y[1:].add_(1).sum(),), x.sin())[0] + 1
        )

    given = torch.tensor(2), torch.randn(6), torch.randn(4)
    ours, theirs = ([x.clone() for x in given] for _ in range(2))
    with pytest.warns(spotweld.FallbackWarning, match=r"higher_order.while_loop .*: it holds aten._?linalg_eig"):
        got = spotweld.capture(f, given)(*ours)
    torch.testing.assert_close((got, ours), (f(*theirs), theirs))


@pytest.mark.parametrize(
    "finish", [torch.sum, lambda a: torch.linalg.eigvals(a.diag_embed()).abs()], ids=["native", "eager"]
)
def test_a_written_operand_may_have_no_alias(finish):
    def f(x):
        return cond(x.sum() > 0, lambda a, b: finish(a.add_(1) + b), lambda a, b: finish(a), (x[1:], x[:-1]))

    for run in (native(f, fallback=True), lambda x: spotweld.capture(f, (x,))):
        with pytest.raises(ValueError, match="'operand0' is written, and shares its memory with 'operand1'"):
            run(torch.ones(4))


def nest(depth):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    x.meta["val"] = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(2))
    if depth:
        call = graph.call_function(hop.invoke_subgraph, (graph.get_attr("inner"), "inner", x))
        call.meta["val"] = (x.meta["val"].clone(),)
        result = graph.call_function(operator.getitem, (call, 0))
    else:
        result = graph.call_function(torch.ops.aten.neg.default, (x,))
    result.meta["val"] = x.meta["val"].clone()
    graph.output((result,))
    return torch.fx.GraphModule({"inner": nest(depth - 1)} if depth else {}, graph)


def test_nesting_is_limited():
    assert testing.compile_aten_graph(nest(16), fallback=False)(torch.ones(2))[0].tolist() == [-1, -1]
    with pytest.raises(ValueError, match="nested more than 16 deep"):
        testing.compile_aten_graph(nest(17))(torch.ones(2))
