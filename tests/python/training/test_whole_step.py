"""A forward pass, a backward pass and an optimiser's step as one captured program."""

import copy
import functools

import pytest
import torch
from torch import nn, optim, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld._tools import testing

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": functools.partial(optim.Adam, lr=0.01, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.01, foreach=True),
    "RAdam": functools.partial(optim.RAdam, lr=0.01, weight_decay=0.01, foreach=True),
    "fused SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "fused AdamW": functools.partial(optim.AdamW, lr=0.01, fused=True),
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
    with testing.record() as record:
        both(3)
        ours.optimizer.load_state_dict(copy.deepcopy(eager.optimizer.state_dict()))
        both(2)
    assert not record.compiled


@pytest.mark.parametrize(
    "make_optimizer", [functools.partial(optim.ASGD, t0=2), optim.Adafactor], ids=["ASGD", "Adafactor"]
)
@torch.enable_grad()
def test_optimisers_that_compute_in_python(make_optimizer):
    model, x = nn.Linear(4, 8), randn(5, 4)
    ours, eager = ((each, make_optimizer(each.parameters())) for each in (model, copy.deepcopy(model)))

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    program = spotweld.capture(functools.partial(step, *ours), fallback=False)
    for _ in range(6):
        program()
        step(*eager)
    assert_close(*((model.state_dict(), optimizer.state_dict()["state"]) for model, optimizer in (ours, eager)))


@torch.enable_grad()
def test_each_update_is_one_kernel_in_place():
    weights = [nn.Parameter(randn(rows, 100)) for rows in (300, 500)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = optim.AdamW(weights)
    optimizer.step()
    tensors = [*weights, *(x for state in optimizer.state.values() for x in state.values())]
    program, before = spotweld.capture(optimizer.step, fallback=False), [(x.data_ptr(), x.clone()) for x in tensors]
    with testing.record() as record:
        program()
    assert record.launches <= 2 * len(weights)  # The others count the steps.
    assert record.arena_bytes < 1000 and "allocate" not in record.ran[0].text
    assert all(x.data_ptr() == address and not x.equal(old) for x, (address, old) in zip(tensors, before, strict=True))


@torch.enable_grad()
def test_a_step_that_accumulates_checkpoints_and_clips_with_a_tensor_as_its_rate():
    def step(trainer, batches):
        trainer.optimizer.zero_grad(set_to_none=False)
        for x in batches:
            checkpoint(trainer.model, x, use_reentrant=False).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)
        trainer.optimizer.step()
        return norm

    ours, eager = trainers(lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)))
    program = spotweld.capture(functools.partial(step, ours), (randn(2, 5, 4),), fallback=False)
    with testing.record() as record:
        for batches in randn(5, 2, 5, 4):
            assert_close(program(batches), step(eager, batches))
            ours.scheduler.step()
            eager.scheduler.step()
    assert_close(ours.state(), eager.state())
    assert len(record.compiled) == 1  # For the second step.


def test_a_tensor_in_the_place_of_a_scalar_stays_a_value():
    def f(x, amount):
        return x.add(x, alpha=amount), x.addcdiv(x, x.exp(), value=amount), torch.full((2,), amount)

    x = randn(3)
    program = spotweld.capture(f, (x, torch.tensor(2.0)), fallback=False)
    with testing.record() as record:
        assert_close(program(x, torch.tensor(5.0)), f(x, torch.tensor(5.0)))
    assert not record.compiled


@torch.enable_grad()
def test_a_scheduler_cannot_step_inside():
    trainer, _ = trainers(OPTIMIZERS["SGD"])
    before = trainer.optimizer.param_groups[0]["lr"]
    with pytest.raises(spotweld.CaptureError, match="step the scheduler outside"):
        spotweld.capture(lambda: (trainer.step(randn(5, 4), randn(5, 2)), trainer.scheduler.step()))
    assert trainer.optimizer.param_groups[0]["lr"] == before


def test_the_backward_pass_is_traced_on_the_calling_thread():
    """A GPU's would run on one of autograd's, where a checkpoint could not rewind the generator."""

    def f(x):
        return x + torch.autograd.is_multithreading_enabled()

    assert spotweld.capture(f, (torch.zeros(1),))(torch.zeros(1)).item() == 0
    assert torch.autograd.is_multithreading_enabled()
