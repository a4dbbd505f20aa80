"""Sizes that only the data knows."""

import pytest
import torch
from programs import distinct, native, partly_eager
from torch.export import Dim

import spotweld
from spotweld._tools import testing


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "after")


def masks(x):
    rows = x[x[:, 0] > 0]
    doubled = x.clone()
    doubled[x > 1] = x[x > 1] * 2
    return (x > 0).nonzero(), x.masked_select(x[0] > 0).mean(), x[:, x[0] > 0].softmax(1), rows @ rows.t(), doubled


def items(x, n):
    k = n.item()
    return x[:k] + 1, x[k:], x[:, k] * 2, x.new_ones(abs(k)), x.narrow(1, 1, n.abs().item()).sum(1)


def assert_native(record):
    (program,) = record.compiled
    assert not program.opaque_ids


def test_masks_choose_any_number_of_elements():
    compiled = native(masks)
    with testing.record() as record:
        for shift in (0, -9, 9, 1):
            x = testing.guarded_copy(torch.randn(9, 37) + shift)
            torch.testing.assert_close(compiled(x), masks(x), atol=1e-3, rtol=1e-4, equal_nan=True)
    assert_native(record)


def test_an_item_is_a_size_or_an_index_also_in_a_saved_file(tmp_path):
    with testing.record() as record:
        program = spotweld.capture(items, (torch.randn(5, 7), torch.tensor(2)), dynamic_shapes=({0: Dim.DYNAMIC}, None))
    assert_native(record)
    program.save(tmp_path / "items.weld", targets=["avx2"])
    for run in (program, spotweld.load(tmp_path / "items.weld")):
        for rows, k in ((5, 3), (4, 0), (3, 6), (9, -2), (1, -5)):
            x, n = testing.guarded_copy(torch.randn(rows, 7)), torch.tensor(k)
            got = run(x, n)
            torch.testing.assert_close(got, items(x, n))
        with pytest.raises((IndexError, RuntimeError)):
            run(x, torch.tensor(7))
    assert program(x, torch.tensor(0))[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x, n: x[n.item()], IndexError),
        (lambda x, n: x.new_zeros(-n.item()), RuntimeError),
        (lambda x, n: x[x > n].max(), RuntimeError),
        (lambda x, n: x[x > n][torch.zeros(2, dtype=torch.int64)], IndexError),
        (lambda x, n: x[x > n] + x[x > -n], RuntimeError),
        (lambda x, n: x[:2].expand(n.item(), 2)[(torch._check(n.item() < 3), 0)[1]], RuntimeError),
    ],
)
def test_what_eager_refuses_raises_and_the_program_runs_again(f, error):
    x = torch.tensor([1.0, 2.0, 3.0])
    program = spotweld.capture(f, (x, torch.tensor(0)), fallback=False)
    for _ in range(2):
        with pytest.raises(error):
            program(x, torch.tensor(5))


def test_kernels_go_on_with_a_result_whose_size_eager_found():
    def f(x):
        return (distinct(x) * 2).cumsum(0)

    compiled = partly_eager(f)
    with testing.record() as record, pytest.warns(spotweld.FallbackWarning):
        for high in (1, 5, 50):
            x = torch.randint(high, (40,))
            torch.testing.assert_close(compiled(x), f(x))
    assert record.fallback_operators == ["tests.distinct.default"]
    assert len(record.compiled) == 1
