"""Saved programs with quantised weights."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import spotweld

WORDS, WIDTH = 4000, 256


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH))

    def forward(self, tokens):
        return self.layers(self.table(tokens)) @ self.table.weight.T


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_file_holds_one_packed_copy_for_all_sizes_and_targets(quantize, tmp_path):
    model, tokens = Tied(), torch.randint(WORDS, (7,))
    program = spotweld.capture(model, (tokens,), quantize=quantize, dynamic_shapes=[{0: Dim("n", min=1, max=64)}])
    program.save(tmp_path / "f.weld")
    weights = sum(p.numel() for p in model.parameters())
    assert (tmp_path / "f.weld").stat().st_size < 1.04 * weights + 400_000
    loaded = spotweld.load(tmp_path / "f.weld")
    for count in (1, 2, 7):
        assert torch.equal(loaded(tokens[:count]), program(tokens[:count]))
