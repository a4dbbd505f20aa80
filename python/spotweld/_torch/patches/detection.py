"""Traces torchvision's `batched_nms` for any number of boxes.

It chooses between two methods by that number, which data often decides, and one of them loops over classes in Python.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# With more coordinates than this, torchvision takes the classes one by one, and does not move their boxes apart.
_MOST_MOVED = {"cpu": 4000, "cuda": 100_000}


def _grouped_nms(boxes: Tensor, scores: Tensor, threshold: float, groups: Tensor) -> Tensor:
    kept = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def _new_result(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_library = torch.library.Library("spotweld", "FRAGMENT")
_library.define(
    "grouped_nms(Tensor dets, Tensor scores, float iou_threshold, Tensor groups) -> Tensor",
    tags=[torch.Tag.dynamic_output_shape],
)
_library.impl("grouped_nms", _grouped_nms, "CompositeExplicitAutograd")
torch.library.register_fake("spotweld::grouped_nms", _new_result, lib=_library)


def importers() -> list[Any]:
    return [module for module in [*sys.modules.values()] if "batched_nms" in getattr(module, "__dict__", ())]


def batched_nms(usual: Callable[..., Any], boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    if boxes.dim() != 2 or scores.dim() != 1 or idxs.dim() != 1 or not boxes.is_floating_point():
        return usual(boxes, scores, idxs, iou_threshold)
    torch._check(boxes.shape[1] == 4, lambda: "boxes should have 4 elements in dimension 1")
    for other in (scores, idxs):
        torch._check(other.shape[0] == boxes.shape[0], lambda: "batched_nms needs a score and a class for each box")
    boxes, scores = boxes.detach(), scores.detach()
    moves = idxs.new_full((), boxes.numel(), dtype=torch.int64) <= _MOST_MOVED[boxes.device.type]
    largest = torch.nn.functional.pad(boxes.flatten(), (0, 1), value=-torch.inf).max()
    moved = boxes + (idxs.to(boxes) * (largest + 1))[:, None]
    return torch.ops.spotweld.grouped_nms(moved.where(moves, boxes), scores, iou_threshold, idxs.masked_fill(moves, 0))
