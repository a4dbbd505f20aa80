"""Streams, CUDA graphs, faults, memory, and work that spans devices."""

import concurrent.futures
import contextlib
import copy
import functools
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn, randn
from torch.nn import functional as F
from torch.testing import assert_close

import spotweld
from checks.comparing import Checks, agrees, blocking, captured, compiled, raises
from spotweld._tools import testing

CHECKS = Checks()


def layers(x, weight):
    """Three kernels and a library's call."""
    return ((x - x.mean(0)).softmax(1) @ weight).cumsum(1)


def lookup(table, index):
    return table[index] * 2


def cuda(*tensors):
    return [x.cuda() for x in tensors]


@contextlib.contextmanager
def native_on_the_gpu():
    """A build without LLVM leaves the CPU's part to eager."""
    with warnings.catch_warnings(), testing.record() as record:
        warnings.simplefilter("ignore", spotweld.FallbackWarning)
        yield
    assert record.ran and all("no LLVM" in reason for reason in record.fallback_operators), record.fallback_operators


def is_simulated():
    return torch.cuda.get_device_name().startswith("Simulated")


@CHECKS
def replays_read_new_arguments_and_leave_old_results():
    calls = [(randn(6, 8), randn(8, 4)) for _ in range(2)] * 4
    weight = calls[0][1].cuda()
    program = captured(layers, calls[0][0].cuda(), weight)
    results = [program(x.cuda(), weight.copy_(values)) for x, values in calls]
    assert_close([x.cpu() for x in results], [layers(*call) for call in calls])


@CHECKS
def work_follows_the_current_stream():
    x, weight = randn(6, 8), randn(8, 4)
    program = captured(layers, *cuda(x, weight))
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        late, given, other = cuda(x.normal_(), x * 0, weight)
        with torch.cuda.stream(stream):
            if not is_simulated():
                torch.cuda._sleep(10_000_000)  # Cycles, in which a kernel on another stream would read zeros.
            assert_close(program(given.copy_(late), other).cpu(), layers(x, weight))


@CHECKS
def the_user_can_capture_a_call_in_a_cuda_graph():
    x, weight = cuda(randn(6, 8), randn(8, 4))
    program, graph = captured(layers, x, weight), torch.cuda.CUDAGraph()
    program(x, weight)
    with torch.cuda.graph(graph):
        result = program(x, weight)
    for values in randn(2, 6, 8):
        x.copy_(values)
        graph.replay()
        assert_close(result.cpu(), layers(values, weight.cpu()))


@CHECKS
def threads_call_at_once():
    calls = [(randn(6, 8), randn(8, 4)) for _ in range(12)]
    program = captured(layers, *cuda(*calls[0]))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.no_grad()(lambda call: program(*cuda(*call)).cpu()), calls))
    assert_close(results, [layers(*call) for call in calls])


@CHECKS
def a_bad_index_is_raised_by_its_own_call():
    table, good, bad = cuda(randn(5), torch.tensor([1, -5]), torch.tensor([1, 5]))
    program = captured(lookup, table, good)
    with blocking("0"):
        for _ in range(2):  # The first call is also the one that is compared with eager.
            with raises(IndexError, "out of"):
                program(table, bad)
            assert_close(program(table, good).cpu(), lookup(table.cpu(), good.cpu()))


@CHECKS
def a_clamped_value_is_written_to_no_argument():
    def adds(state, table, index):
        state.add_(table[index])

    def trains(state, table, index):
        state.sub_(table[index].softmax(0).cumsum(0))

    def scatters(state, table, index):
        state.index_add_(0, index % 2, table[index])

    def divides(state, table, index):
        state.copy_(7 // (index - 5))

    table, good, bad = cuda(randn(5), torch.tensor([1, -5]), torch.tensor([1, 5]))
    for f in adds, trains, scatters, divides:
        state = torch.ones(2, device="cuda")
        program = captured(f, state, table, good)
        for _ in range(4):  # Until it is replayed as a CUDA graph.
            program(state, table, good)
        before = state.tolist()
        with blocking("0"), raises(RuntimeError, "ZeroDivision") if f is divides else raises(IndexError, "out of"):
            program(state, table, bad)
        assert state.tolist() == before, f.__name__


@CHECKS
def each_thread_gets_its_own_faults():
    table, good, bad = cuda(randn(5), torch.tensor([1, -5]), torch.tensor([1, 5]))
    program = captured(lookup, table, good)

    @torch.no_grad()
    def fails(index):
        try:
            program(table, index)
        except IndexError:
            return True
        return False

    with blocking("0"), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [good, bad] * 20)) == [False, True] * 20


@CHECKS
def out_of_memory_is_pytorchs_error_and_the_next_call_works():
    for f in lambda x: x + 1, lambda x: x.cumsum(0).flip(0)[:3]:  # For a result, and for an intermediate.
        few = torch.ones(1, device="cuda").expand(5)
        program = captured(f, few, dynamic_shapes=({0: torch.export.Dim.AUTO},))
        with raises(torch.OutOfMemoryError, "CUDA out of memory"):
            program(few[:1].expand(1 << 38))
        assert_close(program(few).cpu(), f(few.cpu()))


@CHECKS
def numbers_and_cpu_scalars_are_arguments_of_one_kernel():
    def f(x, number, scalar):
        return x * number + scalar

    x = randn(40)
    program = captured(f, x.cuda(), 0.5, torch.tensor(1.0))
    with testing.record() as record:
        for number, scalar in (0.5, torch.tensor(2.0)), (-3.0, torch.tensor(7.0)):
            assert torch.equal(program(x.cuda(), number, scalar).cpu(), f(x, number, scalar))
    assert record.launches == 2 and not record.compiled


@CHECKS
def a_misaligned_argument_is_read_and_written():
    def f(x, y):
        return x.mul_(y).sum()

    program, memory = captured(f, *cuda(randn(64), randn(64))), randn(2, 80)
    moved = memory.cuda()
    assert_close(program(moved[0, 1:65], moved[1, 3:67]).cpu(), f(memory[0, 1:65], memory[1, 3:67]))
    assert_close(moved.cpu(), memory)


@CHECKS
def a_graph_that_mixes_devices_is_split():
    def f(x, scale, total, device):
        y = (x * scale.exp().to(device)).softmax(0)
        total.add_(y.cpu() * 2)
        return y + 1, total.sum()

    x, scale, ours, theirs = randn(9), randn(9), torch.ones(9), torch.ones(9)
    with native_on_the_gpu():
        results = compiled(f, fallback=True)(x.cuda(), scale, ours, "cuda")
    assert [result.device.type for result in results] == ["cuda", "cpu"]
    assert_close((results, ours), (f(x, scale, theirs, "cpu"), theirs), check_device=False)


@CHECKS
def an_eager_operator_runs_between_kernels():
    def f(x):
        return torch.special.legendre_polynomial_p(x.tanh(), 3).cumsum(0)

    with warnings.catch_warnings(), testing.record() as record:
        warnings.simplefilter("ignore", spotweld.FallbackWarning)
        agrees(f, (randn(30),), compiled(f, fallback=True), units=64)
    assert record.launches == 2 and all(name.startswith("aten.") for name in record.fallback_operators)


@CHECKS
def branches_and_loops_follow_data():
    def f(x, limit):
        x = torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,))
        return torch.while_loop(lambda i, _: i < limit, lambda i, x: (i + 1, x.flip(0) + i), (limit * 0, x))

    program = captured(f, *cuda(randn(7), torch.tensor(2)))
    for x, limit in (randn(7) + 3, 0), (randn(7) - 3, 3):
        with torch.compiler.set_stance("force_eager"):
            agrees(f, (x, torch.tensor(limit)), program)


@CHECKS
def a_size_comes_from_data():
    def f(x):
        return x[x > 0] * 2

    program = captured(f, randn(50).cuda())
    for x in randn(50), -torch.ones(50):
        agrees(f, (x,), program)


@CHECKS
def draws_follow_the_devices_generator():
    x = torch.ones(500, device="cuda")
    program, state = captured(lambda x: F.dropout(x, 0.5), x), torch.get_rng_state()
    draws = []
    for seed in 1, 2, 1:
        torch.cuda.manual_seed(seed)
        draws += [program(x).tolist(), program(x).tolist()]
    assert draws[:2] == draws[4:] and len({tuple(draw) for draw in draws}) == 4
    assert 400 < sum(draws[0]) < 600 and torch.equal(state, torch.get_rng_state())


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(2))
        self.text = nn.Sequential(nn.Linear(8, 48), nn.LayerNorm(48), nn.GELU(), nn.RMSNorm(48))

    def forward(self, x):
        q, k, v = self.text(self.image(x).flatten(2).mT).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).log_softmax(-1)[..., 0].mean()


def _train(precision, tolerance):
    model, x = Small(), randn(2, 3, 6, 8)
    ours = copy.deepcopy(model).cuda()
    with torch.enable_grad():
        with torch.autocast("cuda", precision, enabled=precision != torch.float32):
            loss = compiled(ours)(x.cuda())
        loss.backward()
        model(x).backward()
    got, want = ([*(p.grad.cpu() for p in m.parameters()), *(b.cpu() for b in m.buffers())] for m in (ours, model))
    assert_close(got, want, rtol=tolerance, atol=tolerance)


@CHECKS
def a_model_trains():
    _train(torch.float32, 1e-4)


@CHECKS
def a_model_trains_under_autocast():
    _train(torch.float16, 1e-2)


@CHECKS
def a_whole_training_step_is_one_program():
    def steps(model, run):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)

        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        x = batch.to(model.weight.device)
        with torch.enable_grad():
            program = run(step, x)
            for _ in range(3):
                program(x)
        return [p.cpu() for p in model.parameters()]

    model, batch = nn.Linear(4, 3), randn(5, 4)
    with native_on_the_gpu():  # The optimiser counts its steps on the CPU.
        ours = steps(copy.deepcopy(model).cuda(), functools.partial(captured, fallback=True))
    assert_close(ours, steps(model, lambda step, _: step), rtol=0, atol=1e-4)


@CHECKS
def a_saved_file_runs_with_its_weights():
    model, x = Small().eval(), randn(2, 3, 6, 8)
    with tempfile.TemporaryDirectory() as folder:
        captured(copy.deepcopy(model).cuda(), x.cuda()).save(Path(folder) / "model.weld")
        loaded = spotweld.load(Path(folder) / "model.weld")
        for _ in range(3):  # It may use TF32.
            assert_close(loaded(x.cuda()).cpu(), model(x), rtol=0, atol=5e-3)


@CHECKS
def a_collective_runs_between_kernels():
    def f(x):
        y = x.softmax(0)
        dist.all_reduce(y)
        return y * 2

    if is_simulated():
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.init_process_group("fake" if is_simulated() else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = randn(33)
        assert_close(captured(f, x.cuda())(x.cuda()).cpu(), x.softmax(0) * 2)
    finally:
        dist.destroy_process_group()
