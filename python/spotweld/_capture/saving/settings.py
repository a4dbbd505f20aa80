"""An optimiser's settings, as keyword arguments with defaults."""

import collections
import dataclasses
import inspect
from collections.abc import Sequence
from inspect import Parameter

import sympy

from spotweld._calling.trees import Tree
from spotweld._capture.saving.draft import Draft
from spotweld._capture.trace import Trace


def setting_names(trace: Trace) -> list[str]:
    """`lr`, or else `lr_0`, `lr_1` and so on, if there are several groups or the function has an `lr` of its own."""
    keys = [key for key, _ in trace.setting_trees]
    taken, counts = {*trace.signature.parameters, *trace.argument_names}, collections.Counter(keys)
    names = []
    for key in keys:
        name = stem = key if isinstance(key, str) and key.isidentifier() else "setting"
        number = 0
        while name in taken or (name == stem and counts[key] > 1):
            name, number = f"{stem}_{number}", number + 1
        taken.add(name)
        names.append(name)
    return names


def flat_setting_names(trace: Trace) -> list[str]:
    named = zip(setting_names(trace), trace.setting_trees, strict=True)
    return [leaf for name, (_, tree) in named for leaf, _ in tree.leaves(name)]


def with_settings(trace: Trace, values: Sequence[float]) -> tuple[inspect.Signature, list[Tree]]:
    """They come last, so the keywords that `**kwargs` had become parameters too."""
    if not trace.settings:
        return trace.signature, trace.parameters
    pairs = []
    for parameter, tree in zip(trace.signature.parameters.values(), trace.parameters, strict=True):
        if parameter.kind is Parameter.VAR_KEYWORD:
            pairs += [
                (Parameter(x, Parameter.KEYWORD_ONLY), own) for x, own in zip(tree.keys, tree.children, strict=True)
            ]
        else:
            pairs.append((parameter, tree))
    remaining = iter(values)
    for name, (_, tree) in zip(setting_names(trace), trace.setting_trees, strict=True):
        default = tree.build([next(remaining) for _ in tree.leaves("")])
        plain = tree.map_leaves(lambda leaf: dataclasses.replace(leaf, types=(float,)))
        pairs.append((Parameter(name, Parameter.KEYWORD_ONLY, default=default), plain))
    return inspect.Signature([parameter for parameter, _ in pairs]), [tree for _, tree in pairs]


def assumed_floats(drafts: Sequence[Draft]) -> tuple[set[int], dict[int, set[float]]]:
    """The positions of the floats that must keep their values, and by position, values that a setting must not take.

    An optimiser takes another branch for `momentum == 0`, say, but the same for any other value.
    """
    fixed, excluded = set(), collections.defaultdict(set)
    for trace in (trace for draft in drafts for trace in draft.assumed):
        for condition, positions in trace.float_conditions:
            excludes = isinstance(condition, sympy.Ne) and condition.lhs.is_Symbol and condition.rhs.is_Number
            if excludes and positions[0] >= len(trace.argument_names):
                excluded[positions[0]].add(float(condition.rhs))
            else:
                fixed.update(positions)
    return fixed, excluded
