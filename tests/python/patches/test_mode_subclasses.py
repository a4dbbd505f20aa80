"""PyTorch finds rules by a mode's exact class, and Spotweld's subclasses must get those of its own."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from spotweld._torch.patches.modes import FakeMode


class Doubling(torch._ops.HigherOrderOperator):
    def __call__(self, x):
        return super().__call__(x)


def test_a_rule_is_inherited_whenever_it_is_registered():
    op = Doubling("doubling_for_a_subclass")
    op.fallthrough(torch._C.DispatchKey.AutogradCPU)
    with FakeMode() as own:
        x = torch.ones(3)
        with pytest.raises(NotImplementedError, match="doubling_for_a_subclass has no rule for FakeTensorMode"):
            op(x)
        op.py_impl(FakeTensorMode)(lambda mode, x: (mode, x.shape[0] * 2))
        assert op(x) == (own, 6)
