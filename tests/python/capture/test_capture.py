"""`spotweld.capture`: the calling convention, and what tracing refuses."""

import collections
import contextlib
import dataclasses
import math
import threading

import pytest
import torch
import transformers
from torch import nn, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld import CaptureError
from spotweld._tools import testing

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    scale: float = 2.0
    note: str | None = None


def capture(f, *args, **kwargs):
    return spotweld.capture(f, args, kwargs, fallback=False)


def test_arguments_and_results_are_any_pytree():
    def f(nest, point, batch):
        total = nest["a"][0] + nest["a"][1][0] + point.y + batch.tokens * batch.scale
        return {"sum": [total, (point.x, None, "text", 3)], "point": Point(total, total), "max": total.max(0)}, batch

    def make():
        return {"a": [randn(3), (randn(3),)]}, Point(randn(2), randn(3)), Batch(randn(3), float(randn(())))

    program, args = capture(f, *make()), make()
    (got, batch), (want, _) = program(*args), f(*args)
    assert_close(got["sum"][0], want["sum"][0])
    assert got["sum"][1] == (args[1].x, None, "text", 3) and got["sum"][1][0] is args[1].x
    assert type(got["point"]) is Point and got["point"].x is got["point"].y is got["sum"][0]
    assert type(got["max"]) is type(want["max"]) and got["max"].indices == want["max"].indices
    assert type(batch) is Batch and batch.tokens is args[2].tokens and batch.scale == args[2].scale


def test_keywords_bind_by_the_signature():
    def f(a, /, b, *rest, c=2.0, flip=False, **more):
        return (a - b * c + sum(rest)) * more["p"] / more["q"] * (-1 if flip else 1)

    a, b, p, q = randn(4, 5).unbind()
    program = capture(f, a, b=b, p=p, q=q)
    with testing.record() as record:
        assert_close(program(b, q=p, flip=False, c=0.5, p=q, b=a), f(b, q=p, c=0.5, p=q, b=a))
        assert_close(program(a, b, p=p, q=q), f(a, b, p=p, q=q))
    assert not record.compiled
    for args, kwargs in (((a,), {}), ((a, b), {"b": b}), ((), {"a": a, "b": b})):
        with pytest.raises(TypeError):
            program(*args, **kwargs, p=p, q=q)


def test_no_inputs_unused_inputs_and_one_tensor_twice():
    assert_close(capture(lambda: torch.arange(4) + torch.tensor([1, 2, 3, 4]))(), torch.tensor([1, 3, 5, 7]))
    assert capture(lambda x: None, randn(2))(randn(2)) is None
    x, y = randn(3), randn(3)
    assert_close(capture(lambda a, unused, b: a - b, x, x, x)(x, x, y), x - y)
    assert_close(capture(torch.add, x, y)(y, y), y + y)


def test_a_graph_module_and_a_compiled_module():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), randn(2, 4)
    compiled = torch.compile(model, backend="spotweld")
    for f in (
        torch.fx.symbolic_trace(model),
        compiled,
        lambda x: compiled(x),
        torch.inference_mode()(model.forward),
        capture(model, x),
    ):
        assert_close(capture(f, randn(2, 4))(x), model(x))


def test_hugging_face_outputs_with_their_cache():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    model, ids, mask = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 5)), torch.ones(2, 5).long()
    program = capture(model, torch.zeros_like(ids), attention_mask=mask)
    mask[1, 3:] = 0
    got, want = program(attention_mask=mask, input_ids=ids), model(ids, attention_mask=mask)
    assert type(got) is type(want)
    assert_close(got.logits, want.logits)
    assert_close(got.past_key_values.layers[0].keys, want.past_key_values.layers[0].keys)


def test_writes_reach_arguments_and_count_versions():
    def f(x, y):
        x[1:].mul_(2)
        return x.add_(y), x.view(2, 2)

    x, y = randn(4), randn(4)
    before, version = x.clone(), x._version
    program = capture(f, x, y)
    assert torch.equal(x, before) and x._version == version
    whole, view = program(x, y)
    assert whole is x and view.data_ptr() == x.data_ptr() and x._version > version
    assert_close(x, f(before, y)[0])


def test_a_float_is_an_input_and_passes_for_a_float():
    def f(x, scale, eps):
        assert isinstance(scale, float)
        return torch.layer_norm(x.add(x, alpha=scale) * (scale * 0.1 * 3) ** 2, [4], eps=eps), scale + 1

    x = randn(3, 4)
    program = capture(f, x, 2.0, 1e-5)
    with testing.record() as record:
        assert_close(program(x, 0.7, 1e-5), f(x, 0.7, 1e-5))
    assert not record.compiled
    assert_close(program(x, -1.0, 0.5), f(x, -1.0, 0.5))


def test_is_compiling_only_while_tracing_and_the_random_state_stays():
    def f(x):
        return torch.dropout(x, 0.5, True) + torch.rand(64), torch.compiler.is_compiling()

    x, state = torch.ones(64), torch.get_rng_state()
    program = capture(f, x)
    assert not torch.compiler.is_compiling() and torch.equal(state, torch.get_rng_state())
    (first, was_compiling), (second, _) = program(x), program(x)
    assert was_compiling and not torch.equal(first, second)


WEIGHT = torch.nn.Parameter(randn(3), requires_grad=False)
READS = {
    "branch": lambda x: x + 1 if x.sum() > 0 else x,
    "item": lambda x: x * math.sqrt(x.abs().max().item()),
    "int": lambda x: [x, x][int(x[0] > 0)],
    "range": lambda x: sum(x for _ in range(x.argmax())),
    "text": lambda x: f"{x[0].item():.2f}",
    "numpy": lambda x: x * x.numpy()[0],
    "equal": lambda x: x if torch.equal(x, x + 1) else -x,
    "closed-over branch": lambda x: x if WEIGHT[0] > 0 else -x,
    "closed-over numpy": lambda x: x * float(WEIGHT.numpy()[0]),
    "closed-over list": lambda x: x * max(WEIGHT.tolist()),
}


@pytest.mark.parametrize("f", READS.values(), ids=READS)
def test_python_that_needs_a_tensors_value_is_refused_with_its_line(f):
    with pytest.raises(CaptureError, match=rf"(?s)test_capture.py:{f.__code__.co_firstlineno}: .*torch.cond"):
        capture(f, randn(3))


def test_a_value_that_only_returns_to_tensors_is_no_constant():
    scale = torch.tensor(2.0)

    def f(x):
        return x * x.max().item() + scale.item() + torch.tensor([scale, scale, scale]) + scale.data

    program, x = capture(f, randn(3)), randn(3)
    scale.fill_(5)
    assert_close(program(x), f(x))


def test_what_cannot_be_repeated_is_refused():
    def forgiving(x):
        with contextlib.suppress(Exception):
            return x if x.sum() > 0 else -x

    nest = []
    nest.append(nest)
    x, tagged = randn(2, 3), randn(3).as_subclass(type("Tagged", (torch.Tensor,), {}))
    for f, args, words in (
        (lambda items: items.append(items[0] + 1), ([x],), "changes a container"),
        (lambda x: x.t_(), (x,), "sizes, strides"),
        (lambda y: x.unsqueeze_(0), (x,), "sizes or strides"),
        (lambda a, b: a.add_(b), (x, x), "'a', which shares memory with 'b'"),
        (lambda a: a, (x.numpy().astype(object),), "NumPy"),
        (lambda a: a, (nest,), "contains itself"),
        (forgiving, (x,), "needs the value"),
        (lambda a: torch.manual_seed(1), (x,), "seeds the random generator"),
        (lambda a: setattr(x, "data", a + 1), (x,), "assigns to"),
        (lambda a: a * tagged, (x,), "tensor subclass"),
        (nn.LazyLinear(2), (x,), "lazy module"),
        (lambda a: {a + 1}, (x,), "in a set"),
    ):
        with pytest.raises(CaptureError, match=words):
            capture(f, *args)
    assert x.shape == (2, 3)
    with pytest.raises(TypeError, match="tuple"):
        spotweld.capture(torch.sin, x)
    with pytest.raises(ValueError, match="freeze"):
        spotweld.capture(torch.sin, (x,), frozen=True)
    with pytest.raises(spotweld.UnsupportedError, match="eig"):
        capture(lambda x: torch.linalg.eigvals(x.diag_embed()).real, x)


@pytest.mark.filterwarnings("ignore::spotweld.FallbackWarning")
def test_cond_may_close_over_tensors():
    layer, shift = nn.Linear(3, 3), randn(3)

    def f(x):
        doubled = x * 2
        return torch.cond(x.sum() > 0, lambda y: layer(y) + doubled, lambda y: y - shift, (x,))

    program = spotweld.capture(f, (randn(3),))
    shift = randn(3)
    assert_close(program(torch.ones(3)), layer(torch.ones(3)) + 2)
    assert_close(program(-torch.ones(3)), -1 - shift)


@torch.enable_grad()
def test_a_backward_pass_accumulates_gradients():
    model, twin = (nn.Sequential(nn.Linear(4, 3), nn.Tanh()) for _ in range(2))
    twin.load_state_dict(model.state_dict())

    def step(model, x):
        loss = model(x).square().sum()
        (by_hand,) = torch.autograd.grad(loss, model[0].bias, retain_graph=True)
        loss.backward()
        return loss.detach(), by_hand

    x = randn(5, 4, requires_grad=True)
    y = x.detach().requires_grad_()
    program = capture(step, model, x)
    assert x.grad is None and model[0].weight.grad is None
    for _ in range(3):
        assert_close(program(model, x), step(twin, y))
        assert_close((x.grad, model[0].weight.grad), (y.grad, twin[0].weight.grad))


@torch.enable_grad()
def test_a_checkpoint_repeats_its_dropout():
    def f(x):
        result = checkpoint(lambda y: torch.dropout(y.exp(), 0.5, True).sin(), x, use_reentrant=False)
        return result.detach(), *torch.autograd.grad(result.sum(), x)

    x = torch.zeros(256, requires_grad=True)
    result, gradient = capture(f, x)(x)
    assert 64 < result.count_nonzero() < 192
    assert_close(gradient, (result != 0) * 2 * math.cos(2))


@torch.enable_grad()
def test_a_result_that_needs_a_gradient_never_drops_it_silently():
    model, x = nn.Linear(3, 2), randn(3)
    result = capture(model, x)(x)
    assert_close(result, model(x))
    with pytest.raises(RuntimeError, match="no backward pass"):
        result.sum().backward()


def test_threads_capture_and_call_at_once():
    results = {}

    def work(k):
        x = torch.full((8,), float(k))
        program = capture(lambda x: x * k + 1, x)
        results[k] = all(torch.equal(program(x), x * k + 1) for _ in range(50))

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), True)


def test_a_body_sees_a_write_that_came_after_its_view_was_made():
    def f(x):
        view = x[1::2]
        x.mul_(2)
        return torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y + view), (torch.tensor(0), torch.zeros(2)))[
            1
        ]

    assert capture(f, torch.zeros(4))(torch.arange(4.0)).tolist() == [4, 12]
    compiled = torch.compile(f, backend="spotweld", fullgraph=True, options={"fallback": False})
    assert compiled(torch.arange(4.0)).tolist() == [4, 12]


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_programs_within_a_compiled_function(tmp_path):
    program = spotweld.capture(lambda x: x.cumsum(1), (torch.ones(2, 4),))
    program.save(tmp_path / "f.weld")
    loaded = spotweld.load(tmp_path / "f.weld")

    def outer(x):
        return loaded(program(x.sin())).cos() + program(x.T.contiguous().T)  # Other strides take another trace.

    x = torch.randn(2, 4)
    torch.testing.assert_close(torch.compile(outer, backend="spotweld")(x), outer(x))
