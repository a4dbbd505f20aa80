"""What `capture` refuses of a trace, and the words for it."""

import traceback
from collections.abc import Sequence

import torch
from torch.nn.utils import rnn

from spotweld._base import locations
from spotweld._base.errors import CaptureError
from spotweld._capture.state.changes import Change
from spotweld._capture.state.contents import RANDOM_STATE
from spotweld._capture.state.optimizers import is_optimizer_state
from spotweld._capture.state.search import State
from spotweld._capture.state.unrepeatable import DRAWS
from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.patches.draws import is_same_generator
from spotweld._torch.patches.plain_numbers import PLAIN_TYPES
from spotweld._torch.tracing.python_values import NeedsData
from spotweld._torch.tracing.tracer import Tracer

_NEEDS_DATA = (
    "Python needs the value of a tensor here, which a captured program has only when it runs:{}\n"
    "Keep the value in tensors: use torch.where or torch.cond for a branch and torch.while_loop for a loop, "
    "or move this out of the captured function."
)
_PACKED = (
    "Spotweld cannot capture a packed sequence, because its data decides which operators run.{}\n"
    "Pass the padded tensor, and mask the steps beyond each length."
)
NEEDS_NUMBER = (
    "Python needs a plain number here, and got one that the program has only when it runs ({}):{}\n"
    "Convert it with int() or float(), or leave it out of dynamic_shapes."
)


def refusal_for(error: Exception) -> str | None:
    """Words for what has ended a trace, unless it is the function's own error."""
    where = locations.where_raised(error)
    if isinstance(error, Untraceable):
        return f"Spotweld cannot capture this: {error}.{where}"
    if isinstance(error, RuntimeError) and "FunctionalTensor on its own" in str(error):
        return f"Spotweld cannot capture an operator whose result is a tensor subclass; use a plain tensor.{where}"
    if isinstance(error, TypeError) and any(symbolic.__name__ in str(error) for symbolic in PLAIN_TYPES):
        return NEEDS_NUMBER.format(error, where)
    for frame, _ in traceback.walk_tb(error.__traceback__) if isinstance(error, (RuntimeError, *NeedsData)) else ():
        is_packed = type(frame.f_locals.get("orig_input")) is rnn.PackedSequence
        if is_packed or (frame.f_code.co_filename == rnn.__file__ and "pack" in frame.f_code.co_name):
            return _PACKED.format(where)
    return _NEEDS_DATA.format(where) if isinstance(error, NeedsData) else None


def check_storable(change: Change) -> None:
    """A call can store a tensor only where the next call would find one like it."""
    old, new = change.place.value, change.new
    if change.place.is_gradient or is_optimizer_state(change.place):
        return
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and change.place.table != "_parameters":
        if (old.dtype, old.shape) == (new.dtype, new.shape):
            return
        problem = f"replaces {change.place.name!r} with a tensor of another shape or dtype"
    elif isinstance(old, torch.Tensor):
        problem = f"replaces the tensor {change.place.name!r}"
    else:
        problem = f"stores traced values in {change.place.name!r}"
    raise CaptureError(
        f"the function {problem}, which a program cannot repeat on each call. "
        "Return them instead, or keep a tensor of a fixed shape there and update that."
    )


def check_generators(changes: Sequence[Change], tracer: Tracer, state: State) -> None:
    for place, _ in changes:
        if place.key is RANDOM_STATE:
            raise CaptureError("the function " + DRAWS.format(f"NumPy's generator ({place.name!r})"))
    if not tracer.draws.states.keys().isdisjoint(tracer.lifted):
        raise CaptureError("the function computes with the random generator's state, which a trace does not have")
    known = [x.place.value for x in state.snapshots.values() if type(x.place.value) is torch.Generator]
    for generator in tracer.draws.generators:
        if not any(is_same_generator(generator, x) for x in (*known, torch.default_generator)):
            raise CaptureError("the function draws from a torch.Generator that it makes; make that outside it")
