"""Spotweld's subclasses of PyTorch's fake and functional modes. The table of patches fills their lists of overrides."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from spotweld._core import unprofiled
from spotweld._torch.api import compatibility
from spotweld._torch.api.operators import is_higher_order

Overrides = list[Callable[..., Any]]


def _overridden(usual: Callable[..., Any], overrides: Overrides) -> Callable[..., Any]:
    for override in overrides:
        usual = functools.partial(override, usual)
    return usual


def _lacks_rule(op: Any, subclass: type, base: type) -> bool:
    return subclass not in op.python_key_table and (base in op.python_key_table or is_higher_order(op))


def _inherit_rule(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch finds an operator's rule for a mode by the mode's exact class. This registers one, and starts again."""
    (base,) = type(mode).__bases__

    def usual(mode: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if base not in op.python_key_table:
            raise NotImplementedError(f"{op.name()} has no rule for {base.__name__}")
        return op.python_key_table[base](mode, *args, **kwargs)

    @op.py_impl(type(mode))  # type: ignore[untyped-decorator]
    def rule(mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _overridden(usual, mode.rules)(mode, op, *args, **kwargs)

    with mode:
        call = functools.partial(op.dispatch, torch._C.DispatchKey.Python) if is_higher_order(op) else op
        return call(*args, **(kwargs or {}))


class FakeMode(FakeTensorMode):
    supports_higher_order_operators = True
    operators: ClassVar[Overrides] = []  # Of `dispatch`.
    rules: ClassVar[Overrides] = []  # Of higher-order operators' rules, with the operator after the mode.
    is_correcting = False  # Whether the strides of an outer operator's results are going to be corrected.

    def __enter__(self) -> Any:
        compatibility.keep_device_guard()
        return super().__enter__()

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _lacks_rule(func, FakeMode, FakeTensorMode):
            return _inherit_rule(self, func, args, kwargs)
        return _overridden(FakeTensorMode.dispatch, self.operators)(self, func, types, args, kwargs or {})


class FunctionalMode(FunctionalTensorMode):
    supports_higher_order_operators = True
    operators: ClassVar[Overrides] = []
    shortcuts: ClassVar[Overrides] = []  # They run after all of those.
    rules: ClassVar[Overrides] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The inherited method does."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _lacks_rule(func, FunctionalMode, FunctionalTensorMode):
            return _inherit_rule(self, func, args, kwargs)
        usual = _overridden(FunctionalTensorMode.__torch_dispatch__, self.shortcuts)
        return unprofiled(_overridden(usual, self.operators), self, func, types, args, kwargs or {})


_SUBCLASSES: dict[type, type] = {FakeTensorMode: FakeMode, FunctionalTensorMode: FunctionalMode}


def adopt(mode: Any) -> Any:
    """Gives Spotweld's subclass to a mode that PyTorch has made for one of Spotweld's traces."""
    mode.__class__ = _SUBCLASSES.get(type(mode), type(mode))
    return mode


def make_subclass(usual: Callable[..., None], mode: Any, *args: Any, **kwargs: Any) -> None:
    usual(mode, *args, **kwargs)
    adopt(mode)
