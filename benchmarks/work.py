"""The bytes and the arithmetic that a workload cannot avoid, counted in one eager call."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import Workload

aten = torch.ops.aten
_GATHERS = (aten.embedding, aten.gather, aten.index, aten.index_select)


@dataclasses.dataclass(frozen=True)
class Work:
    traffic_bytes: int  # Arguments and weights read once, and results written once.
    flops: int  # Of matrix products, convolutions and attention.


class _Reads(TorchDispatchMode):
    """The largest read of each source. Of a table that is only gathered from, that is the gathered part."""

    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.bytes = {source.untyped_storage().data_ptr(): 0 for source in sources}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for operand in [] if operator.is_view else tree_leaves((args, kwargs)):
            if isinstance(operand, torch.Tensor) and (storage := operand.untyped_storage()).data_ptr() in self.bytes:
                read = result if operator.overloadpacket in _GATHERS and operand is args[0] else operand
                address = storage.data_ptr()
                self.bytes[address] = max(self.bytes[address], min(read.nbytes, storage.nbytes()))
        return result


def _attention_flops(
    query: Sequence[int], key: Sequence[int], value: Sequence[int], dropout: float = 0, causal: bool = False, **_: Any
) -> int:
    """PyTorch's own formula also counts the scores that a causal mask hides."""
    *heads, queries, width = query
    scores = sum(min(row + 1, key[-2]) for row in range(queries)) if causal else queries * key[-2]
    return 2 * math.prod(heads) * scores * (width + value[-1])


def count_work(workload: Workload) -> Work:
    arguments = [argument.clone() for argument in workload.arguments]
    if workload.flops is not None:
        return Work(sum(x.nbytes for x in tree_leaves((workload.program(*arguments), arguments))), workload.flops)
    formulas = {aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    reads = _Reads([*arguments, *workload.weights])
    with reads, FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        results = tree_leaves(workload.program(*arguments))
    return Work(sum(reads.bytes.values()) + sum(result.nbytes for result in results), counter.get_total_flops())
