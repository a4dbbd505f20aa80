"""How tests compile a program and compare it with eager."""

import copy

import torch
from fuzz.comparison import check_aliasing, check_elements, check_layout, same_bits
from torch.utils._pytree import tree_leaves

try:
    from torch._higher_order_ops.switch import switch
except ImportError:
    switch = None  # older_pytorch.py lists the tests that then fail.


@torch.library.custom_op("tests::distinct", mutates_args=())
def distinct(x: torch.Tensor) -> torch.Tensor:
    """It runs in eager, and data decides its size."""
    return x.unique()


distinct.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def native(f, dynamic=None, **options):
    return torch.compile(f, backend="spotweld", fullgraph=True, dynamic=dynamic, options={"fallback": False} | options)


def partly_eager(f, dynamic=None, **options):
    return native(f, dynamic, fallback=True, **options)


def assert_like_eager(f, compiled, *args):
    """Compares results and changes to the arguments, strides included."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close((compiled(*ours), ours), (f(*theirs), theirs), check_stride=True, equal_nan=True)


def assert_identical(f, *args, compiled=None):
    """The results and the arguments have eager's bits, strides and shared memory."""

    def run(function):
        given = copy.deepcopy(args)
        tensors = [x for x in tree_leaves((function(*given), given)) if isinstance(x, torch.Tensor)]
        return {f"tensor {position}": x for position, x in enumerate(tensors)}

    got, want = run(compiled or native(f)), run(f)
    assert got.keys() == want.keys()
    for name in want:
        check_layout(name, got[name], want[name])
        check_elements(name, same_bits(got[name], want[name]), got[name], want[name])
    check_aliasing(got, want)
