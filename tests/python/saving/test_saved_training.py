"""A saved training step takes eager's steps, from the first on."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.export import Dim
from torch.testing import assert_close

import spotweld


@pytest.fixture(autouse=True)
def with_gradients():
    with torch.enable_grad():
        yield


class Trainer:
    def __init__(self, make_optimizer, model=None, style="zero first"):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False))
        self.optimizer, self.style = make_optimizer(self.model.parameters()), style

    def step(self, x, y):
        if self.style in ("zero first", "keep zeros"):
            self.optimizer.zero_grad(set_to_none=self.style == "zero first")
        loss = F.mse_loss(self.model(x), y)
        loss.backward()
        if self.style == "clip":
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        if self.style in ("zero last", "clip"):
            self.optimizer.zero_grad()
        return loss.detach()


def batch(n=5):
    return torch.randn(n, 3), torch.randn(n, 1)


def saved(trainer, folder, **options):
    spotweld.capture(trainer.step, batch(), **options).save(folder / "step.weld", targets=["avx2"])
    return spotweld.load(folder / "step.weld")


def assert_trains_alike(session, trainer, sizes=(5, 5, 5), **settings):
    for n in sizes:
        x, y = batch(n)
        assert_close(session(x, y, **settings), trainer.step(x, y))
    expected = trainer.model.state_dict()
    assert_close({name: session.state[name] for name in expected}, dict(expected))


class Averaging(optim.Optimizer):
    """It replaces its state, which starts as neither zeros nor a gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                self.state[p]["mean"] = 0.5 * self.state[p].get("mean", torch.tensor(2.0) * p) + p.grad
                p -= group["lr"] * self.state[p]["mean"]


MOMENTUM = functools.partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.01)
ADAMW = functools.partial(optim.AdamW, lr=0.05)
OPTIMIZERS = {
    "sgd": functools.partial(optim.SGD, lr=0.1),
    "momentum": MOMENTUM,
    "nesterov": functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "adam": functools.partial(optim.Adam, lr=0.05, amsgrad=True, foreach=True),
    "adamw": ADAMW,
    "rmsprop": functools.partial(optim.RMSprop, momentum=0.5),
    "adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.5),
    "rprop": optim.Rprop,
    "custom": Averaging,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_trains_from_the_first_step(name, tmp_path):
    trainer = Trainer(OPTIMIZERS[name])
    before = copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()))
    loaded = saved(trainer, tmp_path)
    assert_close(trainer.model.state_dict(), before[0], rtol=0, atol=0)
    assert_close(trainer.optimizer.state_dict()["state"], before[1]["state"], rtol=0, atol=0)
    assert all(p.grad is None for p in trainer.model.parameters())
    assert_trains_alike(loaded, trainer)
    loaded.reset()
    assert_trains_alike(loaded, Trainer(OPTIMIZERS[name]))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("style", ["zero first", "zero last", "keep zeros", "never zero", "clip"])
def test_wherever_the_gradients_are_zeroed(style, steps, tmp_path):
    trainer = Trainer(MOMENTUM, style=style)
    for _ in range(steps):
        trainer.step(*batch())
    assert_trains_alike(saved(trainer, tmp_path), trainer)


def test_the_state_has_the_names_of_the_state_dict(tmp_path):
    trainer = Trainer(ADAMW, nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 1, bias=False)))
    loaded = saved(trainer, tmp_path)
    assert_trains_alike(loaded, trainer)
    kept = {
        f"optimizer.state.{name}.{key}": value
        for name, p in trainer.model.named_parameters()
        for key, value in trainer.optimizer.state[p].items()
    }
    assert_close(dict(loaded.state), {**trainer.model.state_dict(), **kept})


@pytest.mark.parametrize(
    ("make", "settings"),
    [(ADAMW, {"lr": 0.2, "betas": (0.5, 0.7), "weight_decay": 0.3}), (MOMENTUM, {"lr": 0.0, "momentum": 0.2})],
)
def test_settings_are_keywords_with_defaults(make, settings, tmp_path):
    trainer = Trainer(make)
    loaded, defaults = saved(trainer, tmp_path), {key: trainer.optimizer.defaults[key] for key in settings}
    trainer.optimizer.param_groups[0].update(settings)
    assert_trains_alike(loaded, trainer, **settings)
    trainer.optimizer.param_groups[0].update(defaults)
    assert_trains_alike(loaded, trainer)


def test_a_setting_that_takes_another_branch_is_refused_and_changes_nothing(tmp_path):
    trainer = Trainer(MOMENTUM)
    loaded = saved(trainer, tmp_path)
    with pytest.raises(spotweld.GuardError, match="momentum"):
        loaded(*batch(), momentum=0.0)
    assert_trains_alike(loaded, trainer)


def test_each_group_has_its_own_settings(tmp_path):
    def make(parameters):
        first, *others = parameters
        return optim.SGD([{"params": [first], "lr": 0.3}, {"params": others}], lr=0.1)

    trainer = Trainer(make)
    loaded = saved(trainer, tmp_path)
    trainer.optimizer.param_groups[1]["lr"] = 0.02
    assert_trains_alike(loaded, trainer, lr_1=0.02)


@pytest.mark.parametrize("first", [1, 4])
def test_variants_share_the_first_step(first, tmp_path):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.shape[0] > 1 else x * 2)

    trainer, n = Trainer(MOMENTUM, Branching(3, 1)), Dim("n", min=1)
    assert_trains_alike(saved(trainer, tmp_path, dynamic_shapes=[{0: n}, {0: n}]), trainer, (first, 1, 7, 2))


def test_both_forms_of_a_step_drop_out_the_same_elements(tmp_path):
    weight = nn.Parameter(torch.zeros(64))
    optimizer = optim.SGD([weight], lr=1.0, momentum=0.5)

    def step():
        optimizer.zero_grad()
        mask = F.dropout(torch.ones(64))
        (weight * mask).sum().backward()
        optimizer.step()
        return mask

    spotweld.capture(step).save(tmp_path / "step.weld", targets=["avx2"])
    loaded = spotweld.load(tmp_path / "step.weld")
    first, second = loaded(), loaded()
    assert not torch.equal(first, second)
    assert_close(loaded.state["weight"], -1.5 * first - second)


def test_another_entry_sees_the_trained_weights(tmp_path):
    trainer, (x, _) = Trainer(ADAMW), batch()
    with torch.no_grad():
        predict = spotweld.capture(trainer.model, (x,), freeze=True)
    entries = {"predict": predict, "train": spotweld.capture(trainer.step, batch())}
    spotweld.save(tmp_path / "f.weld", entries, targets=["avx2"])
    session = spotweld.load(tmp_path / "f.weld").session()
    for _ in range(3):
        assert_close(session["predict"](x), trainer.model(x).detach())
        example = batch()
        assert_close(session["train"](*example), trainer.step(*example))


def test_gradients_are_state_where_no_step_uses_them(tmp_path):
    model, (x, _) = nn.Linear(3, 1), batch()

    def accumulate(x):
        model(x).square().sum().backward()

    spotweld.capture(accumulate, (x,)).save(tmp_path / "f.weld", targets=["avx2"])
    loaded = spotweld.load(tmp_path / "f.weld")
    for _ in range(2):
        loaded(x)
        accumulate(x)
    assert_close([loaded.state["weight.grad"], loaded.state["bias.grad"]], [model.weight.grad, model.bias.grad])


def test_an_entry_that_needs_another_s_gradients_to_exist_is_refused(tmp_path):
    model, (x, _) = nn.Linear(3, 1), batch()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    entries = {
        "accumulate": spotweld.capture(lambda x: model(x).sum().backward(), (x,)),
        "update": spotweld.capture(lambda: optimizer.step()),
    }
    with pytest.raises(spotweld.UnsupportedError, match=r"grad' in Python, after which the entry 'update' computes"):
        spotweld.save(tmp_path / "f.weld", entries, targets=["avx2"])
    model(x).sum().backward()
    spotweld.save(tmp_path / "f.weld", entries, targets=["avx2"])
    loaded = spotweld.load(tmp_path / "f.weld")
    for programs in (loaded, entries):
        programs["accumulate"](x)
        programs["update"]()
    assert_close(loaded.state["weight"], model.weight.detach())
