"""`math.sqrt` of a dynamic size stays dynamic, though `math` is never patched."""

import math
import math as maths
from math import sqrt

import pytest
import torch
from needs import one_trace_serves, small

import spotweld


def after_a_local_import(x):
    import math

    return x * math.sqrt(x.shape[0])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * sqrt(x.shape[0]),
        lambda x: x * maths.sqrt(x.shape[0]) + maths.floor(maths.pi),
        lambda x: x * sum(map(math.sqrt, (x.shape[0], 4))),
        lambda x: x * x.shape[0] ** 0.5,
        lambda x: torch.cond(x.sum() < 99, lambda: x * math.sqrt(x.shape[0]), lambda: x + 1) * math.sqrt(x.shape[0]),
    ],
)
def test_one_trace_serves_every_size(f):
    one_trace_serves(f, small(4), small(16), lowest=2)
    assert math is maths and sqrt is math.sqrt and type(sqrt) is type(len)


def test_where_there_is_no_stand_in_the_size_is_guarded():
    program = spotweld.capture(after_a_local_import, (small(4),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    assert program(torch.ones(9)).eq(3).all()
