"""Reads the programs in a .pt2 file, without unpickling anything but tensors."""

import contextlib
import importlib
import logging
import os
import pickle
import re
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from torch.export import ExportedProgram

from spotweld._torch.api.exported import read_archive

_IN_PYTHON = "If you trust the file, load it with torch.export.load, and pass that to spotweld.capture"
_HOW = "Make one with torch.export.save(torch.export.export(model, args), path)"
_UNKNOWN_CLASS = re.compile(r"Deserializing ([\w.]+)\.\w+ in pytree")


def _check_contents(file: IO[bytes]) -> None:
    """PyTorch would unpickle the objects, and load the libraries."""
    try:
        with zipfile.ZipFile(file) as archive:
            paths = [PurePosixPath(name.lower().replace("\\", "/")) for name in archive.namelist()]
            # In a file that is cut short, it may have found the directory of an archive within.
            is_whole = any(member.header_offset == 0 for member in archive.infolist())
            damaged = archive.testzip()
    except (zipfile.BadZipFile, NotImplementedError, EOFError) as error:
        file.seek(0)
        if file.read(2) == b"PK":
            raise ValueError(f"it is cut short or damaged ({error})") from None
        raise ValueError(f"it is no .pt2 archive. {_HOW}") from None
    file.seek(0)
    parts = {part for path in paths for part in path.parts}
    if not is_whole:
        raise ValueError("it is cut short or damaged")
    if damaged is not None:
        raise ValueError(f"it is damaged: the checksum of {damaged!r} is wrong")
    if "archive_format" not in parts:
        kind = "a TorchScript module" if "constants.pkl" in parts else "a checkpoint from torch.save"
        known = f"it is {kind}, and no" if "data.pkl" in parts else "it is no"
        raise ValueError(f"{known} .pt2 archive from PyTorch 2.8 or later. {_HOW}")
    if "aotinductor" in parts:
        raise ValueError(f"it holds code that AOTInductor has compiled, in place of an exported program. {_HOW}")
    if any(part.startswith(("custom_obj_", "opaque_obj_")) for part in parts):
        raise ValueError(f"it holds pickled objects, which could run any code. {_IN_PYTHON}")


@contextlib.contextmanager
def _tensors_only() -> Iterator[None]:
    """It also hides what PyTorch logs of an error that it goes on to raise."""
    variables = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before, disabled = {name: os.environ.get(name, "0") for name in variables}, logging.root.manager.disable
    os.environ.update(variables)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        os.environ.update(before)
        logging.disable(disabled)


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _unreadable(cause: BaseException) -> str:
    if operator := re.search(r"failed to resolve ([\w.]+) to an operator", str(cause)):
        return f"it uses the operator {operator[1]}. Name the module that defines that with --import"
    return f"PyTorch cannot read it: {type(cause).__name__}: {textwrap.shorten(str(cause), 300)}"


def _read(file: IO[bytes]) -> dict[str, ExportedProgram]:
    imported = set()
    while True:
        try:
            file.seek(0)
            with _tensors_only():
                return read_archive(file)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            what = f"a pickled {named[1]}" if named else "a pickle that is not of plain tensors"
            raise ValueError(f"it holds {what}, which could run any code. {_IN_PYTHON}") from None
        except Exception as error:
            cause = _root_cause(error)
            if (unknown := _UNKNOWN_CLASS.search(str(cause))) is None:
                raise ValueError(_unreadable(cause)) from None
            module = unknown[1]
        # A file does not get to choose what is imported, but for the results of transformers' models.
        if module in imported or not re.fullmatch(r"transformers(\.[a-z]\w*)+", module):
            raise ValueError(f"its arguments or results have a class from {module}. Add --import {module}")
        imported.add(module)
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def read_programs(path: Path) -> dict[str, ExportedProgram]:
    """By the names of the entries that they become."""
    try:
        with open(path, "rb") as file:
            _check_contents(file)
            programs = _read(file)
        if not programs:
            raise ValueError(f"it holds no exported program. {_HOW}")
    except ValueError as error:
        raise ValueError(f"cannot compile {str(path)!r}: {error}") from None
    return {"forward": programs["model"]} if list(programs) == ["model"] else programs
