"""A forward pass, a backward pass and an optimiser's step as one captured program."""

import copy
import functools

import pytest
import torch
from torch import nn, optim, randn
from torch.testing import assert_close

import spotweld
from spotweld import _testing

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": functools.partial(optim.Adam, lr=0.01, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.01, foreach=True),
}


class Trainer:
    def __init__(self, model, make_optimizer):
        self.model = model
        self.optimizer = make_optimizer(model.parameters())
        self.scheduler = optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"], [p.grad for p in self.model.parameters()]


def trainers(make_optimizer):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2, bias=False))
    return Trainer(model, make_optimizer), Trainer(copy.deepcopy(model), make_optimizer)


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
@torch.enable_grad()
def test_steps_follow_eager_from_the_first(make_optimizer):
    ours, eager = trainers(make_optimizer)
    program = spotweld.capture(ours.step, (randn(5, 4), randn(5, 2)), fallback=False)
    assert not ours.optimizer.state and type(ours.optimizer.param_groups[0]["lr"]) is float

    def both(count):
        for _ in range(count):
            batch = randn(5, 4), randn(5, 2)
            assert_close(program(*batch), eager.step(*batch))
            ours.scheduler.step()
            eager.scheduler.step()
        assert_close(ours.state(), eager.state())

    both(2)
    with _testing.record() as record:
        both(3)
        ours.optimizer.load_state_dict(copy.deepcopy(eager.optimizer.state_dict()))
        both(2)
    assert not record.compiled


@torch.enable_grad()
def test_a_scheduler_cannot_step_inside():
    trainer, _ = trainers(OPTIMIZERS["SGD"])
    before = trainer.optimizer.param_groups[0]["lr"]
    with pytest.raises(spotweld.CaptureError, match="step the scheduler outside"):
        spotweld.capture(lambda: (trainer.step(randn(5, 4), randn(5, 2)), trainer.scheduler.step()))
    assert trainer.optimizer.param_groups[0]["lr"] == before
