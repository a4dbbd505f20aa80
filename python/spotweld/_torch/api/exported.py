"""What `torch.export` makes, and the archives that it is saved in."""

import copy
from typing import IO, Any

import torch
import torch.utils._pytree as pytree
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind


def traced_inputs(program: ExportedProgram) -> list[Any]:
    """A fake tensor, a symbolic number or a constant for each leaf of the arguments."""
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    inputs = ((node, spec) for node, spec in pairs if spec.kind is InputKind.USER_INPUT)
    return [getattr(spec.arg, "value", node.meta.get("val")) for node, spec in inputs]


def example_leaves(program: ExportedProgram) -> list[Any] | None:
    """Of the arguments that it was exported with, if it has kept them."""
    if not program.example_inputs:
        return None
    args, kwargs = program.example_inputs
    order = program.call_spec.in_spec.child(1).context
    return pytree.tree_leaves((args, {name: kwargs[name] for name in order}))


def arguments_from(program: ExportedProgram, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)  # type: ignore[no-any-return]


def checking_module(program: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.nn.Module:
    """It shares the program's tensors. PyTorch adds the checks of the program's guards only if there is an example."""
    program = copy.copy(program)
    program.example_inputs = args, kwargs
    return program.module()


def read_archive(file: IO[bytes]) -> dict[str, ExportedProgram]:
    """Unlike `torch.export.load`, it raises the error that it meets, and gives all of an archive's programs."""
    from torch.export.pt2_archive._package import load_pt2  # It takes a second to import.

    return load_pt2(file).exported_programs
