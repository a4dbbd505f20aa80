"""Records a call as often as it takes: again with more values known if it fails, and after its side effects."""

import contextlib
import dataclasses

from spotweld._base import locations
from spotweld._base.errors import CaptureError
from spotweld._base.limits import MAX_VARIANTS
from spotweld._capture.dynamic_shapes import DynamicShapes, Hints
from spotweld._capture.recording import Call, ChangesConstant, Recording
from spotweld._capture.refusals import NEEDS_NUMBER
from spotweld._capture.state.changes import redo
from spotweld._capture.symbolic_arguments import Pinned
from spotweld._torch.api import symints


def record(call: Call) -> list[Recording]:
    """A function that changes the Python state is recorded twice: for this call, and for the calls after it."""
    first = _record_once(call)
    for pinned in first.sizes.pinned.values() if call.is_example else ():
        _check_varies(call, first, pinned)
    # Flags cannot change without end, and the other use of a second recording is to show that the first can be saved.
    if not first.effects or (first.stored_tensors and all(type(new) is bool for _, new in first.effects)):
        return [first]
    redo(first.effects, True)
    try:
        second = _record_once(call)
    finally:
        redo(first.effects, False)
    for place, new in second.effects:
        if type(new) is not bool:
            raise CaptureError(
                f"the function changes {place.name!r} each time it runs, which a program cannot repeat. "
                "Keep that in a tensor, or change it outside the function."
            )
    return [first, second]


def _check_varies(call: Call, recording: Recording, pinned: Pinned) -> None:
    """The example may only be a special case, as under `if n == 2`. A trace at the next size shows that."""
    mark, roots = pinned.mark, recording.sizes.roots
    values = {root: symints.example(size) for root, size in roots.items()}
    values[mark.root] += -1 if values[mark.root] == mark.highest else 1
    fixed = {root for root, size in roots.items() if type(size) is int or values[root] < 2}
    has_few_values = mark.highest is not None and mark.highest - mark.lowest < MAX_VARIANTS
    with contextlib.suppress(Exception):
        other = _record_once(dataclasses.replace(call, is_example=False, hints=Hints(values, fixed)))
        if has_few_values or mark.root not in other.sizes.pinned:
            return
    symbol = symints.expression(roots[mark.root], original=True)
    lines = [own for condition, own in recording.assumptions.lines.items() if symbol in condition.free_symbols]
    raise CaptureError(
        f"{pinned.place} is marked as dynamic, but the function works only where it is {pinned.size}, or needs a trace "
        f"for each size:{''.join(lines[-1:])}\nLeave it out of dynamic_shapes, or mark it with Dim.AUTO."
    )


def _record_once(call: Call) -> Recording:
    recording = Recording(call, call.bakes_floats)
    try:
        return recording.trace()
    except Exception as error:
        failure = error
    if recording.needs_data and not call.reads_constants:
        try:
            return _record_once(dataclasses.replace(call, reads_constants=True))
        except ChangesConstant:
            pass
    if any(isinstance(leaf, float) for leaf in (*recording.leaves, *recording.settings.floats)):
        try:
            return Recording(call, bakes_floats=True).trace()  # Some functions take nothing but a real float.
        except Exception as error:
            failure = error
    if call.is_example and call.shapes.marks and not isinstance(failure, CaptureError) and _traces_statically(call):
        raise CaptureError(NEEDS_NUMBER.format(failure, locations.where_raised(failure))) from failure
    raise failure


def _traces_statically(call: Call) -> bool:
    static = dataclasses.replace(
        call, shapes=DynamicShapes(None, call.function, call.signature, call.args, call.kwargs)
    )
    try:
        Recording(static, bakes_floats=True).trace()
    except Exception:
        return False
    return True
