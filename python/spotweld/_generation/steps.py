"""A model's own `forward` as the functions that the runtime calls. docs/format.md specifies them."""

import copy
import dataclasses
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from spotweld._base.errors import UnsupportedError
from spotweld._generation import attention, cache, rotary
from spotweld._generation.cache import Pair
from spotweld._generation.library import caches
from spotweld._generation.sources import SourceForm
from spotweld._torch.api.dynamo import is_compiled

CHUNK = 256  # The most tokens in one call. Products reach their full speed well below it, and memory grows with it.


@dataclasses.dataclass(frozen=True)
class Step:
    """What `capture` takes."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    marks: tuple[Any, ...]


def copy_with(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """It has modules and settings of its own, and each tensor is converted instead of copied."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    result = copy.deepcopy(model, {id(tensor): convert(tensor) for tensor in tensors}).eval()
    own = vars(model).get("forward")
    if is_compiled(own) and own.__wrapped__ == types.MethodType(type(model).forward, model):
        del result.forward  # It would call the original.
    return result


def _paired(tensors: Sequence[torch.Tensor]) -> list[Pair]:
    return list(zip(tensors[::2], tensors[1::2], strict=True))


class Steps:
    def __init__(self, model: Any, source: SourceForm | None, halves_cache: bool) -> None:
        """`source` is for an encoder-decoder. With `halves_cache`, keys and values have at most 16 bits."""
        cache.check_kinds(model.config)
        self.model = copy_with(model, lambda tensor: tensor)
        attention.install(self.model)
        rotary.keep_steady(self.model)
        self._steady_length = rotary.steady_length(model)
        self.source = source
        self._halves_cache = halves_cache
        self._parameters = frozenset(inspect.signature(model.forward).parameters)
        self.prefix = "" if source is None else "decoder_"
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        self.takes_positions = f"{self.prefix}position_ids" in self._parameters
        self._dtype: torch.dtype = model.dtype
        if self._cache_name not in self._parameters:
            raise UnsupportedError("its forward takes no cache")
        self.memory: list[torch.Tensor] = []  # Of the example source, and not yet rounded for the cache.
        if source is not None:
            encoded = self._run_encoder(*source.example())
            self._encoded_class = type(encoded)
            self.memory = self._memory_of(encoded[0], *source.example()[1:])

    def _stored(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if self._halves_cache and dtype.itemsize > 2 else dtype

    def _logits(self, tokens: torch.Tensor, mask: torch.Tensor, kept: Any, **more: Any) -> Any:
        given = {f"{self.prefix}input_ids": tokens, f"{self.prefix}attention_mask": mask, self._cache_name: kept}
        return self.model(**given, **more, use_cache=True, return_dict=True).logits

    def _context(self, memory: Sequence[torch.Tensor]) -> dict[str, Any]:
        if self.source is None:
            return {}
        context = {"encoder_outputs": self._encoded_class(memory[0])}
        return context | ({"attention_mask": memory[1]} if self.source.has_mask else {})

    def _run_encoder(self, source: torch.Tensor, *mask: torch.Tensor) -> Any:
        assert self.source is not None
        return self.model.get_encoder()(**self.source.for_encoder(source, *mask), return_dict=True)

    def _memory_of(self, encoded: torch.Tensor, *mask: torch.Tensor) -> list[torch.Tensor]:
        """The decoder computes cross-attention's keys and values in its first call. The compiler drops the rest."""
        memory = [encoded, *(x.clone() for x in mask)]
        kept = caches.EncoderDecoderCache(cache.recording(), cache.recording())
        start = torch.zeros(1, 1, dtype=torch.int64)
        self._logits(start, start == 0, kept, **self._context(memory))
        return [*memory, *(x for pair in cache.pairs_in(kept.cross_attention_cache, 1) for x in pair)]

    def _as_stored(self, memory: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        plain = 0 if self.source is None else 1 + self.source.has_mask
        return [(x if k < plain else x.to(self._stored(x.dtype))).contiguous() for k, x in enumerate(memory)]

    def encode(self, source: torch.Tensor, *mask: torch.Tensor) -> list[torch.Tensor]:
        """The encoder's result, any mask, and the keys and values of cross-attention."""
        return self._as_stored(self._memory_of(self._run_encoder(source, *mask)[0], *mask))

    def ignores_source_mask(self) -> bool:
        """For features, whose mask is not compiled in. That is right only if the encoder makes nothing of it."""
        if self.source is None or self.source.has_mask or self.source.preprocess is not None:
            return False
        (features,) = self.source.example()
        try:
            encoded = self._run_encoder(features, (torch.arange(features.shape[-1]) < features.shape[-1] // 2)[None])
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False
        return torch.allclose(encoded[0], self.memory[0], rtol=1e-4, atol=1e-5)

    def decode(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        mask: torch.Tensor,
        keep: torch.Tensor,
        held: list[torch.Tensor],
        memory: list[torch.Tensor],
    ) -> torch.Tensor:
        """Appends tokens to the cache, and gives the logits of those at `keep`. The mask covers old and new tokens."""
        count, end = tokens.shape[1], mask.shape[1]
        if end < count:
            raise ValueError("the mask is shorter than the tokens")
        kept = cache.filling(_paired(held), cache.Span(end - count, end, torch.arange(count) + (end - count)))
        if self.source is not None:
            kept = cache.with_source(kept, _paired(memory[1 + self.source.has_mask :]), self._dtype)
        if self._steady_length is not None:  # A later position is then an error.
            positions = torch.arange(self._steady_length).expand(positions.shape[0], -1).gather(1, positions)
        optional = {f"{self.prefix}position_ids": positions, "logits_to_keep": keep}
        accepted = {name: value for name, value in optional.items() if name in self._parameters}
        logits: torch.Tensor = self._logits(tokens, mask, kept, **accepted, **self._context(memory))
        return (logits if "logits_to_keep" in accepted else logits[:, keep]).float().contiguous()

    def empty_cache(self, rows: int, capacity: int, memory: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Uninitialised. One token through the model shows the shapes."""
        own = cache.recording()
        start = torch.zeros(1, 1, dtype=torch.int64)
        kept = own if self.source is None else caches.EncoderDecoderCache(own, cache.recording())
        self._logits(start, start == 0, kept, **self._context(memory))
        shown = [x for pair in cache.pairs_in(own, 1) for x in pair]
        if not shown:
            raise UnsupportedError("the model keeps no keys and values in the cache that it is given")
        return [torch.empty(rows, x.shape[1], capacity, x.shape[3], dtype=self._stored(x.dtype)) for x in shown]

    def reaches(self, length: int) -> bool:
        """False if the model's table of positions is shorter."""
        held = [x.zero_() for x in self.empty_cache(1, length, self.memory)]
        token, mask = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, length, dtype=torch.bool)
        try:
            self.decode(token, token + length - 1, mask, token[0], held, self.memory)
        except (IndexError, RuntimeError):
            return False
        return True

    def for_capture(self, max_length: int) -> dict[str, Step]:
        """By the entry's name."""
        steps, memory, memory_marks = {}, [], []
        batch, rows, count = Dim("batch", min=1), 2, min(5, max_length)
        if (source := self.source) is not None:
            steps["encode"] = Step(self.encode, source.example(), source.marks())
            memory = self._as_stored(self.memory)
            memory_marks = [{0: batch} | marks for marks in source.marks_of(memory, self.encode)]
        held = self.empty_cache(rows, max_length, memory)
        tokens = torch.zeros(rows, count, dtype=torch.int64)
        mask = torch.ones(rows, min(count + 2, max_length), dtype=torch.bool)
        memory = [x.repeat_interleave(rows, 0) for x in memory]
        new = {0: batch, 1: Dim("tokens", min=1, max=min(CHUNK, max_length))}
        total = {0: batch, 1: Dim("length", min=1, max=max_length)}
        marks = (new, new, total, {0: Dim("kept", min=1, max=CHUNK)}, [{0: batch}] * len(held), memory_marks)
        steps["decode"] = Step(self.decode, (tokens, tokens.clone(), mask, torch.arange(3), held, memory), marks)
        return steps
