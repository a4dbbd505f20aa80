"""Adds to a weight what calibration has found for it."""

from typing import Any, NamedTuple

import torch

from spotweld._importer.builder import Builder
from spotweld._importer.propagation import Results
from spotweld._importer.sites import Site
from spotweld._importer.values import TensorValue, Value

aten = torch.ops.aten


class Correction(NamedTuple):
    change: torch.Tensor  # Flat, so that it does not count as a weight of its own.
    maximum: float  # Of the weight. Once that differs, the weight has changed, and the correction no longer applies.


def corrected(builder: Builder, weight: TensorValue, correction: Correction) -> Value:
    shape, dtype, fakes = list(weight.fake.shape), correction.change.dtype, builder.propagator.fakes

    def call(target: Any, *args: Any, like: torch.Tensor, alias: int = -1) -> Value:
        return builder.define(Site(target, args, {}), Results([like], [like], [alias]))[0]

    dense = fakes.make(dtype, shape, correction.change.view(shape).stride(), 0)
    change = call(aten.view.default, builder.add_constant(correction.change), shape, like=dense, alias=0)
    maximum = call(aten.max.default, weight, like=fakes.make(weight.fake.dtype, (), (), 0))
    holds = call(aten.eq.Scalar, maximum, correction.maximum, like=fakes.make(torch.bool, (), (), 0))
    change = call(aten.mul.Tensor, change, holds, like=dense)
    like = fakes.make(weight.fake.dtype, shape, weight.fake.stride(), 0)
    fake = builder.propagator.fake_for(like, weight.traced)
    return TensorValue(call(aten.add.Tensor, weight, change, like=fake).id, weight.traced, fake)
