"""Python may use the values of tensors that follow from constants, as a diffusion scheduler does."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import spotweld


class Sampler:
    def __init__(self):
        self.times, self.levels = torch.tensor([6, 4, 2, 0]), torch.linspace(0.9, 0.1, 8)

    def __call__(self, x):
        for time in self.times:
            index = (self.times == time).nonzero()[0].item()
            level = self.levels[time - 2] if time >= 2 else torch.tensor(1.0)
            x = x.sin() * level + float(np.asarray(self.levels.sqrt()).max()) * index
        return x


def test_a_change_to_such_a_tensor_takes_another_trace(tmp_path):
    sampler, x = Sampler(), torch.randn(3)
    program = spotweld.capture(sampler, (x,), fallback=False)
    assert_close(program(x), sampler(x))
    for tensor, value in ((sampler.times, 1), (sampler.levels, 4.0)):
        tensor.numpy()[0] = value  # It counts no version.
        assert_close(program(x), sampler(x))
    program.save(tmp_path / "f.weld", ["avx2"])
    assert_close(spotweld.load(tmp_path / "f.weld")(x), sampler(x))


COUNT, WEIGHT = torch.zeros(()), torch.nn.Parameter(torch.ones(()))
UNKNOWN = {
    "an argument": lambda x: x.sum() + COUNT,
    "a parameter": lambda x: WEIGHT.detach(),
    "a random number": lambda x: torch.rand(()),
    "a counter": lambda x: COUNT.add_(1),
}


@pytest.mark.parametrize("value", UNKNOWN.values(), ids=UNKNOWN)
def test_other_values_stay_unknown(value):
    with pytest.raises(spotweld.CaptureError, match="Python needs the value of a tensor here"):
        spotweld.capture(lambda x: x + 1 if value(x) > 0.5 else x, (torch.ones(3),))
    assert COUNT == 0


def test_a_write_through_an_array_is_an_error():
    def f(x):
        table = torch.zeros(3)
        table.numpy()[0] = 1
        return x + table

    with pytest.raises(ValueError, match="read-only"):
        spotweld.capture(f, (torch.ones(3),))


def test_a_file_cannot_have_such_a_tensor_as_state(tmp_path):
    flag = torch.zeros(())
    read = spotweld.capture(lambda x: x + 1 if flag else x * 2, (torch.ones(3),))
    with pytest.raises(spotweld.UnsupportedError, match="uses the value of 'flag'"):
        spotweld.save(tmp_path / "f.weld", {"read": read, "set": spotweld.capture(lambda: flag.add_(1))})
