"""`spotweld compile`, which turns a model's file into a .weld file."""

import argparse
import errno
import importlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from spotweld._base import progress
from spotweld._base.options import WEIGHT_BITS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "spotweld compile",
        description="Compile a .pt2 file from torch.export, for all of its dynamic shapes. "
        "A .pt2 file is a program: compile only one that you trust.",
        allow_abbrev=False,
    )
    parser.add_argument("model", type=Path, help="a .pt2 file")
    parser.add_argument("-o", "--output", type=Path, help="the file to write; by default the model's, with .weld")
    parser.add_argument("--quantize", choices=WEIGHT_BITS, help="store the weights in so many bits")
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
    if output.exists() and output.samefile(model):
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


def _compile(
    model: Path, output: Path, targets: Sequence[str] | None, modules: Sequence[str], quantize: str | None
) -> None:
    with progress.doing("loading PyTorch"):
        try:
            import torch
        except ImportError as error:
            raise RuntimeError(f"compile needs PyTorch, which cannot be imported: {error}") from None
        from spotweld._capture.captured_program import capture, save
        from spotweld._tools.archives import read_programs

        _import(modules)
    with progress.doing(f"reading {model.name!r}"):
        programs = read_programs(model)
    with torch.no_grad():
        captured = {
            name: capture(program, (), None, None, {"quantize": quantize}, for_calls=False)
            for name, program in programs.items()
        }
    save(output, captured, targets, {})


def run(words: Sequence[str]) -> None:
    arguments = _parser().parse_args(words)
    model = arguments.model
    model.open("rb").close()
    output = arguments.output or model.with_suffix(".weld")
    _check_paths(model, output)
    start = time.monotonic()
    with progress.doing("preparing"):
        _compile(model, output, arguments.targets, arguments.modules, arguments.quantize)
    size = output.stat().st_size
    amount = f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
    print(f"Wrote {str(output)!r}, {amount}, in {time.monotonic() - start:.0f} s")
