"""PyTorch's registry of containers."""

from collections.abc import Callable
from typing import Any

import torch.utils._pytree as pytree

flatten: Callable[[Any], tuple[list[Any], Any]] = pytree.tree_flatten
unflatten: Callable[[list[Any], Any], Any] = pytree.tree_unflatten
