"""A sample of the checks. `./dev gpu-check --simulate` runs them all."""

import contextlib
import unittest

import pytest
from checks import corpus, libraries, programs, runtime, schedules, workloads
from fuzz.program import Program, Step
from planting import edited

from benchmarks.workloads import GROUPS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Eager's remarks on the samples.

ARCHITECTURES = ("sm_80", "sm_90", "sm_100")
# These few reach each of the programs on random rows. Only the rest of those is left out.
LEFT_OUT = {f"rows_{seed}" for seed in range(len(schedules.ROW_PROGRAMS), schedules.ROW_SEEDS)}
ALL = [
    pytest.param(check, id=name)
    for module in (runtime, libraries, schedules, programs)
    for name, check in module.CHECKS.items()
    if name not in LEFT_OUT
]


@contextlib.contextmanager
def nothing_set_aside():
    try:
        yield
    except unittest.SkipTest as reason:
        pytest.fail(f"this sample checks nothing, so take another: {reason}")


@pytest.mark.parametrize("check", ALL)
def test_a_check_passes(check):
    check()


@pytest.mark.parametrize("builder", GROUPS["kernels"], ids=lambda builder: builder.__name__)
def test_a_benchmark_kernel_agrees_with_eager(builder):
    workloads.kernel(builder, shrink=32)


@pytest.mark.parametrize(("turn", "title"), list(enumerate(family.title for family in corpus.FAMILIES[::4])))
def test_a_family_of_operators_compiles_and_agrees_with_eager(on, turn, title):
    with on(ARCHITECTURES[turn % 3]), nothing_set_aside():
        next(check for name, check in corpus.CHECKS.items() if name.startswith(f"{title}-"))()


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_random_program_compiles_and_agrees_with_eager(on, seed):
    with on(ARCHITECTURES[seed % 3]), nothing_set_aside():
        corpus.random_program(seed)


@pytest.mark.parametrize(("x", "is_right"), [(-2.457, True), (2.001, False)])
def test_lgamma_may_have_an_absolute_error_only_where_cuda_documents_that(x, is_right):
    program = Program((Step("x0", f"torch.tensor([{x}])"),), (Step("v0", "prims.lgamma(x0)", "function"),), ("v0",))
    with (
        edited("= lgammaf(", "= 1.2e-7f + lgammaf("),
        contextlib.nullcontext() if is_right else pytest.raises(AssertionError),
    ):
        corpus.judge(program, "aten")
