"""Results that view an argument as another dtype.

AOTAutograd discards a result that is a view of an argument, and makes it again. Where it cannot replay the views, as
with dynamic shapes, it counts the result's sizes in the argument's elements, and so returns the wrong ones.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType


def _view_of(argument: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """If AOTAutograd is to write the argument after the call, the result is a view of a copy so far."""
    storage, width = argument.untyped_storage(), result.element_size()
    if result.untyped_storage()._cdata == storage._cdata:
        return result.detach()
    whole = argument.detach().as_strided([storage.nbytes() // argument.element_size()], [1], 0).view(torch.uint8)
    offset = argument.storage_offset() * argument.element_size() // width + result.storage_offset()
    return whole[: len(whole) // width * width].view(result.dtype).as_strided(result.shape, result.stride(), offset)


def keep_retyped_views(module: torch.fx.GraphModule, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Has AOTAutograd pass such results on as they are. They have no gradient, so autograd needs no record of them."""
    meta = torch._guards.TracingContext.get().fw_metadata
    assert meta is not None
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    arguments = {}  # For the position of each such result.
    for k, info in enumerate(meta.output_info):
        if info.output_type is OutputType.alias_of_input and info.base_idx is not None and not info.requires_grad:
            argument = len(meta.tokens) + info.base_idx
            result = len(meta.tokens) + meta.num_mutated_inp_runtime_indices + k
            if outputs[result].meta["val"].dtype != inputs[argument].meta["val"].dtype:  # type: ignore[index, union-attr]
                arguments[result] = argument
                meta.output_info[k] = dataclasses.replace(info, output_type=OutputType.non_alias, base_idx=None)
                meta.aliased_out_indices.remove(k)

    def call(*given: Any) -> list[Any]:
        return [_view_of(given[arguments[k]], x) if k in arguments else x for k, x in enumerate(compiled(*given))]

    return call if arguments else compiled
