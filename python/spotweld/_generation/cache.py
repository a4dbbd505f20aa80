"""transformers' cache interface over tensors that the runtime owns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from spotweld._base.errors import UnsupportedError
from spotweld._generation.library import caches

Pair = tuple[torch.Tensor, torch.Tensor]  # Keys and values, each [batch, heads, length, width].


class Span(NamedTuple):
    """Where a call's tokens go in the cache."""

    begin: int
    end: int
    slots: torch.Tensor


class _Filling(caches.CacheLayerMixin):
    """Writes in place, and shows the part that is filled. So attention costs what the cache holds, in any form.

    A layer with a sliding window keeps every token too. Its mask has the window, and a conversation can go back.
    """

    is_sliding = False

    def __init__(self, pair: Pair, span: Span) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pair, self._span, self._length = pair, span, span.begin
        self.is_initialized = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        self._length = self._span.end
        self.keys, self.values = (
            held.index_copy_(2, self._span.slots, new.to(held.dtype))[:, :, : self._length].to(new.dtype)
            for held, new in zip(self._pair, (key_states, value_states), strict=True)
        )
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._span.end, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1


def filling(pairs: Sequence[Pair], span: Span) -> Any:
    return caches.Cache(layers=[_Filling(pair, span) for pair in pairs])


def with_source(own: Any, pairs: Sequence[Pair], dtype: torch.dtype) -> Any:
    """Adds the keys and values of cross-attention, which are complete."""
    cache = caches.EncoderDecoderCache(own, caches.DynamicCache())
    for index, (keys, values) in enumerate(pairs):
        layer = caches.DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = keys.to(dtype), values.to(dtype), True
        cache.cross_attention_cache.layers.append(layer)
        cache.is_updated[index] = True
    return cache


class _Recording(caches.DynamicLayer):
    """For one call, so nothing has to be joined."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.keys, self.values, self.is_initialized = key_states, value_states, True
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]


def recording() -> Any:
    return caches.Cache(layer_class_to_replicate=_Recording)


def pairs_in(cache: Any, rows: int) -> list[Pair]:
    pairs = [(layer.keys, layer.values) for layer in cache.layers]
    if not all(x is not None and x.dim() == 4 and x.shape[0] == rows for pair in pairs for x in pair):
        raise UnsupportedError(
            "the model does not cache keys and values of [batch, heads, length, width] in each layer"
        )
    return pairs


def check_kinds(config: Any) -> None:
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    for index, layer in enumerate(caches.DynamicCache(config=config).layers):
        if type(layer) not in plain and not isinstance(layer, getattr(caches, "DummyLayer", ())):
            raise UnsupportedError(
                f"its layer {index} needs a {type(layer).__name__}, but only keys and values are kept between tokens"
            )
