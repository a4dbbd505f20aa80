"""Computes the views that eager conjugates or negates lazily, by a bit that kernels cannot see.

Such a view becomes a plain tensor with the same values, unless the program could tell that from a view.
"""

from typing import Any

import torch

from spotweld._importer.builder import Builder
from spotweld._importer.propagation import Results
from spotweld._importer.sites import Site, addresses_storage, makes_view
from spotweld._importer.values import TensorValue, Value
from spotweld._torch.api import symints

aten = torch.ops.aten


def _views_of(node: torch.fx.Node) -> list[torch.fx.Node]:
    return [node, *(view for user in node.users if makes_view(user.target) for view in _views_of(user))]


def may_compute(builder: Builder, node: torch.fx.Node, site: Site) -> bool:
    if node.target not in (aten._conj.default, aten._neg_view.default) or not isinstance(site.args[0], TensorValue):
        return False
    own = _views_of(node)
    if any(addresses_storage(user.target) for view in own for user in view.users):
        return False
    if builder.without_python or not any(map(_is_returned, own)):  # A saved program has no lazy results.
        return True
    base: Any = node
    while makes_view(base.target):
        base = base.args[0]
    is_new = base.op == "call_function" and all(x.target is not aten.copy_.default for x in (base, *base.users))
    is_alone = not any(_is_returned(view) for view in _views_of(base) if view not in own)
    return is_new and is_alone and symints.is_always_packed(site.args[0].fake)  # A copy has no gaps.


def _is_returned(node: torch.fx.Node) -> bool:
    return any(user.op == "output" for user in node.users)


def compute(builder: Builder, site: Site, traced: Any) -> Value:
    source = builder.propagator.own_fake(site.args[0])
    fake = builder.propagator.fakes.run(aten.empty_like.default, [source], {})
    return builder.define(site, Results([traced], [fake], [-1]))[0]
