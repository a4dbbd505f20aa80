"""The program in version1.weld. Running this file writes it, which is only for a format that is not yet released."""

from pathlib import Path

import torch

import spotweld

PATH = Path(__file__).with_name("version1.weld")


class Sampler(torch.nn.Module):
    """A little of all that a file can hold."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(8 * 24.0).sin().view(8, 24))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, batch, *, scale=0.5, floor=-0.5, mode="mixed"):
        self.calls += 1
        batch["seen"].add_(1)
        y = (x @ self.weight).tanh()[:, batch["columns"]] * scale
        first = torch.cond(self.calls == 1, lambda: x + 1, lambda: x * 3, ())
        _, doubled = torch.while_loop(lambda n, v: n > 0, lambda n, v: (n - 1, v * 2), (self.calls + 1, first))
        return {
            "doubled": doubled,
            "y": y.t(),
            "sorted": x.sort().values.asin() if floor < 0 else x,
            "rest": (x[1:], scale * 2, self.calls + 0, torch.rand(3) < 1, mode, None),
        }


def arguments(rows):
    x = torch.arange(rows * 8.0).cos().view(rows, 8)
    return x, {"columns": torch.tensor([3, -1, 7]), "seen": torch.zeros(2, dtype=torch.int16)}


if __name__ == "__main__":
    with torch.no_grad():
        shapes = {"x": {0: torch.export.Dim("rows", min=2, max=40)}}
        spotweld.capture(Sampler(), arguments(6), dynamic_shapes=shapes, fallback=False, cache=False).save(PATH)
