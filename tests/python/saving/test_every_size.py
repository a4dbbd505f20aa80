"""A saved program serves every size that `dynamic_shapes` declares."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim
from torch.testing import assert_close

import spotweld
from spotweld import _core
from spotweld._capture.saving.source import Source


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Its `variants` and `traces` count those of the last file."""
    write, trace = _core.save_module, Source.trace

    def counting_write(entries, *rest):
        save.variants = len(entries[0].variants)
        write(entries, *rest)

    def counting_trace(*args):
        save.traces += 1
        return trace(*args)

    def save(f, args, shapes, **options):
        save.traces = 0
        spotweld.capture(f, args, dynamic_shapes=shapes, **options).save(tmp_path / "f.weld", targets=["avx2"])
        return spotweld.load(tmp_path / "f.weld")

    monkeypatch.setattr(_core, "save_module", counting_write)
    monkeypatch.setattr(Source, "trace", counting_trace)
    return save


def agrees(f, loaded, calls):
    """Where eager raises, so must the file."""
    for args in calls:
        try:
            expected = f(*args)
        except (RuntimeError, AssertionError, IndexError, ValueError, ZeroDivisionError):
            with pytest.raises((RuntimeError, IndexError)):
                loaded(*args)
        else:
            assert_close(loaded(*args), expected)


def tensors(*ranges):
    return [(torch.randn(shape),) for shape in itertools.product(*ranges)]


def test_sizes_of_0_and_1_take_no_variant_where_nothing_asks_about_them(saved):
    def f(x):
        return (x * 2).sum(1) + x.shape[2]

    loaded = saved(f, (torch.ones(2, 3, 4, 5),), [[Dim(name) for name in "abcd"]])
    agrees(f, loaded, tensors(*[(0, 1, 3)] * 4))
    assert (saved.variants, saved.traces) == (1, 0)


def ladder(x):
    n = x.shape[0]
    return x * 5 if n == 1 else x + 1 if n < 16 else x - 1 if n < 1000 else x * x


def padded(x):
    if x.shape[0] % 4:
        x = F.pad(x, (0, 4 - x.shape[0] % 4))
    return x.view(-1, 4).sum(1)


def bucketed(x):
    width = 16
    while width < x.shape[0]:
        width *= 4
    return F.pad(x, (0, width - x.shape[0])).flip(0)


def unrolled(x):
    return sum(x[k] * k for k in range(x.shape[0]))


def special(x):
    return x * 2 if x.shape[0] == 20 else x + 1


@pytest.mark.parametrize(
    ("f", "example", "highest", "variants"),
    [
        (ladder, 1, None, 4),
        (ladder, 20, None, 4),
        (padded, 20, None, 2),
        (bucketed, 20, 1024, 4),
        (unrolled, 3, 4, 4),
        (special, 20, None, 2),
    ],
)
def test_each_branch_on_a_size_is_served(saved, f, example, highest, variants):
    loaded = saved(f, (torch.ones(example),), [{0: Dim("n", min=1, max=highest)}])
    agrees(f, loaded, tensors(n for n in (*range(1, 19), 64, 65, 999, 1000, 1024) if n <= (highest or n)))
    assert saved.variants == variants
    with pytest.raises(spotweld.GuardError):
        loaded(torch.ones(0))


def test_branches_on_several_sizes_and_on_an_int(saved):
    def f(x, y, k):
        a, b = x.shape[0], y.shape[0]
        joined = torch.cat([x, y]) if a > b else torch.cat([y, x]) if a < b else x * y
        return joined * k if a * b > 12 else joined - k if k % 2 else joined

    loaded = saved(f, (torch.ones(5), torch.ones(3), 4), [{0: Dim("a", min=2)}, {0: Dim("b", min=2)}, Dim.DYNAMIC])
    agrees(f, loaded, [(torch.randn(a), torch.randn(b), k) for a in (2, 3, 7) for b in (2, 3, 7) for k in range(4)])


def test_a_derived_size(saved):
    def f(x):
        return x[1:].view(-1, 2).sum(0) if x.shape[0] > 5 else x * 2

    loaded = saved(f, (torch.ones(9),), [{0: 2 * Dim("n", max=6) + 1}])
    agrees(f, loaded, tensors(range(1, 14, 2)))


def test_an_empty_cache(saved):
    def f(past, new):
        keys = torch.cat([past, new]) if past.shape[0] else new * 2
        return (new @ keys.T).softmax(-1), keys

    loaded = saved(f, (torch.ones(0, 4), torch.ones(1, 4)), [{0: Dim("past")}, {0: Dim("new", min=1)}])
    agrees(f, loaded, [(torch.randn(past, 4), torch.randn(new, 4)) for past in (0, 1, 5) for new in (1, 3)])


def checked(x):
    assert x.shape[0] % 3 != 1 and x.shape[0] < 9
    return x.amax(0)


@pytest.mark.parametrize(
    "f", [checked, lambda x: x.view(4, -1).sum(0), lambda x: F.avg_pool1d(x[None], 5), lambda x: x[3]]
)
def test_sizes_at_which_eager_raises_need_no_variant(saved, f):
    agrees(f, saved(f, (torch.ones(8),), [{0: Dim("n")}]), tensors(range(13)))


def test_two_named_sizes_broadcast(saved):
    loaded = saved(lambda x, y: x + y, (torch.ones(3), torch.ones(3)), [{0: Dim("a")}, {0: Dim("b")}])
    agrees(torch.add, loaded, [(torch.randn(a), torch.randn(b)) for a in range(4) for b in range(4)])


def test_automatic_sizes_are_dynamic_where_they_can_be(saved):
    linear = torch.nn.Linear(4, 2)

    def f(x, mask):
        return linear(x).squeeze(0).sum(-1).reshape(mask.shape) * mask

    loaded = saved(f, (torch.ones(1, 3, 4), torch.ones(1, 3)), [[Dim.AUTO] * 3, [Dim.AUTO] * 2])
    agrees(f, loaded, [(torch.randn(b, n, 4), torch.randn(b, n)) for b in (1, 2, 5) for n in (1, 4)])
    with pytest.raises(spotweld.GuardError):
        loaded(torch.ones(2, 3, 5), torch.ones(2, 3))


def test_an_automatic_size_that_broadcasts_stays_1(saved):
    loaded = saved(lambda x, y: x + y, (torch.ones(3, 4), torch.ones(1, 4)), [[Dim.AUTO] * 2] * 2)
    agrees(torch.add, loaded, [(torch.randn(a, n), torch.randn(1, n)) for a in (1, 5) for n in (1, 2)])


def test_an_example_that_is_a_slice_does_not_limit_the_sizes(saved):
    agrees(torch.neg, saved(lambda x: -x, (torch.ones(2, 6)[:, :3],), [{1: Dim("n")}]), tensors([2], (1, 3, 6, 50)))


def test_a_returned_size_is_a_number_in_every_variant(saved):
    def f(x):
        return (x + 1, x.shape[0], True) if x.shape[0] > 1 else (x, x.shape[0], False)

    loaded = saved(f, (torch.ones(3),), [{0: Dim("n")}])
    agrees(f, loaded, tensors(range(4)))
    assert [*map(type, loaded(torch.ones(1))[1:])] == [int, bool]


def test_an_operator_that_needs_fixed_sizes_gets_a_variant_for_each(saved):
    def f(x):
        return torch.fft.rfft(x, dim=2).real.sum(2)

    example = (torch.ones(2, 1, 5, 4),)
    loaded = saved(f, example, [{0: Dim("n", min=2), 2: Dim("h", min=4, max=6)}])
    agrees(f, loaded, tensors((2, 3), [1], (4, 5, 6), [4]))
    with pytest.raises(spotweld.UnsupportedError, match=r"(?s)x.shape\[2\] is \d.*test_every_size.py:\d+"):
        saved(f, example, [{2: Dim("h", min=4)}])


def test_a_loop_over_a_size_is_refused_soon_with_its_line(saved, tmp_path):
    def f(x):
        start = 0
        while start < x.shape[0]:
            start += 8
        return x * start

    with pytest.raises(spotweld.UnsupportedError, match=r"(?s)64 variants.*x.shape\[0\] is \d.*: while start < x.sh"):
        saved(f, (torch.ones(20),), [{0: Dim("n", min=2)}])
    assert saved.traces < 8 and not (tmp_path / "f.weld").exists()


@pytest.mark.parametrize(
    ("other", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, spotweld.CaptureError, r"x.sum\(\) > 0.*x.shape\[0\] is 9"),
        (lambda x: torch.linalg.eigvals(x.diag_embed()).real, spotweld.UnsupportedError, r"eig.*x.shape\[0\] is 9"),
        (lambda x: (x, x), spotweld.UnsupportedError, "type, length or keys of the result"),
    ],
)
def test_a_branch_that_cannot_be_saved_is_refused(saved, other, error, words):
    with pytest.raises(error, match=f"(?s){words}"):
        saved(lambda x: other(x) if x.shape[0] > 8 else x + 1, (torch.ones(3),), [{0: Dim("n")}])


def test_a_flag_that_one_size_sets_and_another_reads_is_refused(saved):
    state = {"long": False}

    def f(x):
        if x.shape[0] > 8:
            state["long"] = True
            return x + 1
        return x * (2 if state["long"] else 3)

    with pytest.raises(spotweld.UnsupportedError, match=r"sets \"state\['long'\]\""):
        saved(f, (torch.ones(3),), [{0: Dim("n")}])
    assert state == {"long": False}


def test_what_a_pass_assumes_of_a_size_takes_a_variant(saved):
    def rewrite(graph):
        for node in graph.find(lambda node: node.target == "aten.neg.default"):
            negated = graph.insert(lambda x: 0 - x if x.shape[0] > 4 else x * -1, node.operands[0], before=node)
            graph.replace(node, negated)

    agrees(torch.neg, saved(lambda x: -x, (torch.ones(6),), [{0: Dim("n")}], passes=[rewrite]), tensors(range(7)))


@pytest.mark.parametrize(("combine", "highest", "variants"), [(torch.maximum, None, 2), (torch.matmul, 3, 3)])
def test_a_generic_scan_keeps_its_length_dynamic_if_it_is_pointwise(saved, combine, highest, variants):
    def f(x):
        return associative_scan(lambda a, b: combine(a, b), x, 0, reverse=True, combine_mode="generic")

    loaded = saved(f, (torch.ones(3, 2, 2),), [{0: Dim("n", min=1, max=highest)}])
    agrees(f, loaded, tensors((1, 2, highest or 7), [2], [2]))
    assert saved.variants == variants


def ids(*shape):
    return torch.randint(32, shape)


SMALL = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1}


def test_llama_reads_a_prompt_and_decodes_behind_a_static_cache(saved):
    config = transformers.LlamaConfig(**SMALL, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.LlamaForCausalLM(config).eval()
    cache = transformers.StaticCache(config, max_cache_len=16)
    cache.early_initialization(1, 1, 4, torch.float32, "cpu")

    def step(tokens):
        return model(tokens, cache=cache).logits

    loaded = saved(step, (ids(1, 1),), [{1: Dim("n", min=1, max=16)}])
    assert saved.variants == 2 and cache.get_seq_length() == 0
    for lengths in ((5, 1, 1, 3), (1, 2, 1)):
        agrees(step, loaded, [(ids(1, n),) for n in lengths])
        cache.reset()
        loaded.reset()


def test_t5_takes_a_single_token(saved):
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()

    def f(source, target):
        return model(source, decoder_input_ids=target, use_cache=False).logits

    loaded = saved(f, (ids(1, 6), ids(1, 1)), [{1: Dim("source", min=2)}, {1: Dim("target", min=1)}])
    agrees(f, loaded, [(ids(1, a), ids(1, b)) for a, b in ((2, 1), (9, 1), (3, 4))])


def test_mamba_takes_every_length(saved):
    model = transformers.MambaForCausalLM(transformers.MambaConfig(**SMALL, state_size=2)).eval()

    def f(tokens):
        return model(tokens, use_cache=False).logits

    loaded = saved(f, (ids(2, 20),), [{1: Dim("n", min=2, max=128)}])
    agrees(f, loaded, [(ids(2, n),) for n in (2, 3, 15, 32, 128)])
    assert saved.variants <= 2


def test_a_size_that_only_tracing_fails_at_is_not_left_out(saved):
    def f(x):
        x = x * 2 if x.shape[0] == 1 else x
        return torch.batch_norm(x, None, None, torch.zeros(4), torch.ones(4), True, 0.1, 1e-5, False)

    f(torch.ones(1, 4))
    with pytest.raises(spotweld.UnsupportedError, match=r"(?s)works in eager.*torch.batch_norm.*x.shape\[0\] is 1"):
        saved(f, (torch.ones(3, 4),), [{0: Dim("n", min=1)}])


def test_a_proof_that_takes_too_many_searches_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr("spotweld._capture.saving.remainder._MAX_SEARCHES", 1)
    shapes = [{0: torch.export.Dim("n", min=1, max=9)}]
    program = spotweld.capture(lambda x: x + 1 if x.shape[0] > 3 else x * 2, (torch.ones(5),), dynamic_shapes=shapes)
    with pytest.raises(spotweld.UnsupportedError, match="too intricate"):
        program.save(tmp_path / "f.weld")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_the_layout_of_a_branchs_result_takes_no_variant(saved, order):
    def f(x):
        return torch.ops.higher_order.cond(x.sum() > 0, lambda y: (y + 1,), lambda y: (y * 2,), (x.permute(order),))[0]

    loaded = saved(f, (torch.ones(2, 3, 4),), [[Dim(name) for name in "abc"]])
    agrees(f, loaded, tensors(*[(0, 1, 3)] * 3))
    assert saved.variants == 1


def asserts(y):
    assert y.shape[0] > 3
    return y * 2


@pytest.mark.parametrize("last", [asserts, torch.argmax, lambda y: y[:3] + y[:2].sum() * torch.ones(3)])
def test_unrelated_sizes_do_not_divide_those_at_which_a_function_raises(saved, last):
    def f(x, y):
        return x.permute(2, 0, 1).double() * 2, last(y)

    loaded = saved(f, (torch.ones(2, 3, 4), torch.ones(5)), [[Dim(name) for name in "abc"], [Dim("n")]])
    agrees(f, loaded, [(x, torch.randn(n)) for (x,) in tensors(*[(0, 1, 3)] * 3) for n in range(6)])
    assert saved.traces <= 6
