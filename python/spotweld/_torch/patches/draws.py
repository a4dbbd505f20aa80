"""Follows the random generator through a trace, which draws nothing from the real one.

Activation checkpointing saves the generator's state and later rewinds to it, so that dropout draws the same mask again.
"""

from typing import Any

import torch

from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.api.operators import Operator
from spotweld._torch.patches.patching import state

aten = torch.ops.aten


def is_draw(op: Any) -> bool:
    """The CPU's attention operators have the tag, but no dropout, and Spotweld's collective has it too."""
    seeded = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return seeded and "attention" not in str(op) and op.namespace != "spotweld"


def is_same_generator(a: torch.Generator, b: torch.Generator) -> bool:
    return a._cdata == b._cdata  # type: ignore[attr-defined, no-any-return]


class Draws:
    def __init__(self) -> None:
        self._masks: list[tuple[float, torch.Tensor] | None] = []  # For each draw, if it was a dropout.
        self.position = 0
        self.generators: list[torch.Generator] = []  # Those that operators were given.
        self.states: dict[int, tuple[torch.Tensor, int]] = {}  # Those that were asked for, by their ids.

    def run(self, op: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        self.position += 1
        self.generators += [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        is_dropout = op is aten.native_dropout.default and args[2] is not False
        if self.position > len(self._masks):
            result = op(*args, **kwargs)
            self._masks.append((args[1], result[1]) if is_dropout else None)
            return result
        rate, mask = self._masks[self.position - 1] or (None, None)
        if not is_dropout or mask is None or (rate, mask.shape) != (args[1], args[0].shape):
            raise Untraceable("it rewinds the random generator, after which only dropout can be repeated")
        return args[0] * mask * (1 / (1 - args[1]) if args[1] < 1 else 0), mask


def get_state(_usual: object) -> torch.Tensor:
    draws, saved = state(Draws), torch.default_generator.get_state()
    draws.states[id(saved)] = saved, draws.position
    return saved


def set_state(_usual: object, new_state: object) -> None:
    draws = state(Draws)
    if id(new_state) not in draws.states:
        raise Untraceable("it seeds the random generator; do that before calling the program")
    draws.position = draws.states[id(new_state)][1]
