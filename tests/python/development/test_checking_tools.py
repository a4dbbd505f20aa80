"""The tools that check Spotweld never report as passed what they did not check."""

import collections
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import check_gradients
import pytest
import torch

from spotweld._compile import backend

with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [*sys.path]):
    import gpu_check
    from gpu_check import FAILED, INCOMPLETE, PASSED, SKIPPED

ROOT = Path(__file__).parents[3]


class Canned(gpu_check.Session):
    """Its jobs end in the given ways, and there is no time for any more."""

    def __init__(self, words, outcomes):
        self._arguments, self._start, self._outcomes = gpu_check.parse_arguments(words), 0, outcomes

    def _verdicts(self, job, stage, names, jobs):
        return ((name, *outcome) for name, outcome in zip(names, self._outcomes, strict=False))


@pytest.mark.parametrize(
    ("stage", "outcomes", "verdict"),
    [
        ("models", [], INCOMPLETE),
        ("models", [(SKIPPED, "it needs transformers")] * 6, INCOMPLETE),
        ("fuzz", [(PASSED, None)] * 19, INCOMPLETE),
        ("fuzz", [(PASSED, None), (SKIPPED, "")] * 10, INCOMPLETE),
        ("fuzz", [(FAILED, "")], FAILED),
        ("fuzz", [(PASSED, None)] * 20, PASSED),
    ],
)
def test_a_stage_of_gpu_check_passes_only_if_all_of_it_ran(stage, outcomes, verdict):
    assert Canned(["--programs", "20"], outcomes).run(stage) == verdict


@pytest.mark.parametrize(
    ("words", "changed", "line", "status"),
    [
        ("", {}, "All passed", 0),
        ("", {"models": INCOMPLETE}, "Incomplete: models", 3),
        ("", {"models": INCOMPLETE, "fuzz": FAILED}, "Failed: fuzz. Incomplete: models", 1),
        ("corpus --part 2/3", {}, "Passed: corpus (part 2 of 3)", 0),
        ("runtime --simulate", {}, "Passed: runtime (on the simulated GPU)", 0),
        ("runtime --only nothing", {"runtime": gpu_check.NOT_CHOSEN}, "Incomplete: nothing was chosen", 3),
    ],
)
def test_gpu_check_says_how_much_has_passed(words, changed, line, status):
    arguments = gpu_check.parse_arguments(words.split())
    assert gpu_check.conclusion(dict.fromkeys(arguments.stages, PASSED) | changed, arguments) == (line, status)


def test_the_parts_of_a_stage_make_up_the_whole():
    names = list("abcdefg")
    parts = [name for k in (1, 2, 3) for name in Canned(["--part", f"{k}/3"], [])._chosen(names)]
    assert collections.Counter(parts) == collections.Counter(names)


def test_the_gpu_tests_fail_where_they_cannot_run():
    script = "import sys, pytest; sys.modules['torch'] = None; sys.exit(pytest.main(['tests/gpu']))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and "the GPU tests need the simulated GPU" in done.stderr


@torch.enable_grad()
def test_check_gradients_counts_a_failure_of_the_back_end_as_an_error(monkeypatch):
    def breaking(x):
        torch._dynamo.graph_break()
        return x.sin()

    for name, f in ("sin", lambda x: x.sin()), ("breaking", breaking):
        monkeypatch.setitem(check_gradients.ITEMS, name, lambda f=f: [(f, (torch.ones(2, requires_grad=True),))])
    assert [check_gradients.judge(name)[0] for name in ("sin", "breaking")] == ["ok", "skipped"]
    monkeypatch.setattr(backend, "parse_options", mock.Mock(side_effect=KeyError("a bug")))
    assert check_gradients.judge("sin")[0] == "error"
