"""The sizes that a saved file must serve."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from spotweld._capture.saving.coverage import Coverage
from spotweld._capture.saving.solver import holds_at

Promise = Callable[[Mapping[str, Any]], bool]  # Takes a call's arguments by name.


def save(program: Any, path: Path, targets: list[str] | None) -> Promise:
    """The file promises every declared size, unless the example's trace has made it static or equal to another.

    That much is settled before the search for variants, so the promise does not depend on what the search finds.
    """
    with mock.patch.object(Coverage, "variants", autospec=True, side_effect=Coverage.variants) as search:
        program.save(path, targets)
    coverage: Coverage = search.call_args.args[0]

    def covers(arguments: Mapping[str, Any]) -> bool:
        declared = coverage.declared
        values = coverage.source.call.shapes.solve(arguments)
        point = {symbol: values[mark.root] for symbol, mark in declared.marks.items()}
        is_declared = all(value in declared.box[symbol] for symbol, value in point.items())
        return is_declared and all(holds_at(equality, point) for equality in coverage.equalities)

    return covers
