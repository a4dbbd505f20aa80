"""One compilation serves every size. Tensors lie against guard pages, so a stray access ends the process."""

import math

import pytest
import torch
import torch.nn.functional as F
from programs import native
from torch import nn
from torch.export import Dim

import spotweld
from spotweld._tools import testing

ROWS, COLUMNS, DEPTH = Dim("rows"), Dim("columns"), Dim("depth")
# Around vector, tile and panel widths, with the empty and the single.
EDGES = [(5, 7), (1, 1), (0, 3), (3, 0), (1, 33), (16, 48), (17, 1), (49, 15), (70, 131)]


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")


def compilations(f, compile, calls):
    """How many it takes to agree with eager on all the calls, in results and in changes to the arguments."""
    with testing.record() as record:
        compiled = compile(f, calls[0])
        for args in calls:
            ours, theirs = ([testing.guarded_copy(x) if torch.is_tensor(x) else x for x in args] for _ in range(2))
            torch.testing.assert_close(
                (compiled(*ours), ours), (f(*theirs), theirs), atol=2e-4, rtol=1e-4, equal_nan=True
            )
    return len(record.compiled)


def captured(*spec, **options):
    return lambda f, args: spotweld.capture(f, args, dynamic_shapes=spec, fallback=False, **options)


def dynamo(dynamic=True):
    return lambda f, _: native(f, dynamic)


def matrices(sizes=EDGES):
    return [(torch.randn(size),) for size in sizes]


def loops(x):
    turned = x.t().contiguous() + 1
    return turned, x.softmax(1), x.mean(0), x.sum(), x.cumsum(1), x.cumsum(0), x.sort(1), x.t().reshape(-1).exp()


def movements(x):
    joined = torch.cat([x, x.flip(1)[:, ::2]], 1)
    return joined, F.pad(x, (1, 2, 0, 1), value=3.0), x.tril(), x.repeat(2, 1) * x.shape[1], x.shape[0] * 2


def test_every_schedule_of_loops():
    assert compilations(loops, captured((ROWS, COLUMNS)), matrices()) == 1


def test_views_pads_and_joins():
    assert compilations(movements, captured((ROWS, COLUMNS)), matrices([(5, 7), (1, 1), (17, 33), (2, 16)])) == 1


def test_searches_and_extremes():
    def f(x):
        return x.argmax(1), x.amin(0), torch.searchsorted(x[0].sort().values, x), x.topk(x.shape[1] // 2), x.roll(3, 1)

    assert compilations(f, dynamo(), matrices([(5, 7), (2, 4), (33, 16), (17, 131)])) == 1


def test_a_matmul_whose_three_sizes_change():
    sizes = [(5, 7, 9), (1, 1, 1), (3, 0, 70), (0, 13, 5), (23, 1300, 49), (15, 20, 200)]
    calls = [(torch.randn(m, k), torch.randn(k, n)) for m, k, n in sizes]
    assert compilations(lambda a, b: (a @ b).relu(), captured((ROWS, DEPTH), (DEPTH, COLUMNS)), calls) == 1


def test_attention():
    def f(q, k):
        return F.scaled_dot_product_attention(q, k, k * 2, is_causal=True)

    sizes = [(2, 9, 11, 8), (4, 2, 5, 7), (2, 70, 300, 32), (3, 48, 49, 20)]
    assert compilations(f, dynamo(), [(torch.randn(b, 3, m, d), torch.randn(b, 3, n, d)) for b, m, n, d in sizes]) == 1


def test_convolution_pooling_and_resizing():
    layers = [
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, 2, 1, groups=16),
    ]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(3)).eval()
    calls = [(torch.randn(b, 3, h, w),) for b, h, w in [(2, 20, 24), (5, 17, 33), (4, 40, 21)]]
    assert compilations(model, dynamo(), calls) == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_transformer_has_about_the_kernels_of_a_static_one(freeze):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 80), nn.Linear(80, 32)

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
            mixed = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
            x = F.layer_norm(x + mixed.transpose(1, 2).reshape(x.shape), [32])
            return x + self.down(F.gelu(self.up(x)))

    model, calls = Block(), [(torch.randn(b, n, 32),) for b, n in [(3, 20), (1, 1), (1, 50), (7, 9), (0, 4)]]
    with testing.record() as record:
        assert compilations(model, captured({0: ROWS, 1: COLUMNS}, freeze=freeze), calls) == 1
        spotweld.capture(model, calls[0], freeze=freeze)
    dynamic, static = record.compiled
    assert sum("attend" in name for name in dynamic.launches) == 1
    assert len(dynamic.launches) <= len(static.launches) + 2
    assert dynamic.prepares == freeze


def test_writes_and_views_have_eagers_layout():
    def f(x, y):
        x[1:].add_(y)
        turned = x.t().masked_fill(y[:, None] > 0, 1.0)  # Eager's strides differ from the trace's here.
        return turned[1:].t(), x[:, 1]

    compiled = native(f, dynamic=True)
    with testing.record() as record:
        for rows, columns in [(5, 7), (3, 4), (33, 16)]:
            x, y = torch.randn(rows, columns), torch.randn(columns)
            torch.testing.assert_close(compiled(x.clone(), y), f(x, y), check_stride=True)
    assert len(record.compiled) == 1


def test_dynamos_second_trace_serves_all_later_sizes():
    assert compilations(lambda x: x.softmax(0), dynamo(None), matrices([(rows, 6) for rows in range(3, 9)])) == 2


def test_an_operator_that_needs_a_size_fixes_that_size_alone():
    def f(image):
        return torch.fft.rfft(image).real

    calls = [(torch.randn(b, 3, h, h),) for b, h in [(2, 9), (5, 9), (4, 9), (5, 12), (7, 12), (6, 9)]]
    assert compilations(f, dynamo(), calls) == 2


def test_what_tracing_assumed_is_checked_and_other_sizes_are_traced_again(tmp_path):
    def f(x):
        return (x + 1 if x.shape[0] > 4 else x - 1).squeeze(1)

    calls = matrices([(5, 7), (9, 2), (3, 3), (2, 5), (6, 1), (8, 3)])
    assert compilations(f, captured((ROWS, COLUMNS)), calls) == 3
    captured((ROWS, COLUMNS))(f, calls[0]).save(tmp_path / "f.weld", targets=["avx2"])
    loaded = spotweld.load(tmp_path / "f.weld")
    for args in calls:
        torch.testing.assert_close(loaded(*args), f(*args))


def test_a_pass_inserts_into_a_graph_with_sizes():
    def centre(graph):
        node = graph.find(lambda node: node.target == "aten.exp.default")[0]
        graph.replace(node, graph.insert(lambda x: x - x.sum(0) / x.shape[0], node.operands[0], before=node))

    program = spotweld.capture(
        lambda x: x[1:].exp(), (torch.randn(5, 3),), dynamic_shapes=({0: Dim("n", min=2)},), passes=[centre]
    )
    x = torch.randn(9, 3)
    torch.testing.assert_close(program(x), x[1:] - x[1:].mean(0))
