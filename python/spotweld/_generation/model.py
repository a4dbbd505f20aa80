"""What `for_generation` returns: a model of the user's own class, whose forward and token loop are compiled.

Everything else is transformers' own: reading the settings, a model's particular `generate`, beams, and pipelines.
"""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from spotweld._base.errors import UnsupportedError
from spotweld._generation import attachments
from spotweld._generation.compiling import Compiled, compile_model
from spotweld._generation.library import ModelOutput, generation, outputs, transformers
from spotweld._generation.sources import source_of
from spotweld._generation.steps import copy_with
from spotweld._generation.translation import translate
from spotweld._runtime import generating
from spotweld._torch.api.dynamo import hidden_from_dynamo, uncompiled

_FOR_TRANSFORMERS = ("return_dict", "tokenizer")  # Its loop passes them on to the model, which needs neither.
_CACHES = ("cache", "past_key_values")
_seed: contextvars.ContextVar[int | None] = contextvars.ContextVar("seed", default=None)


@dataclasses.dataclass
class _Unencoded(ModelOutput):
    """It passes through transformers' loop as the encoder's result. The runtime encodes each source once."""

    source: torch.Tensor | None = None


class _Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, **arguments: Any) -> _Unencoded:
        if arguments.get(self._name) is None:
            raise UnsupportedError(f"a compiled encoder takes only {self._name}")
        return _Unencoded(arguments[self._name])


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """For transformers' own loops, which draw from PyTorch's generator."""
    seed = _seed.get()
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


class CompiledModel:
    """It goes before the model's class among the bases. The model's tensors have no memory."""

    config: Any
    generation_config: Any
    _compiled: Compiled
    _generator: generating.Generator

    def save(
        self, path: str | os.PathLike[str], targets: Sequence[str] | None = None, *, tokenizer: Any = None
    ) -> None:
        """Writes one file that generates without torch or transformers, with today's `generation_config`."""
        os.fspath(path)
        self._compiled.save(path, targets, attachments.for_file(self, self._compiled.description, tokenizer))

    def session(self) -> "CompiledModel":
        """A model with caches and a `generation_config` of its own, over the same weights and code."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), generation_config=copy.deepcopy(self.generation_config))
        other._generator = generating.Generator(self._compiled.native.module)
        return other

    def reset(self) -> None:
        """Frees the caches of earlier calls."""
        self._generator.native.reset()

    @property
    def max_length(self) -> int:
        return self._generator.native.capacity

    @hidden_from_dynamo
    def generate(self, *args: Any, seed: int | None = None, **kwargs: Any) -> Any:
        """As the model's own. `seed` makes sampling repeatable, as `torch.manual_seed` also does."""
        if any(kwargs.get(name) is not None for name in _CACHES):
            raise UnsupportedError("a compiled model takes no cache; it reuses its own if a prompt extends the last")
        for name in ("inputs_embeds", "encoder_outputs"):
            if kwargs.get(name) is not None:
                raise UnsupportedError(f"a compiled model takes {self._generator.source or 'input_ids'}, and no {name}")
        if kwargs.get("return_token_timestamps"):
            raise UnsupportedError("return_token_timestamps needs attention weights, which a compiled model never has")
        previous = _seed.set(None if seed is None else operator.index(seed) % 2**64)
        try:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        finally:
            _seed.reset(previous)

    def _arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """As the generator takes them."""
        arguments = {
            name: value for name, value in given.items() if value is not None and name not in _FOR_TRANSFORMERS
        }
        if isinstance(encoded := arguments.get("encoder_outputs"), _Unencoded):
            arguments[str(self._generator.source)] = encoded.source
            del arguments["encoder_outputs"]
        return arguments

    @hidden_from_dynamo
    def _forward(self, given: dict[str, Any]) -> Any:
        logits = self._generator.logits(None, self._arguments(given)).to(self.dtype)  # type: ignore[attr-defined]
        output = outputs.Seq2SeqLMOutput if self.config.is_encoder_decoder else outputs.CausalLMOutputWithPast
        return (logits,) if given.get("return_dict") is False else output(logits=logits)

    def _prepare_cache_for_generation(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        """transformers' loops then pass whole sequences, whose beginnings the runtime finds in its cache."""
        if generation_config.cache_implementation in ("quantized", "paged"):
            raise UnsupportedError(
                f"a compiled model has no cache_implementation={generation_config.cache_implementation!r}"
            )
        generation_config.use_cache, generation_config.prefill_chunk_size = False, None

    prepare_inputs_for_generation = generation.GenerationMixin.prepare_inputs_for_generation

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **kwargs: Any,
    ) -> Any:
        """transformers calls this for greedy and sampled decoding."""
        config, prefix = generation_config, "decoder_" * self.config.is_encoder_decoder
        rest = self._arguments(kwargs | {f"{prefix}input_ids": input_ids, "logits_to_keep": None})
        mask = rest.setdefault(f"{prefix}attention_mask", torch.ones_like(input_ids))
        streamer, prompt = rest.pop("streamer", None), self._generator.take_prompt(rest)
        settings = translate(logits_processor, stopping_criteria, mask)
        wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        if settings is None or wants_scores or any(value is not False for value in rest.values()):
            with _seeded():
                return super()._sample(input_ids, logits_processor, stopping_criteria, config, **kwargs)  # type: ignore[misc]
        settings |= {"do_sample": bool(config.do_sample), "seed": _seed.get(), "pad_token_id": config.pad_token_id}
        put = None if streamer is None else lambda tokens: streamer.put(torch.tensor(tokens, device="cpu"))
        generated = generating.run(self._generator.native, prompt, settings, None, put)
        if streamer is not None:
            streamer.end()
        sequences: Any = torch.tensor(generated.sequences, device="cpu")
        output = generation.GenerateEncoderDecoderOutput if prefix else generation.GenerateDecoderOnlyOutput
        return output(sequences=sequences) if config.return_dict_in_generate else sequences

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        with _seeded():
            return super()._beam_search(*args, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "a compiled model has no assisted decoding: leave out assistant_model and prompt_lookup_num_tokens"
        )

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def _apply(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "CompiledModel":
        probe = torch.empty(0, dtype=self.dtype, device="cpu")  # type: ignore[attr-defined]
        if convert(probe) is not probe:
            raise UnsupportedError(
                "a compiled model keeps its dtype and device; convert the model before you compile it"
            )
        return self

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("a compiled model has only packed weights; write them with its save(path)")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a compiled model cannot be pickled or copied. "
            "Use its session(), or save it and pass on spotweld.load(path)."
        )


class _Decoder(CompiledModel):
    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        return self._forward(given | kwargs | {"logits_to_keep": logits_to_keep})


class _EncoderDecoder(CompiledModel):
    def forward(
        self,
        inputs: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        if encoder_outputs is not None and not isinstance(encoder_outputs, _Unencoded):
            raise UnsupportedError(f"a compiled model takes no encoder_outputs; give it {self._generator.source}")
        given = {
            str(self._generator.source): inputs,
            "attention_mask": attention_mask,
            "encoder_outputs": encoder_outputs,
        }
        given |= {"decoder_input_ids": decoder_input_ids, "decoder_attention_mask": decoder_attention_mask}
        return self._forward(given | kwargs | {"logits_to_keep": logits_to_keep})

    def get_encoder(self, *args: Any, **kwargs: Any) -> _Encoder:
        return _Encoder(str(self._generator.source))


class _WithPreprocessing(_EncoderDecoder):
    @hidden_from_dynamo
    def generate(self, inputs: Any = None, generation_config: Any = None, streamer: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        """As a loaded file's, since the model's own would take the input for its features."""
        own = attachments.settings_of(self) if generation_config is None else {}
        changed = {name: value for name, value in own.items() if value != self._generator.settings.get(name)}
        return self._generator.generate(inputs, streamer, generation_config, changed | kwargs)


@functools.cache
def _compiled_class(original: type, base: type) -> type:
    """Pipelines go by the name."""
    return type(original.__name__, (base, original), {"__module__": __name__})


def _without_memory(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.nn.Parameter(empty, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else empty


def _check_model(model: Any) -> None:
    if isinstance(model, CompiledModel):
        raise TypeError("the model is compiled already")
    if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
        raise TypeError(
            "for_generation takes a transformers model that can generate, such as one from AutoModelForCausalLM, "
            f"not a {type(model).__name__}"
        )
    if (device := next((x.device for x in model.parameters() if not x.is_cpu), None)) is not None:
        raise UnsupportedError(f"for_generation works only on the CPU, but the model has weights on {device}")


@hidden_from_dynamo
def for_generation(model: Any, max_length: int | None, example: Any, preprocess: Any, options: dict[str, Any]) -> Any:
    model = uncompiled(model)
    _check_model(model)
    source = source_of(model, example, preprocess)
    compiled = compile_model(model, max_length, source, options)
    result = copy_with(model, _without_memory)
    base = _Decoder if source is None else _EncoderDecoder if preprocess is None else _WithPreprocessing
    result.__class__ = _compiled_class(model.__class__, base)
    vars(result).pop("forward", None)
    for hooks in (result._forward_pre_hooks, result._forward_hooks):  # They are in the trace.
        hooks.clear()
    result._compiled, result._generator = compiled, generating.Generator(compiled.native.module)
    return result
