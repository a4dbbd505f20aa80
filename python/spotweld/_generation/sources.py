"""What the encoder of an encoder-decoder takes, for one row of a batch."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from spotweld._base.errors import UnsupportedError

_EXAMPLE_TOKENS = 7


@dataclasses.dataclass(frozen=True)
class SourceForm:
    """Tokens have any length and a mask. Any other input has one shape."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    has_mask: bool
    preprocess: Callable[[torch.Tensor], torch.Tensor] | None = None  # From this input to the encoder's own.

    def for_encoder(self, source: torch.Tensor, *mask: torch.Tensor) -> dict[str, torch.Tensor]:
        own = source if self.preprocess is None else self.preprocess(source)
        return dict(zip((self.name, "attention_mask"), (own, *mask), strict=False))

    @functools.cached_property
    def _length(self) -> Any:
        return Dim("source", min=1)

    def example(self) -> tuple[torch.Tensor, ...]:
        if not self.has_mask:
            return (torch.linspace(-1, 1, math.prod(self.shape)).to(self.dtype).view(1, *self.shape),)
        return torch.arange(self.shape[0])[None] % 3, torch.ones(1, *self.shape, dtype=torch.bool)

    def marks(self) -> tuple[Any, ...]:
        return ({1: self._length},) * 2 if self.has_mask else (None,)

    def marks_of(self, memory: Sequence[torch.Tensor], encode: Callable[..., Any]) -> list[dict[int, Any]]:
        """The dimensions of the encoder's results that follow its input's length."""
        longer = encode(*dataclasses.replace(self, shape=(self.shape[0] + 1,)).example()) if self.has_mask else memory
        pairs = zip(memory, longer, strict=True)
        return [{dim: self._length for dim in range(x.dim()) if x.shape[dim] != y.shape[dim]} for x, y in pairs]


def _usual_shape(name: str, encoder: Any) -> tuple[int, ...] | None:
    config = encoder.config
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        strides = (part.stride[0] for part in encoder.children() if isinstance(part, torch.nn.Conv1d))
        return config.num_mel_bins, config.max_source_positions * math.prod(strides)
    if name == "pixel_values" and hasattr(config, "image_size"):
        size = config.image_size
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    return None


def source_of(model: Any, example: torch.Tensor | None, preprocess: Any) -> SourceForm | None:
    if preprocess is not None:
        if not model.config.is_encoder_decoder or model.main_input_name == "input_ids":
            raise ValueError("preprocess= makes the features or images for an encoder, and this model takes tokens")
        if not callable(preprocess) or not isinstance(example, torch.Tensor) or example.dim() < 2:
            raise TypeError("preprocess must be a function, and example= a batch of what it takes, as a tensor")
        return SourceForm(model.main_input_name, example.dtype, tuple(example.shape[1:]), False, preprocess)
    if not model.config.is_encoder_decoder:
        if example is not None:
            raise ValueError("example= is the input of an encoder, and this model has none")
        return None
    name, encoder = model.main_input_name, model.get_encoder()
    if name == "input_ids":
        if "attention_mask" not in inspect.signature(encoder.forward).parameters:
            raise UnsupportedError("the model's encoder takes tokens, but no attention_mask")
        return SourceForm(name, torch.int64, (_EXAMPLE_TOKENS,), True)
    if example is not None and not (isinstance(example, torch.Tensor) and example.dim() > 1):
        raise TypeError(f"example must be a batch of the model's {name}, as a tensor")
    shape = _usual_shape(name, encoder) if example is None else tuple(example.shape[1:])
    if shape is None:
        raise ValueError(f"the model's configuration does not give the shape of its {name}; pass one as example=")
    return SourceForm(name, model.dtype, shape, False)
