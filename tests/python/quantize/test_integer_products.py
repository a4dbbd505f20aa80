"""Products of tensors that were quantised elsewhere."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import spotweld
from spotweld._tools import testing


class IntegerLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        weight = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
        weight[0], weight[1] = -128, 127
        self.register_buffer("weight", weight)

    def forward(self, x):
        return torch._int_mm(x, self.weight.T)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 48), (200, 71), (16, 64)])
def test_frozen_int8_weights_use_the_integer_kernels_and_nothing_saturates(inputs, outputs, tmp_path):
    layer, x = IntegerLinear(inputs, outputs), torch.randint(-128, 128, (11, inputs), dtype=torch.int8)
    x[0], x[1] = -128, 127
    want = x.int() @ layer.weight.int().T
    with testing.record() as record:
        program = spotweld.capture(layer, (x,), freeze=True, fallback=False, dynamic_shapes=[{0: Dim("n", min=1)}])
        assert torch.equal(program(x), want)
    assert any("byte_product" in name for name in record.ran[0].launches)
    program.save(tmp_path / "f.weld", targets=["avx2"])
    for run in (program, spotweld.load(tmp_path / "f.weld")):
        for rows in (1, 6):
            assert torch.equal(run(x[:rows]), want[:rows])


class Codes(torch.Tensor):
    """A weight as quantisation libraries wrap it."""

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        raise NotImplementedError(func)


def test_capture_freezes_the_tensors_inside_a_weight():
    layer, x = nn.Module(), torch.randint(-128, 128, (3, 64), dtype=torch.int8)
    layer.register_buffer("weight", Codes(torch.randint(-128, 128, (64, 64), dtype=torch.int8)))
    with testing.record() as record:
        got = spotweld.capture(lambda x: torch._int_mm(x, layer.weight.codes), (x,), freeze=True)(x)
    assert torch.equal(got, x.int() @ layer.weight.codes.int())
    assert any("byte_product" in name for name in record.ran[0].launches)
