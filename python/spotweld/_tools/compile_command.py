"""`spotweld compile`, which turns a transformers model or an exported program into a .weld file."""

import argparse
import errno
import importlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from spotweld._base import progress
from spotweld._base.options import WEIGHT_BITS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "spotweld compile",
        description="Compile a transformers model for generation, with its tokenizer, or a .pt2 file from torch.export "
        "for all of its dynamic shapes. A .pt2 file is a program: compile only one that you trust.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a name on the Hugging Face hub, a model's folder, or a .pt2 file")
    parser.add_argument("-o", "--output", type=Path, help="the file to write; by default the model's, with .weld")
    parser.add_argument("--quantize", choices=WEIGHT_BITS, help="store the weights in so many bits")
    parser.add_argument(
        "--no-calibration",
        action="store_true",
        help="with int4, round a decoder's weights without text that it writes first: faster, and less exact",
    )
    parser.add_argument(
        "--max-length", type=int, metavar="N", help="the most tokens of a prompt and its answer; by default the model's"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the dtype to load the model in; by default its own, or float32 with --quantize",
    )
    parser.add_argument(
        "--target",
        action="append",
        dest="targets",
        metavar="NAME",
        help="avx2, avx512, neon or a GPU such as sm_90; may be repeated; by default avx2 and avx512",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="a module that registers the model's classes or operators; may be repeated",
    )
    return parser


def _check_paths(model: Path, output: Path) -> None:
    """Before the work, which may take minutes."""
    if output.exists() and model.exists() and output.samefile(model):
        raise ValueError(f"the output {str(output)!r} is the model's own file; name another with -o")
    if output.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(output))
    if not output.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(output.parent))


def _import(modules: Sequence[str]) -> None:
    """Also from the current folder, as under `python -m`."""
    sys.path.extend([os.getcwd()] if modules else [])
    for module in modules:
        importlib.import_module(module)


def _compile_exported(arguments: argparse.Namespace, output: Path) -> None:
    import torch

    from spotweld._capture.captured_program import capture, save
    from spotweld._tools.archives import read_programs

    model = Path(arguments.model)
    with progress.doing(f"reading {model.name!r}"):
        programs = read_programs(model)
    with torch.no_grad():
        captured = {
            name: capture(program, (), None, None, {"quantize": arguments.quantize}, for_calls=False)
            for name, program in programs.items()
        }
    save(output, captured, arguments.targets, {})


def _compile_pretrained(arguments: argparse.Namespace, output: Path) -> None:
    from spotweld._generation import pretrained
    from spotweld._generation.model import for_generation

    with progress.doing(f"reading {arguments.model!r}"):
        model, tokenizer = pretrained.load(arguments.model, arguments.dtype or (arguments.quantize and "float32"))
    options = {"quantize": arguments.quantize, "calibration": False if arguments.no_calibration else None}
    compiled = for_generation(model, arguments.max_length, None, None, options)
    del model
    compiled.save(output, arguments.targets, tokenizer=tokenizer)
    if tokenizer is None:
        print("spotweld: the model has no tokenizer, so the file takes only token ids", file=sys.stderr)


def _is_pretrained(model: str) -> bool:
    """A folder, or else a name that can be no missing file's, such as `gpt2` or `openai/whisper-tiny`."""
    if os.path.lexists(model):
        return os.path.isdir(model)
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) is not None and not model.endswith((".pt2", ".pt", ".weld"))


def run(words: Sequence[str]) -> None:
    parser = _parser()
    arguments = parser.parse_args(words)
    model = Path(arguments.model)
    if is_pretrained := _is_pretrained(arguments.model):
        output = arguments.output or Path(f"{model.resolve().name}.weld")
    elif arguments.max_length is not None or arguments.dtype is not None:
        parser.error("--max-length and --dtype are for a transformers model, and not for a .pt2 file")
    else:
        model.open("rb").close()
        output = arguments.output or model.with_suffix(".weld")
    _check_paths(model, output)
    start = time.monotonic()
    with progress.doing("preparing"):
        with progress.doing("loading PyTorch"):
            try:
                importlib.import_module("torch")
            except ImportError as error:
                raise RuntimeError(f"compile needs PyTorch, which cannot be imported: {error}") from None
            _import(arguments.modules)
        (_compile_pretrained if is_pretrained else _compile_exported)(arguments, output)
    size = output.stat().st_size
    amount = f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
    print(f"Wrote {str(output)!r}, {amount}, in {time.monotonic() - start:.0f} s")
