"""What `explain` returns, and its text."""

import os

from spotweld import _core
from spotweld._tools.explain.account import (
    LAYER_HEADINGS,
    Account,
    Part,
    Step,
    duration,
    printable,
    source_of,
    why_apart,
)
from spotweld._tools.explain.page import document, fragment


def _step_lines(number: int, step: Step, part: Part) -> list[str]:
    share = "" if step.seconds is None else f"  {duration(step.seconds)}, {step.seconds / (part.seconds or 1):.0%}"
    details = [step.schedule] + [step.facts()] * (step.seconds is not None)
    details += [f"{place}  {code}".rstrip() for place, code in (source_of(*line) for line in step.lines)]
    details += [f"not fused with {other.step + 1}, {why_apart(other)}" for other in step.neighbours]
    return ["", f"{number:4}  {printable(step.name)}{share}", *(f"      {detail}" for detail in details)]


def _layer_lines(part: Part) -> list[str]:
    rows = [LAYER_HEADINGS, *([printable(cell) for cell in layer.cells()] for layer in part.layers)]
    width = max(len(row[0]) for row in rows)
    return ["", *("  {:{}}  {:8}  {:>8}  {:>7}".format(row[0], width, *row[1:]).rstrip() for row in rows)]


class Explanation:
    """An account of one call, for people. Print it, show it in Jupyter or save it; its wording may change."""

    def __init__(self, account: Account) -> None:
        self._account = account

    def __repr__(self) -> str:
        account = self._account
        lines = [f"{printable(account.name)}: {account.summary()}"]
        for position, part in enumerate(account.parts, start=1):
            lines += ["", f"Graph {position}: {part.summary()}"]
            lines += _layer_lines(part) if part.layers else []
            for number, step in enumerate(part.steps, start=1):
                lines += _step_lines(number, step, part)
        for heading, items in account.eager_sections():
            lines += ["", f"{heading}:", *(f"  {printable(item)}" for item in items)]
        return "\n".join(lines + ["", "Nothing fell back to eager."] * (not account.eager_sections()))

    def _repr_html_(self) -> str:
        return fragment(self._account)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, which needs no other file and runs no script."""
        _core.write_file(os.fspath(path), document(self._account).encode())
