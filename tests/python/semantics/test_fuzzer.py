"""The fuzzer notices each kind of difference, shrinks it, and survives a crash or a hang."""

import itertools
import os
import time

import pytest
import torch
from fuzz import branches, campaign, oracle
from fuzz.comparison import Mismatch
from fuzz.generator import MAX_STEPS, MIN_STEPS, generate
from fuzz.program import Program, Step, script
from fuzz.routes import VARYING, Route, tracer_for
from fuzz.rules import Undefined
from fuzz.series import Counts, Series
from fuzz.shrink import shrink
from fuzz.variation import NEW_CALLS, Variation
from fuzz.worker import Died, Worker

from spotweld._capture.saving.remainder import Remainder
from spotweld._compile import specializer

pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAM = Program(
    inputs=(Step("x0", "data(0, 'small', (4, 70), torch.float32)[:, :65]"),),
    steps=(
        Step("v0", "x0.exp()", "function"),
        Step("v1", "v0 * x0"),
        Step("v2", "x0.sum(0)", "sums"),
        Step("v3", "x0[1]"),
        Step(None, "v3.add_(v2)"),
    ),
    outputs=("v0", "v1", "v3"),
)


def step_up(x, count=1):
    return (x.view(torch.int32) + count).view(torch.float32)


def edited(old, new):
    namespace = {"torch": torch, "step_up": step_up}
    exec(PROGRAM.source().replace(old, new), namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("x0.exp()", "step_up(x0.exp(), 40)", "values"),
        ("v0 * x0", "step_up(v0 * x0)", "values"),
        ("v0 * x0", "(v0 * x0).where(x0 != 0, -0.0)", "values"),
        ("x0.sum(0)", "x0.sum(0) + 1e-6", "values"),
        ("v3.add_(v2)", "v3.add_(v2); x0._base[0, 69] = 9", "values"),
        ("v0 * x0", "(v0 * x0).double()", "type"),
        ("v0 * x0", "(v0 * x0).t().contiguous().t()", "strides"),
        ("v1, v3]", "v1, v3.clone()]", "aliasing"),
        ("x0[1]", "x0[9]", "IndexError"),
    ],
)
def test_a_planted_fault_is_found(old, new, kind):
    with pytest.raises(Mismatch) as raised:
        oracle.check(PROGRAM, edited(old, new))
    assert raised.value.kind == kind


def test_an_error_within_the_bound_is_followed():
    oracle.check(PROGRAM, edited("x0.exp()", "step_up(x0.exp(), 2)"))


def test_a_long_float64_average_may_be_more_exact_than_eagers():
    x = Step("x0", "torch.full((1, 1, 40_000), 0.1, dtype=torch.float64)")
    program = Program((x,), (Step("v0", "F.adaptive_avg_pool1d(x0, 2)", "averages"),), ("v0",))
    oracle.check(program, lambda x: [x[..., :2].clone()])
    with pytest.raises(Mismatch, match="values"):
        oracle.check(program, lambda x: [x[..., :2] + 1e-12])


def test_a_missing_error_is_found():
    program = Program((Step("x0", "torch.arange(3)"),), (Step("v0", "x0 // x0", "division"),), ("v0",))
    oracle.check(program, program.function())
    with pytest.raises(Mismatch, match="no error"):
        oracle.check(program, lambda x: [x])


def test_an_error_is_due_even_if_its_value_is_not_used():
    steps = Step("v0", "x0 // x0", "division"), Step("v1", "v0.new_ones(())")
    with pytest.raises(Mismatch, match="no error"):
        oracle.check(Program((Step("x0", "torch.arange(3)"),), steps, ("v1",)), lambda x: [x.new_ones(())])


def test_an_inexact_step_that_cannot_be_seen_gets_no_verdict():
    hidden = Program(PROGRAM.inputs, PROGRAM.steps, ("v1",))
    with pytest.raises(Undefined):
        oracle.check(hidden, hidden.function())


def test_a_seed_gives_one_program_that_eager_defines():
    for seed in range(30):
        program = generate(seed)
        assert program == generate(seed) and MIN_STEPS <= len(program.steps) <= MAX_STEPS
        oracle.check(program, program.function())


def test_a_failure_shrinks_to_a_script_that_runs():
    def fails(program):
        return oracle.is_defined(program) and any(".sum(" in step.code for step in program.steps)

    small = shrink(PROGRAM, fails)
    assert [step.code for step in small.steps] == ["x0.sum(0)"]
    assert small.arguments()["x0"].numel() <= 4
    exec(script(small, [small.inputs]), {"__name__": "script"})


WITH_NUMBERS = Program(
    inputs=(Step("x0", "data(0, 'small', (3, 17), torch.float32)"),),
    steps=(Step("v0", "torch.arange(0.0, given(4))"), Step("v1", "x0.roll(given(-2), 1).reshape(17, -1)")),
    outputs=("v0", "v1"),
)


def test_a_series_has_new_ints_and_tensors_that_give_only_a_shape():
    variations = [Variation(WITH_NUMBERS, seed, signed=False) for seed in range(8)]
    assert {x.is_shape for variation in variations for x in variation.parameters} == {False, True}
    for variation in variations:
        first, *others, last = variation.calls()
        assert first is last and len({call.program for call in (first, *others)}) == NEW_CALLS + 1
        assert "4" not in variation.general.source()
    assert {tracer_for(seed) for seed in range(1, 241)} >= set(VARYING)


@pytest.mark.parametrize("tracer", VARYING)
def test_an_int_without_a_guard_is_found(tracer, monkeypatch):
    passes_ints = (k for k in range(99) if not any(x.is_shape for x in Variation(WITH_NUMBERS, k, False).parameters))
    route = Route(tracer, seed=next(passes_ints))
    assert Series(WITH_NUMBERS, route).check() == Counts(NEW_CALLS)
    traits = specializer.Specializer.traits
    monkeypatch.setattr(specializer.Specializer, "traits", lambda self: [0] * len(traits(self)))
    with pytest.raises(Mismatch, match=r"in call [2-6]"):
        Series(WITH_NUMBERS, route).check()


def saved_series(code):
    program = Program((Step("x0", "data(0, 'small', (17, 9), torch.float32)"),), (Step("v0", code),), ("v0",))
    return Series(program, Route("sizes", target="avx2", saves=True))


def test_a_file_that_lacks_a_declared_size_is_found(monkeypatch):
    code = "x0 + 1 if x0.shape[0] > 16 and x0.shape[0] < 18 + x0.shape[1] // 9 else x0 * 2"
    assert saved_series(code).check() == Counts(NEW_CALLS)
    monkeypatch.setattr(Remainder, "pick", lambda *_: None)
    with pytest.raises(Mismatch, match="GuardError: once saved"):
        saved_series(code).check()


def test_a_file_may_refuse_a_size_that_became_static():
    assert saved_series("x0 + sum(range(x0.shape[0]))").check() == Counts(NEW_CALLS)


@pytest.mark.parametrize("loop", ["hop.map_impl({}, [x0], [])[0]", "hop.scan({}, [], [x0], ())[0]"])
def test_a_body_that_would_take_minutes_in_all_its_iterations_is_not_run(loop):
    def program(rows):
        step = Step("v0", loop.format("lambda a0: [a0.repeat(300_000)[:1].clone()]"))
        return Program((Step("x0", f"torch.ones({rows}, 1)"),), (step,), ("v0",))

    assert branches.all_fit(program(3)) and not branches.all_fit(program(1000))


def test_a_series_prints_as_a_script_that_runs():
    exec(Series(WITH_NUMBERS, Route("sizes")).script(), {"__name__": "script"})


def _undefined(*_):
    return campaign.Verdict(campaign.UNDEFINED, "planted")


def _with_calls_set_aside(*_):
    return campaign.Verdict(campaign.AGREED, calls=Counts(3, ("planted",)))


@pytest.mark.parametrize("judge", [_undefined, _with_calls_set_aside])
def test_a_campaign_that_sets_much_aside_ends_and_fails(judge, monkeypatch):
    monkeypatch.setattr(campaign, "_judge_seed", judge)
    limits = campaign.Limits(count=100, seconds=60, failures=1)
    tally = campaign.run(itertools.count(), frozenset(), [Worker(seconds=60)], limits, campaign.as_line)
    assert tally.kinds.total() == 6 and not tally.passed


def test_a_worker_outlives_a_crash_and_a_hang():
    worker = Worker(seconds=60)
    with pytest.raises(Died, match="status 3"):
        worker.call(os._exit, 3)
    worker.send(time.sleep, 60)
    worker.deadline = 0
    with pytest.raises(Died, match="no progress"):
        worker.receive()
    assert worker.call(abs, -2) == 2
    with pytest.raises(Died, match="processor time"):
        Worker(seconds=0.2).call(sum, range(10**15))


def test_a_worker_that_makes_progress_outlives_its_deadline(monkeypatch):
    worker = Worker(seconds=60)
    monkeypatch.setattr(worker, "_processor_time", itertools.count(step=10).__next__)
    worker.send(time.sleep, 0.2)
    worker.deadline = 0
    assert worker.receive() is None
