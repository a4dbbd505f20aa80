"""The form in which both front ends hand a program to the importer."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class FunctionalGraph:
    """An inference graph of ATen operators, whose only writes are `copy_` into its inputs at the end."""

    module: torch.fx.GraphModule
    weights: frozenset[int] = frozenset()  # The inputs that are parameters or buffers.
    input_views: frozenset[int] = frozenset()  # The outputs that in eager are an input, or a view of one.
    rearranges_inputs: bool = False  # AOTAutograd has merged inputs that share memory, or has split subclasses.
    writes_outside: bool = False  # AOTAutograd's wrapper changes inputs after the graph has run.
    needs_wrapper: bool = False
    is_differentiated: bool = False  # It is a forward pass that autograd records.
    is_whole: bool = False  # It is all of a function, or of its backward pass: nothing may have broken it.
    names: tuple[str, ...] | None = None  # Of the inputs, if the user has names for them.
    sources: tuple[str, ...] = ()  # Where Dynamo found each input, as in `self.encoder.weight`.
