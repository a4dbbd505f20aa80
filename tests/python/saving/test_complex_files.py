"""Saved programs take, keep and give complex tensors."""

import numpy as np
import pytest
import torch
from shell import command
from torch.testing import assert_close

import spotweld


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.nn.Buffer(torch.full((2, 3), 1j, dtype=torch.complex128))

    def forward(self, z):
        return {"out": self.total.add_(z).clone().conj()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("complex") / "f.weld"
    with torch.no_grad():
        spotweld.capture(Accumulator(), (torch.ones(2, 3, dtype=torch.complex128),)).save(path, targets=["avx2"])
    return path


def test_arguments_of_any_layout_and_state(path):
    model, loaded = Accumulator(), spotweld.load(path)
    z = torch.randn(3, 2, dtype=torch.complex128)
    for given in (z.mT, z.mH, z.view(2, 3)):
        assert_close(loaded(given), model(given))
    with pytest.raises(spotweld.GuardError, match="complex128"):
        loaded(z.mT.cfloat())


def test_the_command_reads_and_writes_them(path, tmp_path):
    z = np.arange(6).reshape(2, 3) * (1 + 2j)
    np.save(tmp_path / "z.npy", z.astype(">c16"))
    command("run", path, tmp_path / "z.npy", "-o", tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), (z + 1j).conj())
    assert "cannot hold" in command("run", path, tmp_path / "z.npy", "-o", tmp_path / "out.safetensors", status=1)
    assert "is complex" in command("run", path, "z=1", "-o", tmp_path / "out.npy", status=1)
