"""PyTorch's registry of containers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.utils._pytree as pytree

from spotweld._torch.api import block_masks

flatten: Callable[[Any], tuple[list[Any], Any]] = pytree.tree_flatten
unflatten: Callable[[list[Any], Any], Any] = pytree.tree_unflatten


class Container(NamedTuple):
    flatten: Callable[[Any], tuple[list[Any], Any]]  # Gives the children and a context.
    unflatten: Callable[[list[Any], Any], Any]
    keys: Callable[[Any], list[Any] | None]  # The children's names or keys, if they have any.


def registered_container(cls: type) -> Container | None:
    if block_masks.is_block_mask(cls):
        return Container(block_masks.flatten, block_masks.unflatten, lambda _: None)
    node = pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return None

    def keys(value: Any) -> list[Any] | None:
        if node.flatten_with_keys_fn is None:
            return None
        found = [getattr(key, "key", getattr(key, "name", None)) for key, _ in node.flatten_with_keys_fn(value)[0]]
        return None if None in found else found

    return Container(node.flatten_fn, node.unflatten_fn, keys)
