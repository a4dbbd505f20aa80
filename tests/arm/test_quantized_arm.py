"""Quantised products with Arm's dot product instructions."""

import pytest
import torch

import spotweld


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_arm_gives_the_bits_that_x86_does(on_arm, quantize):
    first, second = torch.nn.Linear(100, 70), torch.nn.Conv1d(70, 48, 3)
    x = torch.randn(11, 100)

    def f(x):
        return [second(first(x).relu().T), first(x[:1])]

    want = spotweld.capture(f, (x,), quantize=quantize)(x)
    torch.testing.assert_close(on_arm(f, (x,), core="cortex-a76", quantize=quantize), want, rtol=0, atol=0)


def test_a_core_without_them_refuses_the_file(on_arm):
    layer = torch.nn.Linear(64, 64)
    with pytest.raises(ChildProcessError, match="lacks DotProd"):
        on_arm(lambda x: [layer(x)], (torch.randn(2, 64),), quantize="int8")
