"""Every row of the table against eager. All tensors lie against guard pages, so a stray access ends the process."""

import dataclasses
import functools

import backward_families
import manual
import older_pytorch
import pytest
import samples
from distributions import DRAWS
from fuzz import oracle
from fuzz.routes import compile_program
from table import FAMILIES

from spotweld._tools import testing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Eager's remarks on the samples.

# Rules that no expression on tensors reaches by itself, with the tests that do.
ELSEWHERE = {
    "aten.copy_.default": "semantics/test_writes_and_aliases.py",
    "aten.random.from": "none, since fx cannot print a call to an overload that is named like a keyword",
    "aten._grouped_mm.default": "kernels/test_experts.py",
    "transformers.grouped_mm_fallback.default": "kernels/test_experts.py",
    "aten.nonzero.default": "sizes/test_data.py",
    "aten.masked_select.default": "sizes/test_data.py",
    "aten._local_scalar_dense.default": "operators/test_numbers.py",
    "aten._assert_async.default": "operators/test_numbers.py",
    "aten._assert_async.msg": "operators/test_numbers.py",
    "aten._assert_tensor_metadata.default": "operators/test_numbers.py",
    "aten.unfold_backward.default": "complex/test_fft.py",
    "spotweld.attend.default": "kernels/test_flex_attention.py",
    "aten.repeat_interleave.Tensor.length": "operators/test_vision_and_graphs.py",
}
# Likewise, by the start of their names.
FAMILIES_ELSEWHERE = {
    "complex/test_complex_tensors.py": "_conj conj_physical _neg_view complex. polar. view_as_",
    "complex/test_fft.py": "_fft_",
    "linalg/test_factorizations.py": """
        _linalg_ linalg_cholesky linalg_householder linalg_inv linalg_ldl linalg_lu linalg_matrix_sqrth linalg_pinv
        linalg_polar linalg_qr linalg_solve cholesky_ geqrf lu_unpack ormqr triangular_solve
    """,
    "operators/test_vision_and_graphs.py": "_unique unique_ bincount grouped_nms nms. roi_align _roi_align",
}


@pytest.mark.parametrize(
    ("family", "variant", "before"),
    [
        pytest.param(family, variant, (k + turn) % 4 == 0, id=f"{family.title}-{variant}")
        for turn, family in enumerate(FAMILIES)
        for k, variant in enumerate(samples.variants(family, turn))
    ],
)
def test_a_family_agrees_with_eager(monkeypatch, family, variant, before):
    rows = [row for row in family.rows if not any(name in row.code for name in older_pytorch.ROWS)]
    program = samples.program(dataclasses.replace(family, rows=rows), variant)
    if not program.steps:
        pytest.skip("no row takes such operands")
    monkeypatch.setenv("SPOTWELD_GUARD_PAGES", "before" if before else "after")
    oracle.check(program, compile_program("aten", program), functools.partial(testing.guarded_copy, before=before))


def test_every_row_runs_and_every_rule_has_a_row_and_the_manual_lists_them():
    """One test, since all three need the same slow survey."""
    surveys = {row.code: samples.survey(row, family.rank) for family in FAMILIES for row in family.rows}
    assert [code for code, (dtypes, _) in surveys.items() if not dtypes] == []

    covered = set(ELSEWHERE).union(*(names for _, names in surveys.values()))
    covered |= set().union(*map(backward_families.backward_calls, backward_families.FAMILIES))
    starts = tuple(" ".join(FAMILIES_ELSEWHERE.values()).split())
    covered |= {name for name in testing.operator_names() if name.partition(".")[2].startswith(starts)}
    covered |= {f"aten.{name}" if "." in name else f"aten.{name}.default" for name in DRAWS}
    assert [
        name
        for name in testing.operator_names()
        if name not in covered and not name.startswith(("builtins.", "math.", "operator.", "torch."))
    ] == []
    assert manual.page() == manual.PATH.read_text(), "run ./dev operators"
