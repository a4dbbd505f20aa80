"""Attention over a cache: the schedule for few queries, and the span of keys that a mask leaves."""

import ctypes
import mmap

import pytest
import torch
import torch.nn.functional as F
from native import checked, run
from torch import arange, randn, tensor
from torch.export import Dim

import spotweld
from spotweld._tools import testing

LOWEST = torch.finfo(torch.float32).min


def library(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k.to(q.dtype), v.to(q.dtype), mask, enable_gqa=True)


def repeated(x, heads):
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).reshape(x.shape[0], heads, *x.shape[2:])


def by_hand(q, k, v, mask=None):
    k, v = (repeated(x.to(q.dtype), q.shape[1]) for x in (k, v))
    scores = (q @ k.mT / 8).tanh() * 5
    return (scores if mask is None else scores + torch.where(mask, 0.0, LOWEST)).softmax(-1).to(v.dtype) @ v


def attention_kernels(program):
    return [name for name in program.launches if "attend" in name]


@pytest.mark.parametrize(
    ("attend", "heads", "queries", "keys", "features", "dtype", "cached"),
    [
        (library, (9, 3), 1, 700, 64, torch.float32, torch.float16),
        (library, (2, 2), 3, 65, 20, torch.float64, torch.float64),
        (library, (7, 1), 1, 333, 40, torch.bfloat16, torch.bfloat16),
        (by_hand, (4, 2), 1, 200, 16, torch.bfloat16, torch.bfloat16),
        (by_hand, (8, 2), 2, 1030, 13, torch.float32, torch.bfloat16),
    ],
)
def test_few_queries_read_each_key_once_for_a_group(attend, heads, queries, keys, features, dtype, cached, monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")
    q = randn(2, heads[0], queries, features).to(dtype)
    k, v = (testing.guarded_copy(randn(2, heads[1], keys, features).to(cached)) for _ in range(2))
    mask = randn(2, heads[0], queries, keys) > 0
    mask[0, 1, 0] = False
    program = checked(attend, q, k, v, mask)
    (name,) = attention_kernels(program)
    group = f"{heads[0] // heads[1]}x" * (heads[0] > heads[1])
    assert name.endswith(f"x{group}{features}x{keys}x{features}")


def test_few_queries_over_transposed_caches():
    k, v = randn(2, 1, 2, 24, 203).mT
    assert attention_kernels(checked(by_hand, randn(1, 4, 1, 24), k, v))


def test_few_queries_spread_nan_and_infinity_as_eager_does():
    q, (k, v) = randn(1, 4, 1, 16), randn(2, 1, 4, 300, 16)
    q[0, 0, 0, 3] = k[0, 1, 299, 0] = v[0, 2, 130, 5] = torch.nan
    k[0, 3, :160, 0] = -torch.inf * q[0, 3, 0, 0].sign()
    checked(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, q, k, v)


def test_decoding_gives_the_same_bits_on_any_number_of_threads():
    args = randn(1, 6, 1, 64), *randn(2, 1, 2, 3000, 64)
    program, threads = spotweld.capture(library, args, fallback=False), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(program(*args))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


def causal(key, query, padding):
    return key <= query


def window(key, query, padding):
    return ~((key > query) | (query - key >= 70))


def padded(key, query, padding):
    return (key < query + 1) & padding[:, None, None]


def looked_up(key, query, padding):
    return torch.ones(len(key), len(key), dtype=torch.bool).tril()[query[:, 0]]


def step_with(attend, visible):
    def step(q, new, cache, start, padding):
        positions = start + arange(q.shape[2])
        k, v = (old.index_copy(2, positions, x.to(old.dtype)) for old, x in zip(cache, new, strict=True))
        return attend(q, k, v, visible(arange(k.shape[2]), positions[:, None], padding))

    return step


@pytest.mark.parametrize(
    ("attend", "visible", "queries", "first"),
    [
        (library, causal, 1, 0),
        (library, window, 1, 131),
        (library, window, 50, 131),
        (library, padded, 2, 40),
        (library, padded, 50, 40),
        (library, looked_up, 1, 0),
        (by_hand, window, 9, 131),
        (by_hand, padded, 1, 40),
    ],
)
def test_slots_that_no_query_sees_are_not_read(attend, visible, queries, first):
    q, new, cache = randn(2, 4, queries, 24), randn(2, 2, 2, queries, 24), randn(2, 2, 2, 600, 24).half()
    others = tensor(200), arange(600) >= tensor([[40], [90]])
    step = step_with(attend, visible)
    want = step(q, new, cache, *others)
    cache[..., :first, :] = cache[..., 200:, :] = torch.nan
    torch.testing.assert_close(run(step, q, new, cache, *others)[0], want)


@pytest.mark.parametrize("queries", [1, 50])
def test_the_same_schedules_with_sixteen_lanes(queries, monkeypatch):
    monkeypatch.setenv("SPOTWELD_TARGET", "emulated-avx512")
    test_slots_that_no_query_sees_are_not_read(library, padded, queries, 40)


@pytest.mark.parametrize("attend", [library, by_hand])
@pytest.mark.parametrize("queries", [3, 30])
def test_a_query_that_sees_no_key_gives_what_eager_gives(attend, queries):
    """That is zero from the library, and with a finite mask the mean of all the values."""
    q, new, cache = randn(2, 2, queries, 8), randn(2, 2, 2, queries, 8), randn(2, 2, 2, 150, 8)
    padding = arange(150) >= tensor([[0], [12]])
    checked(step_with(attend, padded), q, new, cache, tensor(10), padding)


def test_two_finite_masks_that_hide_all_keys_between_them():
    def f(q, k, v, position, padding):
        scores = (q @ k.mT).masked_fill(arange(200) > position, -1e9)
        return (scores + padding * -1e9).softmax(-1) @ v

    q, k, v = randn(1, 8), randn(200, 8) / 100, randn(200, 8)
    args = q, k, v, tensor(5), (arange(200) < 10).float()
    torch.testing.assert_close(run(f, *args)[0], f(*args))


def test_nan_behind_a_mask_spreads_as_in_eager_where_there_is_no_cache():
    q, k, v = randn(3, 1, 1, 300, 8)
    v[..., 299, 1] = torch.nan
    checked(lambda q, k, v, length: library(q, k, v, arange(300)[None] < length), q, k, v, tensor(20))
    checked(lambda q, k, v, length: library(q[:, :, :1], k, 2 * v, arange(300)[None] < length), q, k, v, tensor(20))


def test_a_cache_of_any_length_is_updated_in_place_and_its_unfilled_pages_stay_untouched():
    capacity, row_bytes = 1 << 14, 64 * 2
    memory = [mmap.mmap(-1, capacity * row_bytes, flags=mmap.MAP_PRIVATE) for _ in range(2)]
    for mapping in memory:
        mapping.madvise(mmap.MADV_NOHUGEPAGE)

    def step(q, new, k, v, start):
        positions = start + arange(q.shape[2])
        k.index_copy_(2, positions, new.half())
        v.index_copy_(2, positions, -new.half())
        return library(q, k, v, arange(capacity) <= positions[:, None])

    def touched_bytes(cache):
        pages = (ctypes.c_ubyte * (cache.nbytes // mmap.PAGESIZE))()
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(cache.data_ptr()), ctypes.c_size_t(cache.nbytes), pages) == 0
        return sum(page & 1 for page in pages) * mmap.PAGESIZE

    ours = [torch.frombuffer(mapping, dtype=torch.float16).view(1, 1, capacity, 64) for mapping in memory]
    eagers = [torch.zeros_like(cache) for cache in ours]
    example = randn(1, 3, 40, 64), randn(1, 1, 40, 64), *(cache.clone() for cache in eagers), tensor(0)
    length = {2: Dim("length", min=1, max=256)}
    program = spotweld.capture(step, example, dynamic_shapes=(length, length, None, None, None), fallback=False)
    filled = 0
    for count in (2, 123, 1, 1, 1):
        args = randn(1, 3, count, 64), randn(1, 1, count, 64)
        torch.testing.assert_close(program(*args, *ours, tensor(filled)), step(*args, *eagers, tensor(filled)))
        filled += count
    assert [touched_bytes(cache) for cache in ours] == [max(filled * row_bytes, mmap.PAGESIZE)] * 2


def test_decoding_with_dynamic_batch_queries_and_keys():
    def arguments(batch, queries, keys):
        return randn(batch, 4, queries, 16), *randn(2, batch, 2, keys, 16), randn(batch, 1, queries, keys) > -1

    batch, queries, keys = Dim("batch"), Dim("queries", max=6), Dim("keys")
    shapes = {0: batch, 2: queries}, {0: batch, 2: keys}, {0: batch, 2: keys}, {0: batch, 2: queries, 3: keys}
    program = spotweld.capture(library, arguments(3, 4, 200), dynamic_shapes=shapes, fallback=False)
    for sizes in ((2, 2, 2), (5, 6, 129), (2, 3, 2500)):
        args = arguments(*sizes)
        with testing.record() as record:
            torch.testing.assert_close(program(*args), library(*args))
        assert attention_kernels(*record.ran)


def test_a_static_cache_of_transformers_is_read_only_as_far_as_it_is_filled():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(50, (2, 13))
    mask = arange(13) >= tensor([[0], [3]])
    cache = transformers.StaticCache(config, max_cache_len=200)
    cache.early_initialization(2, 2, 8, torch.float32, torch.device("cpu"))
    cache.layers[0].keys[:, :, 13:] = cache.layers[0].values[:, :, 13:] = torch.nan
    compiled = torch.compile(model, backend="spotweld", dynamic=False, options={"fallback": False})
    with torch.no_grad():
        want = model(tokens, attention_mask=mask).logits
        for start, end in ((0, 12), (12, 13)):
            got = compiled(tokens[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
            torch.testing.assert_close(got[:, -1], want[:, end - 1])


def test_a_cache_that_the_program_makes_is_not_widened_whole():
    def f(q, new, positions):
        cache = torch.zeros(1, 1, 4096, 64, dtype=torch.float16).index_copy(2, positions, new.half())
        return library(q, cache, cache, arange(4096) <= positions[:, None]), cache

    assert checked(f, randn(1, 2, 9, 64), randn(1, 1, 9, 64).half(), arange(9)).arena_bytes < 4096 * 64


def test_a_count_in_python_does_not_keep_a_cache_from_being_updated_in_place():
    class Cache:
        rows, count = torch.zeros(4096, 64), 2

        def append(self, row):
            self.rows.index_copy_(0, arange(1) + self.count, row)
            self.count += 1
            return self.rows.sum(0)

    cache = Cache()
    append = torch.compile(cache.append, backend="spotweld")
    for total in (1, 2, 3):  # The count becomes dynamic at the second call.
        with testing.record() as record:
            assert torch.equal(append(torch.ones(1, 64)), torch.full((64,), float(total)))
        assert record.arena_bytes < cache.rows.nbytes / 8
    assert cache.count == 5
