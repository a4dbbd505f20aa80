"""NEON kernels against eager, by the same judge as on this machine's own target."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fuzz import oracle
from fuzz.generator import generate
from fuzz.rules import Undefined
from torch import nn
from torch.export import Dim

import spotweld

sys.path.append(str(Path(__file__).parents[1] / "python" / "operators"))
import samples
from table import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Eager's remarks on the samples.


def pytest_generate_tests(metafunc):
    thorough = metafunc.config.getoption("thorough")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(1000 if thorough else 12))
    if "family" in metafunc.fixturenames:
        cases = []
        for turn, family in enumerate(FAMILIES):
            if any("prims.view_of" in row.code for row in family.rows):
                continue  # capture takes no primitives that are views.
            variants = list(samples.variants(family, turn))
            turn %= len(variants)
            choices = [[variant] for variant in variants] if thorough else [variants[turn:] + variants[:turn]]
            cases += [pytest.param(family, choice, id=f"{family.title}-{choice[0]}") for choice in choices]
        metafunc.parametrize(("family", "variants"), cases)


class SetAside(BaseException):
    """The oracle would take an Exception for the program's own."""


def unexpanded(x):
    """A file cannot hold an expanded tensor."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def judge(program, on_arm):
    f = program.function()
    written = any(step.name is None for step in program.steps)

    def compiled(*args):
        """Eager lends its results' layouts, and the emulated processor gives their values."""

        def whole(*narrow):
            given = [x if x.shape == like.shape else x.expand(like.shape) for x, like in zip(narrow, args, strict=True)]
            return [x.clone() for x in (*f(*given), *given * written)]

        try:
            values = on_arm(whole, [unexpanded(x) for x in args])
        except spotweld.CaptureError as error:
            shares_memory = len({x.untyped_storage().data_ptr() for x in args}) < len(args)
            if not (written and shares_memory and "shares memory with" in str(error)):
                raise
            raise SetAside(f"no file can stand for it: {error}") from None
        except ChildProcessError:  # The command does not tell an error's class.
            f(*args)
            raise
        results = f(*args)
        for target, value in zip((*results, *args * written), values, strict=True):
            assert (target.dtype, target.shape) == (value.dtype, value.shape)
            if torch._debug_has_internal_overlap(target) == 1:
                value = value[tuple(map(slice, unexpanded(target).shape))]
            unexpanded(target).copy_(value)
        return results

    try:
        oracle.check(program, compiled)
    except (Undefined, SetAside) as reason:
        pytest.skip(f"set aside: {reason}")


def test_a_family_of_operators(family, variants, on_arm):
    """In the first of the variants that any row takes."""
    program = next((x for x in (samples.program(family, variant) for variant in variants) if x.steps), None)
    if program is None:
        assert len(variants) == 1, "no row runs at all"
        pytest.skip("no row takes such operands")
    judge(program, on_arm)


def test_a_random_program(seed, on_arm):
    judge(generate(seed), on_arm)


def test_a_model_with_every_kind_of_contraction(on_arm):
    stem = nn.Sequential(
        nn.Conv2d(3, 64, 3, stride=2),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, groups=64),
    ).eval()
    layer = nn.TransformerEncoderLayer(64, 4, 100, 0, "gelu", batch_first=True)

    def f(image):
        tokens = layer(stem(image).flatten(2).mT)
        return [F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)]

    image = torch.randn(2, 3, 37, 41)
    torch.testing.assert_close(on_arm(f, (image,)), f(image), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_over_a_half_cache(queries, on_arm):
    def f(q, k, v, positions):
        visible = torch.arange(300) <= positions[:, None]
        return [F.scaled_dot_product_attention(q, k.float(), v.float(), visible, enable_gqa=True)]

    k, v = torch.randn(1, 2, 300, 22).half(), torch.randn(1, 2, 300, 22).bfloat16()
    args = torch.randn(1, 6, queries, 22), k, v, 141 + torch.arange(queries)
    torch.testing.assert_close(on_arm(f, args), f(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 3), (33, 70)])
def test_dynamic_sizes(shape, on_arm):
    def f(x):
        return [(x @ x.T).softmax(-1), x.cumsum(1).T + 1, x.half() * 2]

    x = torch.randn(shape)
    got = on_arm(f, (torch.randn(5, 9),), (x,), dynamic_shapes=({0: Dim("rows"), 1: Dim("columns")},))
    torch.testing.assert_close(got, f(x), rtol=1e-4, atol=1e-4)


def test_a_bad_index_is_reported(on_arm):
    with pytest.raises(ChildProcessError, match="out of bounds for dimension 0"):
        on_arm(lambda x, i: [x[i]], (torch.ones(5), torch.tensor([0, 1, 2, 3, 5])))


def test_a_program_that_capture_refuses_is_a_failure():
    def refusing(f, args):
        raise spotweld.CaptureError("a bug")

    with pytest.raises(BaseException, match="a bug") as caught:
        judge(generate(0), refusing)
    assert isinstance(caught.value, AssertionError)
