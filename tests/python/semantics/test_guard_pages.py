"""No kernel touches memory next to a buffer. Arguments, results and intermediates lie against an unreadable page."""

import ctypes
import faulthandler
import multiprocessing
import resource
import signal

import pytest
import torch
import torch.nn.functional as F
from fuzz.routes import compile_by

from spotweld._tools import testing


@pytest.fixture(params=["after", "before"])
def guarded(request, monkeypatch):
    """Runs a function, compiled, on guarded copies of its arguments."""
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", request.param)

    def run(f, *args):
        return compile_by("aten", f)(*(testing.guarded_copy(x, request.param == "before") for x in args))

    return run


def small(*shape, dtype=torch.float32):
    return torch.randint(1, 4, shape).to(dtype)


def tails(*xs):
    return [y for x in xs for y in (x + x, x.double(), x > 1, x.amax(-1), x.sum(0), x.cumsum(-1), x.flip(-1))]


def strided(x):
    return [x[:, ::2] + 1, x[:, 2::3].sum(1), x[:, -1] * 2, x[:1].expand(4, -1) + 1, x.flatten()[1::16] + 1]


def masked(x):
    pads = (
        F.pad(x, (20, 20, 2, 2)),
        F.pad(x, (3, 3), "reflect"),
        F.pad(x, (40, 0)).sum(1),
        F.pad(x, (0, 0, 9, 9)).amax(0),
    )
    return [*pads, torch.cat([x, x + 1, x], 1), torch.cat([x, x]).t().contiguous(), x.roll(5, 1), x.diag_embed(2)]


def transposes(*xs):
    return [y for x in xs for y in (x.t().contiguous(), x.t().contiguous() + x.view(x.t().shape))]


def rows(x):
    centered = x - x.amax(1, keepdim=True)
    return [centered * centered.sum(1, keepdim=True), x.sort(dim=1, stable=True).indices, x.argmax(0)]


def products(a, b):
    return [a @ b, b.t() @ a.t(), (a @ a.t()).relu() @ a, a[-1] @ b, a @ b[:, -1], F.linear(b, b, b[:, 0])]


def windows(x, w):
    convolutions = F.conv2d(x, w, padding=2), F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[..., :1, :1])
    depthwise = F.conv2d(x, w[0, :, None], padding=1, groups=3)
    pools = F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2, 2, 1)
    return [*convolutions, depthwise, *pools, F.conv_transpose2d(x, w.transpose(0, 1), stride=2)]


CASES = {
    "tails": (
        tails,
        lambda: [small(3, n, dtype=t) for n, t in [(1, torch.float32), (17, torch.float32), (7, torch.int64)]],
    ),
    "narrow_tails": (tails, lambda: [small(2, 65, dtype=torch.uint8), small(3, 9, dtype=torch.float16)]),
    "threaded_tails": (lambda x: [x + 1, x.sum(), x.sum(0), x.amax(1)], lambda: [small(1001, 333)]),
    "strided": (strided, lambda: [small(3, 33)]),
    "narrow_strided": (strided, lambda: [small(3, 33, dtype=torch.int8)]),
    "masked": (masked, lambda: [small(3, 19)]),
    "wide_masked": (lambda x: [F.pad(x, (0, 0, 9, 9)).float().amax(0)], lambda: [small(3, 12).double()]),
    "narrow_masked": (masked, lambda: [small(3, 19, dtype=torch.bfloat16)]),
    "transposes": (transposes, lambda: [small(67, 35), small(33, 70, dtype=torch.float16), small(17, 19).double()]),
    "rows": (rows, lambda: [small(5, 37)]),
    "matmul": (products, lambda: [small(13, 37), small(37, 51)]),
    "long_matmul": (lambda a, b: [a @ b], lambda: [small(70, 1031), small(1031, 101)]),
    "convolution": (windows, lambda: [small(2, 3, 7, 19), small(17, 3, 3, 3)]),
    "channels_last": (windows, lambda: [small(2, 7, 9, 3).movedim(-1, 1), small(17, 3, 3, 3)]),
}


@pytest.mark.parametrize("name", CASES)
def test_edges(guarded, name):
    f, make = CASES[name]
    args = make()
    torch.testing.assert_close(list(guarded(f, *args)), f(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: [x[i]],
        lambda x, i: [x[0][i] + 1],
        lambda x, i: [F.embedding(i, x).sum(0)],
        lambda x, i: [x.gather(1, i[None])],
        lambda x, i: [x.index_add(0, i, x)],
        lambda x, i: [x.scatter(1, i[None], 1)],
    ],
    ids=["rows", "elements", "embedding", "gather", "index_add", "scatter"],
)
def test_a_bad_index_is_not_followed(guarded, f, dtype):
    x, index = small(19, 19, dtype=dtype), torch.arange(19)
    torch.testing.assert_close(list(guarded(f, x, index)), f(x, index))
    index[[0, 7, 11, 18]] = torch.tensor([-20, 2**32, -(2**63), 19])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        f(x, index)
    with pytest.raises(expected.type) as raised:
        guarded(f, x, index)
    assert raised.type is expected.type


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The child takes no lock, so other threads do no harm.
@pytest.mark.parametrize(("before", "outside"), [(False, 20), (True, -1)])
def test_the_guard_does_fault(before, outside):
    x = testing.guarded_copy(torch.ones(5), before)

    def read(offset):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(x.data_ptr() + offset, 1)

    def status_of_reading(offset):
        child = multiprocessing.get_context("fork").Process(target=read, args=(offset,))
        child.start()
        child.join()
        return child.exitcode

    assert [status_of_reading(offset) for offset in (0, 19, outside)] == [0, 0, -signal.SIGSEGV]
