"""What PyTorch does for models that are quantised already."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._torch.api.operators import Operator


def python_definition(op: Operator) -> Callable[..., Any] | None:
    """What eager runs for an operator of `quantized_decomposed`. Its module is loaded, since the operator exists."""
    module = sys.modules.get("torch.ao.quantization.fx._decomposed")
    return getattr(module, op.name().partition("::")[2].replace(".", "_"), None)


def packed_in_nibbles(test: Callable[[torch.Tensor, torch.Tensor], bool]) -> bool:
    """Calls `test` with some 4-bit codes [N, K], and eager's packed form of them. Both are real, even in a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        codes = torch.randint(16, (176, 32), dtype=torch.int32, device="cpu", generator=torch.Generator())
        return test(codes, torch._convert_weight_to_int4pack_for_cpu(codes, 1))
