"""Work and memory that must not grow with the square of a size."""

import threading
import time

import pytest
import torch
import torch.nn.functional as F
from programs import assert_identical
from torch import randn
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld._capture import captured_program
from spotweld._tools import testing


def capture(f, *args, **options):
    return spotweld.capture(f, args, fallback=False, **options)


def bytes_written(program, *args):
    (part,) = spotweld.explain(program, *args)._account.parts
    return sum(step.bytes_written for step in part.steps)


def test_a_loop_that_fills_rows_writes_each_once():
    def f(x, h):
        out = torch.zeros_like(x)
        for i in range(20):
            out[i] = h = h * 0.5 + x[i] + out[i - 1]
        return out

    args = randn(20, 64), randn(64)
    assert_identical(f, *args, compiled=(program := capture(f, *args)))
    assert bytes_written(program, *args) < 6 * args[0].nbytes


@pytest.mark.parametrize("index", [torch.tensor([5, -1, 4000]), slice(70, 100), 3], ids=str)
@pytest.mark.parametrize("shape", [(-1,), (8192, 1)], ids=str)
def test_a_write_through_a_reshaping_view_is_in_place(index, shape):
    def f(x):
        x.view(shape)[index] += 1

    x = randn(4, 32, 64)
    assert_identical(f, x, compiled=(program := capture(f, x)))
    assert bytes_written(program, x) < x.nbytes / 8


def test_a_bad_index_through_such_a_view_raises_and_writes_nowhere():
    def f(x, rows, columns):
        x.view(16, 64)[rows, columns] = 1

    x, good = torch.zeros(4, 256), torch.tensor([1])
    program = capture(f, x, good, good.clone())
    for rows, columns in [(1, 64), (16, 0), (-17, 0), (3, -65)]:
        with pytest.raises(IndexError):
            program(x, torch.tensor([rows]), torch.tensor([columns]))
    assert not x.any()


def attention_gradients(q, k, v, mask=None, causal=False):
    result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
    return torch.autograd.grad(result.square().sum(), (q, k, v))


def heads(queries, keys, dtype=torch.float32):
    shapes = (2, 4, queries, 16), (2, 2, keys, 16), (2, 2, keys, 16)
    return [randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
@torch.enable_grad()
def test_the_gradient_of_attention_holds_one_tile_of_weights(causal):
    def f(q, k, v):
        return attention_gradients(q, k, v, causal=causal)

    queries, keys = Dim("queries", min=2), Dim("keys", min=2)
    program = capture(f, *heads(600, 700), dynamic_shapes=[{2: queries}, {2: keys}, {2: keys}])
    for args in (heads(600, 700), heads(513, 256), heads(7, 300), heads(5, 3)):
        assert_close(program(*args), f(*args), rtol=1e-4, atol=1e-4)
    with testing.record() as record:
        assert_close(capture(f, *(args := heads(1024, 1024)))(*args), f(*args), rtol=1e-4, atol=1e-4)
    assert record.arena_bytes < 2 * 4 * 1024 * 1024 * 4 / 3


@torch.enable_grad()
def test_those_tiles_take_a_mask_and_bfloat16():
    mask = torch.rand(2, 1, 300, 520) < 0.7
    mask[0, 0, 5] = False
    args = *heads(300, 520, torch.bfloat16), mask
    assert_close(capture(attention_gradients, *args)(*args), attention_gradients(*args), rtol=0.05, atol=0.05)


@pytest.mark.filterwarnings("ignore:The captured function has been traced again")
def test_variants_that_come_back_are_kept(monkeypatch):
    monkeypatch.setattr(captured_program, "_FIRST_CAPACITY", 3)
    layer, x = torch.nn.LeakyReLU(), -torch.ones(1)
    program = capture(layer, x)
    for _ in range(4):
        newest = program._traces[-1]
        for layer.negative_slope in (1.0, 2.0, 3.0, 4.0, 5.0):
            assert program(x) == -layer.negative_slope
    assert program._traces[-1] is newest


def test_a_trace_in_another_thread_takes_no_new_variant():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    program, is_tracing = capture(layer, x), threading.Event()

    def slow(x):
        is_tracing.set()
        time.sleep(0.2)
        return x + 1

    other = threading.Thread(target=capture, args=(slow, x))
    other.start()
    is_tracing.wait()
    assert_close(program(x), layer(x))
    other.join()
    assert len(program._traces) == 1
