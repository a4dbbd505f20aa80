"""flex_attention becomes one kernel, which skips what its mask hides."""

import pytest
import torch
from programs import native
from torch.export import Dim
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close

import spotweld
from spotweld._tools import testing

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
HEADS, LENGTH = 4, 150


def inputs(queries=LENGTH, keys=LENGTH, shared_heads=HEADS, dtype=torch.float32, batch=2):
    """As a model's projections leave them."""
    sizes = (queries, HEADS, 16), (keys, shared_heads, 16), (keys, shared_heads, 32)
    return tuple(torch.randn(batch, *size, dtype=dtype).transpose(1, 2) for size in sizes)


def blocks(mask, queries=LENGTH, keys=LENGTH):
    return create_block_mask(mask, None, None, queries, keys, device="cpu")


def causal(b, h, i, j):
    return i >= j


def with_lse(**options):
    def f(q, k, v):
        out, aux = flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True), **options)
        return out, aux.lse

    return f


def variants():
    document, table = torch.arange(LENGTH) // 37, torch.randn(HEADS, 2 * LENGTH)
    bias, allowed = torch.randn(HEADS, LENGTH, LENGTH), torch.rand(LENGTH, LENGTH) < 0.02
    return {
        "capped window": {
            "block_mask": blocks(lambda b, h, i, j: (i >= j) & (i - j < 20)),
            "score_mod": lambda s, b, h, i, j: (s / 3).tanh() * 3 + table[h][i - j + LENGTH],
        },
        "documents with a bias": {
            "block_mask": blocks(lambda b, h, i, j: (document[i] == document[j]) & (i > j)),
            "score_mod": lambda s, b, h, i, j: s + bias[h, i, j],
        },
        "holes and buckets": {
            "block_mask": blocks(lambda b, h, i, j: (j < 3) | ((i - j).abs() < 9)),
            "score_mod": lambda s, b, h, i, j: s + table[h, (i - j).abs() // 7],
        },
        "a stored mask": {"block_mask": blocks(lambda b, h, i, j: allowed[i, j]), "scale": 0.5},
    }


@pytest.mark.parametrize("name", variants())
def test_it_matches_eager_and_stores_no_scores(name):
    f, args = with_lse(**variants()[name]), inputs(shared_heads=2)
    compiled = native(f)
    with testing.record() as record:
        assert_close(compiled(*args), f(*args), check_stride=True)
    assert record.arena_bytes < 2 * HEADS * LENGTH * LENGTH * 2


def test_hidden_keys_are_not_read():
    """Neither before a span nor in a hole within it."""
    mask = blocks(lambda b, h, i, j: ((j > 300) & (j < 310)) | (j > 1200), 16, 1300)
    q, k, v = inputs(16, 1300, batch=1)
    want = flex_attention(q, k, v, block_mask=mask)
    v[:, :, :301] = v[:, :, 700:1100] = torch.nan
    assert_close(native(flex_attention)(q, k, v, block_mask=mask), want)


def test_decoding_in_bfloat16_at_a_position_that_changes():
    position = torch.tensor(70)
    f = with_lse(block_mask=blocks(lambda b, h, i, j: i + position >= j, 1, 300))
    args = inputs(1, 300, shared_heads=2, dtype=torch.bfloat16)
    program = spotweld.capture(f, args, fallback=False)
    for now in (70, 299, -1):
        position.fill_(now)
        assert_close(program(*args), f(*args), atol=2e-2, rtol=2e-2)


def test_a_saved_file_takes_any_length_and_any_documents(tmp_path):
    def f(q, k, v, document):
        length = q.shape[2]
        mask = blocks(lambda b, h, i, j: (document[i] == document[j]) & (i >= j), length, length)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j) / length, mask)

    def call(length):
        return *(x.contiguous() for x in inputs(length, length)), torch.randint(3, (length,)).sort().values

    length = Dim("length", min=130, max=256)
    program = spotweld.capture(f, call(LENGTH), dynamic_shapes=[{2: length}] * 3 + [{0: length}])
    program.save(tmp_path / "f.weld", targets=["avx2"])
    loaded = spotweld.load(tmp_path / "f.weld")
    for args in map(call, (131, 201)):
        assert_close(loaded(*args), f(*args))


def test_a_block_mask_is_an_argument_like_any_other():
    def by_document(size):
        document = torch.arange(LENGTH) // size
        return blocks(lambda b, h, i, j: document[i] == document[j])

    def f(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    args = inputs()
    program = spotweld.capture(f, (*args, by_document(20)), fallback=False)
    mask = by_document(64)
    assert_close(program(*args, mask), f(*args, mask))


def test_a_mask_function_with_other_defaults_is_refused():
    def f(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    masks = [blocks(lambda b, h, i, j, width=width: (i - j).abs() < width) for width in (5, 9)]
    with pytest.raises(spotweld.GuardError, match="mask"):
        spotweld.capture(f, (*inputs(), masks[0]))(*inputs(), masks[1])


@torch.enable_grad()
def test_gradients(monkeypatch):
    """Eager has those of q, k and v only on a GPU, but its kernel for them works anywhere."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    mask = blocks(causal, 24, 24)

    def loss(q, k, v, table):
        out, lse = with_lse(block_mask=mask, score_mod=lambda s, b, h, i, j: s.tanh() * table[i - j])(q, k, v)
        return out.square().sum() + lse.sum()

    args = [x.requires_grad_() for x in (*inputs(24, 24, shared_heads=2), torch.randn(24))]
    got, want = (torch.autograd.grad(f(*args), args) for f in (native(loss), loss))
    assert_close(got, want, atol=1e-4, rtol=1e-4)
