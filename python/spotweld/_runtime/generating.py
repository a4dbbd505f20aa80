"""`generate` over a module from `for_generation`. It works where neither torch nor transformers is installed."""

import json
import operator
import sys
import warnings
from collections.abc import Callable, Mapping
from traceback import walk_stack
from typing import Any, NamedTuple

from spotweld import _core
from spotweld._base.errors import UnsupportedError
from spotweld._runtime.flat_calls import framework_if_torch

DESCRIPTION = "spotweld.generation"  # The attachment that docs/format.md specifies.
Table = list[list[int]]


class Prompt(NamedTuple):
    """src/weld/generation/prompt.h has the same record."""

    tokens: Table
    mask: Table
    positions: Table
    source_tokens: Table
    source_mask: Table
    features: Any


class Generated(NamedTuple):
    sequences: Table
    prompt_length: int
    reused: int  # The tokens of the prompt that were in the cache.
    is_cut_off: bool  # By the `max_length` that the model was compiled with.


class Output(NamedTuple):
    logits: Any


def _is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def _table(value: Any, name: str, convert: Callable[[Any], int] = operator.index) -> Table:
    if value is None:
        return []
    rows = value.tolist() if hasattr(value, "tolist") else value
    try:
        table = [list(map(convert, row)) for row in rows]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be integers of shape [batch, length], as a tensor, an array or lists") from None
    if not table or not table[0]:
        raise ValueError(f"{name} is empty")
    if max(max(map(abs, row), default=0) for row in table) >= 2**63:
        raise ValueError(f"{name} has an integer that does not fit in 64 bits")
    return table


def _mask(value: Any, name: str) -> Table:
    return _table(value, name, lambda shown: int(float(shown) != 0))


def _plain(value: Any) -> Any:
    """The runtime refuses the name of an object, together with its setting."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, set | frozenset | range) else f"<{type(value).__name__}>"


def to_json(settings: Mapping[str, Any]) -> str:
    for name, value in settings.items():
        if isinstance(value, float) and value - value != 0:
            raise ValueError(f"the setting {name!r} is {value}, but must be finite")
    return json.dumps(settings, default=_plain, skipkeys=True, separators=(",", ":"))


def _depth_of_caller() -> int:
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe(1)))
    return next((k for k, name in enumerate(packages, 1) if name not in ("spotweld", "torch", "transformers")), 1)


def run(
    generator: _core.Generator,
    prompt: Prompt,
    settings: Mapping[str, Any],
    on_prompt: Callable[[Table], object] | None,
    on_tokens: Callable[[list[int]], object] | None,
    threads: int = 0,
) -> Generated:
    """By default it uses PyTorch's number of threads, if that is imported."""
    fields = generator.generate(prompt, to_json(settings), on_prompt, on_tokens, framework_if_torch(), threads)
    generated = Generated(*fields)
    if generated.is_cut_off:
        message = f"generation stopped at {generator.capacity} tokens, the max_length that the model was compiled with"
        warnings.warn(message, RuntimeWarning, stacklevel=_depth_of_caller())
    return generated


def _maker_like(given: Any) -> Callable[[Any], Any]:
    if _is_tensor(given):
        return lambda rows: sys.modules["torch"].tensor(rows, dtype=sys.modules["torch"].int64, device="cpu")
    if hasattr(given, "__array_interface__") and "numpy" in sys.modules:
        return lambda rows: sys.modules["numpy"].array(rows, "int64")
    return list


def _new_text(generated: Generated, settings: Mapping[str, Any]) -> Table:
    """Without the prompt and the end tokens."""
    ends = settings.get("eos_token_id") or []
    ends = [ends] if isinstance(ends, int) else list(ends)
    rows = [row[generated.prompt_length :] for row in generated.sequences]
    rows = [row[: next((k for k, token in enumerate(row) if token in ends), None)] for row in rows]
    pad = settings.get("pad_token_id")
    return [row + (ends[:1] if pad is None else [pad]) * (max(map(len, rows)) - len(row)) for row in rows]


def settings_in(config: Any) -> dict[str, Any]:
    """What a `transformers.GenerationConfig` sets."""
    return {
        name: value
        for name, value in config.to_dict().items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }


class Generator:
    """Caches of its own over a module's weights."""

    def __init__(self, module: _core.Module) -> None:
        self.native = _core.Generator(module)
        description = json.loads(module.attachment(module.attachments.index(DESCRIPTION)))
        self.source: str | None = description.get("source")  # The name of an encoder's input.
        self.settings: dict[str, Any] = description.get("settings", {})
        self._ignores_source_mask: bool = description.get("ignores_source_mask", False)
        self._returns_prompt: bool = description.get("returns_prompt", True)

    def take_prompt(self, arguments: dict[str, Any]) -> Prompt:
        """Removes its parts from `arguments`."""
        source = self.source
        prefix = "" if source is None else "decoder_"
        readers = {f"{prefix}input_ids": _table, f"{prefix}attention_mask": _mask, f"{prefix}position_ids": _table}
        tokens, mask, positions = (read(arguments.pop(name, None), name) for name, read in readers.items())
        if source is None:
            return Prompt(tokens, mask, positions * len(tokens) if len(positions) == 1 else positions, [], [], None)
        given, source_mask = arguments.pop(source, None), arguments.pop("attention_mask", None)
        if given is None:
            raise TypeError(f"the model's encoder needs {source}")
        if source == "input_ids":
            return Prompt(tokens, mask, positions, _table(given, source), _mask(source_mask, "attention_mask"), None)
        if not self._ignores_source_mask and not all(map(all, _mask(source_mask, "attention_mask"))):
            raise UnsupportedError(f"a compiled model takes {source} without padding, but attention_mask shows some")
        return Prompt(tokens, mask, positions, [], [], given.detach().resolve_neg() if _is_tensor(given) else given)

    def _with_input(self, inputs: Any, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        name = self.source or "input_ids"
        if inputs is not None and arguments.get(name) is not None:
            raise TypeError(f"{name} is given twice")
        given = arguments.get(name) if inputs is None else inputs
        return given, {**arguments, name: given}

    def generate(self, inputs: Any, streamer: Any, generation_config: Any, arguments: Mapping[str, Any]) -> Any:
        given, settings = self._with_input(inputs, arguments)
        prompt, make = self.take_prompt(settings), _maker_like(given)
        if generation_config is not None:
            chosen = settings_in(generation_config)
            settings = {name: value for name, value in chosen.items() if value != self.settings.get(name)} | settings
        merged = self.settings | settings
        if not self._returns_prompt and merged.get("max_new_tokens") is None:  # Nor does it count the prompt.
            settings["max_new_tokens"] = merged.get("max_length")
        put = None if streamer is None else lambda tokens: streamer.put(make(tokens))
        generated = run(self.native, prompt, settings, put, put)
        if streamer is not None:
            streamer.end()
        return make(generated.sequences if self._returns_prompt else _new_text(generated, merged))

    def logits(self, inputs: Any, arguments: Mapping[str, Any]) -> Any:
        given, rest = self._with_input(inputs, arguments)
        prompt, count = self.take_prompt(rest), rest.pop("logits_to_keep", 0)
        rest.pop("use_cache", None)
        if refused := [name for name, value in rest.items() if value is not None and value is not False]:
            raise UnsupportedError(f"a compiled model takes no {refused[0]}; it gives the logits of token ids")
        if type(count) is not int:
            raise TypeError(f"logits_to_keep must be an int, not a {type(count).__name__}")
        as_torch = _is_tensor(given) or (isinstance(given, list | tuple) and sys.modules.get("torch") is not None)
        return self.native.logits(prompt, count, framework_if_torch(), as_torch)
