"""Checks in eager what tracing demands of control flow, also of the bodies that eager would skip."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fuzz.program import Program, evaluate

Body = Callable[..., Sequence[torch.Tensor]]

_MOST_ELEMENTS = 200_000_000  # In all results of all iterations. Eager takes a second or so.


class _Work(TorchFunctionMode):
    """Counts the elements that eager would make, and ends a program that makes too many."""

    def __init__(self) -> None:
        super().__init__()
        self._elements = 0
        self._iterations = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result._base is None:
            self._elements += result.numel() * self._iterations
        if self._elements > _MOST_ELEMENTS:
            raise ValueError("eager would take minutes")
        return result

    def first_iteration(self, body: Body, state: Any, xs: Any, additional: Any) -> Sequence[torch.Tensor]:
        """It counts for them all."""
        outer = self._iterations
        self._iterations *= len(xs[0])
        try:
            return body(*state, *(x[0] for x in xs), *additional)
        finally:
            self._iterations = outer


def _check_alike(*results: Sequence[torch.Tensor]) -> None:
    if len({tuple(x.shape for x in tensors) for tensors in results}) > 1:
        raise ValueError("the shapes differ")


class _EveryBody:
    """Stands for `torch.ops.higher_order`."""

    def __init__(self, work: _Work) -> None:
        self._work = work

    def cond(self, pred: torch.Tensor, true_fn: Body, false_fn: Body, operands: Any) -> Any:
        return self.switch(pred, (false_fn, true_fn), operands)

    def switch(self, index: torch.Tensor, branches: Sequence[Body], operands: Any) -> Any:
        results = [branch(*operands) for branch in branches]
        _check_alike(*results)
        return results[int(index)]

    def while_loop(self, test: Body, body: Body, carried: Any, additional: Any) -> Any:
        _check_alike(carried, body(*carried, *additional))
        return torch.ops.higher_order.while_loop(test, body, carried, additional)

    def scan(self, body: Body, init: Any, xs: Any, additional: Any) -> Any:
        _check_alike(init, self._work.first_iteration(body, init, xs, additional)[: len(init)])
        return torch.ops.higher_order.scan(body, init, xs, additional)

    def map_impl(self, body: Body, xs: Any, additional: Any) -> Any:
        self._work.first_iteration(body, (), xs, additional)
        return torch.ops.higher_order.map_impl(body, xs, additional)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.ops.higher_order, name)


def all_fit(program: Program) -> bool:
    """Whether every body runs in good time, and gives the shapes that the other branches or the loop's state have."""
    work = _Work()
    try:
        values: dict[str, Any] = {"hop": _EveryBody(work), **program.arguments()}
        with work:
            for step in program.steps:
                values[str(step.name)] = evaluate(step.code, values)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError):
        return False
    return True
