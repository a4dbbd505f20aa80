"""What the front end's tests share."""

import copy

import torch


def native(f, dynamic=None, **options):
    return torch.compile(f, backend="spotweld", fullgraph=True, dynamic=dynamic, options={"fallback": False} | options)


def partly_eager(f, dynamic=None, **options):
    return native(f, dynamic, fallback=True, **options)


def assert_like_eager(f, compiled, *args):
    """Compares results and changes to the arguments, strides included."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    torch.testing.assert_close((compiled(*ours), ours), (f(*theirs), theirs), check_stride=True, equal_nan=True)
