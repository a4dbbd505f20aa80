"""Tells the compiler which weights `quantize=` covers."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any

from spotweld import _core
from spotweld._base import devices
from spotweld._base.errors import UnsupportedError
from spotweld._base.options import WEIGHT_BITS, Environment, Options
from spotweld._torch.api.functional_graph import FunctionalGraph


def _matches(name: str, pattern: str) -> bool:
    """A pattern names a weight, or a module around it, by whole parts of its dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") or f".{pattern}." in f".{name}."


def check_exemptions(names: Iterable[str], options: Options) -> None:
    """`names` are those of all the program's weights."""
    known = list(names)
    for pattern in options.quantize_except:
        if not any(_matches(name, pattern) for name in known):
            example = f"; they have names such as {known[-1]!r}" if known else ""
            raise ValueError(f"quantize_except has {pattern!r}, which matches no weight of the program{example}")


def check(graph: FunctionalGraph, arguments: Sequence[Any], device: int, environment: Environment) -> None:
    """Refuses a graph whose weights would silently keep all their bits."""
    if device != devices.CPU:
        raise UnsupportedError("quantize= works only on the CPU")
    if environment.check:
        raise UnsupportedError("SPOTWELD_CHECK=1 compares results with eager's, which quantize= changes")
    if graph.is_differentiated:
        raise UnsupportedError("quantize= is for inference; call the model under torch.no_grad() or inference_mode()")
    if any(arguments[position].is_inference() and arguments[position].ndim > 1 for position in graph.weights):
        raise UnsupportedError("quantize= cannot freeze weights that were made under torch.inference_mode()")


def mark_weights(imported: _core.Graph, graph: FunctionalGraph, options: Options) -> None:
    assert options.quantize is not None
    names = graph.names or graph.sources
    if options.quantize_except and graph.rearranges_inputs:
        raise UnsupportedError("quantize_except cannot name weights beside tensor subclasses or inputs that overlap")
    for position in graph.weights:
        if not any(_matches(names[position], pattern) for pattern in options.quantize_except):
            imported.set_bits(position, WEIGHT_BITS[options.quantize])
