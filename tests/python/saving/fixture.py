"""The programs in version1.weld and version2.weld. Running this file writes the newest, which is only for a format that
is not yet released. The first was `capture(Sampler(), arguments(6))`, with 2 to 40 rows, saved by version 0.1.0."""

from pathlib import Path

import torch

import spotweld

PATH = Path(__file__).with_name("version1.weld")
PATH_2 = PATH.with_name("version2.weld")
ATTACHMENTS = {"words": b"one\0two", "empty": b""}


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


class Learner(torch.nn.Module):
    """A little of all that version 2 adds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(32 * 16.0).sin().view(32, 16))
        self.register_buffer("cache", torch.zeros(1024, 16))
        self.register_buffer("length", torch.tensor(2))
        self.gain = torch.nn.Parameter(torch.ones(16))
        self.same_gain = self.gain
        self.optimizer = torch.optim.SGD([self.gain], lr=0.25)

    @torch.no_grad()
    def read(self, tokens):
        rows = self.table[tokens] * self.gain
        self.cache.index_copy_(0, self.length + torch.arange(tokens.shape[0]), rows)
        self.length += tokens.shape[0]
        return (-rows if tokens.shape[0] == 1 else rows + self.cache[2]) @ self.table.t()

    def learn(self, x):
        self.optimizer.zero_grad()
        with torch.enable_grad():
            (x * self.gain).square().mean().backward()
        self.optimizer.step()


if __name__ == "__main__":
    model, shapes = Learner(), [{0: torch.export.Dim("n", min=1, max=9)}]
    entries = {
        "read": spotweld.capture(model.read, (torch.arange(3),), dynamic_shapes=shapes, cache=False),
        "learn": spotweld.capture(model.learn, (torch.ones(16),), cache=False),
    }
    spotweld.save(PATH_2, entries, targets=["avx2", "avx512", "neon"], attachments=ATTACHMENTS)
