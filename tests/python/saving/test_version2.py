"""A file that the second version wrote runs for ever."""

import pytest
import torch
from fixture import ATTACHMENTS, PATH_2, Learner
from shell import command

import spotweld


def test_it_gives_eagers_results():
    module, model = spotweld.load(PATH_2), Learner()
    assert module.attachments == ATTACHMENTS
    session, x = module.session(), torch.arange(16.0).cos()
    for tokens, settings in (([3, 31, 0], {}), ([17], {"lr": 2}), ([5] * 9, {"lr": 0.5})):
        torch.testing.assert_close(session["read"](torch.tensor(tokens)), model.read(torch.tensor(tokens)))
        model.optimizer.param_groups[0]["lr"] = settings.get("lr", 0.25)
        session["learn"](x, **settings), model.learn(x)
    for name in ("cache", "length", "gain", "same_gain"):
        torch.testing.assert_close(session.state[name], model.state_dict()[name])
    with pytest.raises(spotweld.GuardError, match="between 1 and 9"):
        session["read"](torch.arange(10))


def test_it_has_all_that_the_version_added():
    shown = command("inspect", PATH_2)
    for part in (
        "format version 2",
        "variant 2 of 2",
        "by default 0.25",
        "in panels",
        ", zeros",
        "gain = same_gain",
        "words: 7 B",
    ):
        assert part in shown
