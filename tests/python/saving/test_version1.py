"""A file that the first version wrote runs for ever, with or without PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fixture import PATH, Sampler, arguments

import spotweld

WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
import numpy as np, spotweld
x = np.cos(np.arange(48, dtype=np.float32)).reshape(6, 8)
result = spotweld.load(sys.argv[1])(x, {"columns": np.array([3, -1, 7]), "seen": np.zeros(2, np.int16)})
assert type(result["y"]) is np.ndarray
print(json.dumps(result["y"].tolist()))
"""


def test_it_gives_eagers_results():
    loaded, model = spotweld.load(PATH), Sampler()
    for rows, scale in ((6, 0.5), (19, -3.0)):
        ours, theirs = arguments(rows), arguments(rows)
        got, want = loaded(*ours, scale=scale), model(*theirs, scale=scale)
        assert got["rest"][-2:] == ("mixed", None)
        got["rest"], want["rest"] = got["rest"][:-2], want["rest"][:-2]
        torch.testing.assert_close((got, ours), (want, theirs), check_stride=True)
    x, batch = arguments(6)
    with pytest.raises(spotweld.GuardError, match="40"):
        loaded(*arguments(41))
    with pytest.raises(IndexError):
        loaded(x, batch | {"columns": torch.tensor([0, 1, 24])})
    with pytest.raises(spotweld.GuardError, match="mode"):
        loaded(x, batch, mode="plain")


def test_it_runs_where_torch_is_not_installed():
    package = Path(spotweld.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH, PATH], cwd=package)
    torch.testing.assert_close(torch.tensor(json.loads(printed)), Sampler()(*arguments(6))["y"])


def test_it_has_sessions():
    module = spotweld.load(PATH)
    (name,) = module.state
    session = module.session()
    session["forward"](*arguments(6))
    with pytest.raises(IndexError):
        session(arguments(6)[0], arguments(6)[1] | {"columns": torch.tensor([0, 1, 24])})
    assert (session.state[name], module.state[name]) == (1, 0)
