"""The programs that are measured, in groups."""

from collections.abc import Callable

import torch

from benchmarks.workloads import kernels, models, pretrained, programs
from benchmarks.workloads.workload import Workload

__all__ = ["GROUPS", "Workload", "seeded"]

GROUPS: dict[str, tuple[Callable[..., Workload], ...]] = {
    "kernels": (*kernels.SCALABLE, kernels.tiny),
    "extra-kernels": kernels.EXTRA,
    "programs": programs.ALL,
    "models": models.COMMON,
    "extra-models": models.EXTRA,
    "pretrained": pretrained.ALL,
    "int8": models.COMMON,
    "bfloat16": (models.linear_64, models.linear_512, models.minilm, models.bert_base, models.resnet50),
    "training": models.TRAINED,
    "scaling": kernels.SCALABLE,
    "threads": (kernels.pairwise_nearest, kernels.matmul, kernels.causal_attention, models.bert_base, models.resnet50),
    "cores": (models.bert_base, models.resnet50, models.mobilenet_v2, models.prompt),
}


def seeded(builder: Callable[..., Workload], **sizes: int) -> Workload:
    torch.manual_seed(0)
    return builder(**sizes)
