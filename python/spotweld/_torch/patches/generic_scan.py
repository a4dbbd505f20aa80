"""Keeps the length of a generic `associative_scan` symbolic."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.utils._pytree import tree_leaves

from spotweld._torch.api.symints import expression


@torch._dynamo.dont_skip_tracing
def _as_operator(combine: Any, leaves: Sequence[torch.Tensor]) -> Any:
    return associative_scan_op(combine, leaves, additional_inputs=())


def scan(usual: Callable[..., Any], batched: Any, leaves: Sequence[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """PyTorch halves the sequence recursively in Python, which fixes its length. The operator takes any."""
    mapped = getattr(batched, "keywords", {}).get("combine_fn")  # The user's function, under `vmap`.
    combine = inspect.getclosurevars(mapped).nonlocals.get("func") if inspect.isfunction(mapped) else None
    # The operator's backward pass is right only for a pointwise function.
    needs_gradient = torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)
    length = leaves[0].shape[0]
    if combine is not None and not needs_gradient and not isinstance(expression(length), int) and length > 1:
        run = sys.modules["torch._higher_order_ops.associative_scan"]._maybe_compile_and_run_fn
        with contextlib.suppress(RuntimeError):  # It takes fewer functions.
            return tree_leaves(run(_as_operator, functools.partial(batched, combine_fn=combine), list(leaves)))
    return usual(batched, leaves, *args, **kwargs)
