"""Captures a model's steps, and compiles them into a module in memory."""

import contextlib
import dataclasses
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base import locations, progress
from spotweld._base.errors import CaptureError, InternalError, UnsupportedError
from spotweld._base.options import Options, parse_options, read_environment
from spotweld._capture import captured_program
from spotweld._capture.saving.writing import check_targets
from spotweld._compile import program_cache
from spotweld._generation import attachments
from spotweld._generation.checking import check_steps
from spotweld._generation.lengths import choose_length
from spotweld._generation.samples import calibration_for
from spotweld._generation.sources import SourceForm
from spotweld._generation.steps import CHUNK, Steps
from spotweld._runtime import contents
from spotweld._runtime.generating import DESCRIPTION, to_json

_MOST = 2**31 - 1
# Sizes to tune for. A decoder's prompt is short when an encoder has read the real input.
_TYPICAL_BATCH, _TYPICAL_LENGTH, _TYPICAL_PROMPT, _TYPICAL_DECODER_PROMPT, _TYPICAL_SOURCE = 8, 512, 128, 4, 64


@dataclasses.dataclass(frozen=True)
class Compiled:
    native: _core.CompiledModule
    options: Options
    description: dict[str, Any]  # Without the model's settings.

    def save(self, path: str | os.PathLike[str], targets: Sequence[str] | None, attached: Mapping[str, bytes]) -> None:
        check_targets(targets)
        with program_cache.compiler(self.options, read_environment()) as settings:
            self.native.save(attached, os.fspath(path), None if targets is None else list(targets), settings)


def _specialized(entry: contents.Entry, has_encoder: bool) -> contents.Entry:
    """One trace serves all sizes, but one token needs other kernels than many. The runtime asks for only these."""
    if entry.name == "encode":
        cases = [[(0, 1, 1, _MOST, _TYPICAL_SOURCE)]]
    else:
        prompt = _TYPICAL_DECODER_PROMPT if has_encoder else _TYPICAL_PROMPT
        one, length = (1, 1, 1), (2, 1, 1, _MOST, _TYPICAL_LENGTH)
        cases = [
            [(0, 0, *rows), (0, 1, *tokens), length, (3, 0, 1, tokens[1], 1)]
            for rows, tokens in [(one, one), ((2, _MOST, _TYPICAL_BATCH), one), (one, (2, CHUNK, prompt))]
        ]
    variants = [
        contents.Variant(graph, variant.tensors)
        for case in cases
        for variant in entry.variants
        if (graph := _core.narrowed(variant.graph, case)) is not None
    ]
    return dataclasses.replace(entry, variants=variants)


def _is_from_model(error: Exception) -> bool:
    return any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_tb(error.__traceback__))


@contextlib.contextmanager
def _naming(model: Any) -> Iterator[None]:
    """Errors say that it is the model that cannot be compiled, and where."""
    start = f"cannot compile this {type(model).__name__} for generation"
    try:
        yield
    except (CaptureError, UnsupportedError) as error:
        raise type(error)(f"{start}: {str(error).removeprefix('cannot save the program, because ')}") from None
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, InternalError) or not _is_from_model(error):
            raise
        raise UnsupportedError(
            f"{start}, since it raises {type(error).__name__}: {error}{locations.where_raised(error)}"
        ) from error


def compile_model(model: Any, length: int | None, source: SourceForm | None, options: Mapping[str, Any]) -> Compiled:
    common = {name: value for name, value in options.items() if name not in ("mode", "calibration")}
    chosen = parse_options(common, options.get("mode"))
    if options.get("freeze") is False:
        raise ValueError("for_generation compiles the weights in as they are now, so it cannot go with freeze=False")
    with torch.inference_mode(False), torch.no_grad(), progress.doing("preparing"), _naming(model):
        steps = Steps(model, source, halves_cache=chosen.quantize is not None)
        max_length = choose_length(model, steps, length)
        skips_padding = check_steps(model, steps)
        samples = calibration_for(steps, max_length, chosen.quantize, options.get("calibration"))
        options = {**options, "calibration": samples}
        programs = {
            name: captured_program.capture(step.function, step.args, None, step.marks, options, for_calls=False)
            for name, step in steps.for_capture(max_length).items()
        }
        file = captured_program.gather_entries(programs)
        if file.has_state:
            raise UnsupportedError("its forward writes one of its own tensors, which conversations would share")
        file.entries = [_specialized(entry, source is not None) for entry in file.entries]
        description = {"version": 1, "source": source and source.name, "positions_skip_padding": skips_padding}
        description["ignores_source_mask"] = steps.ignores_source_mask()
        description["returns_prompt"] = attachments.returns_prompt(model, None if source is None else source.name)
        compiling = Options(cache=chosen.cache)
        # Without transformers' own `generate` in front of it, the runtime needs the model's settings.
        attached = {DESCRIPTION: to_json(description).encode()}
        if source is not None and source.preprocess is not None:
            attached = attachments.for_file(model, description, None)
        native = file.compile(attached, compiling)
    return Compiled(native, compiling, description)
