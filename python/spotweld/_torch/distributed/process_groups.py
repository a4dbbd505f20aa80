"""Records torch.distributed's in-place calls, by standing in for the methods of process groups.

That is below the functions' own checks of their arguments, and also meets the calls that hooks and custom functions
make during a backward pass, which no mode would see. Nothing is communicated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spotweld._torch.api.fakes import Untraceable
from spotweld._torch.distributed.collective import Collective, collective_operator, group_name, is_gloo
from spotweld._torch.distributed.functional_collectives import reduction_name

Tensors = Sequence[torch.Tensor]


class _Work:
    """It is complete at once. The program waits where the result is first needed."""

    def __init__(self, results: Tensors) -> None:
        self._results = list(results)

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(self._results)
        return future


def _record(pattern: str, group: Any, options: Any, source: torch.Tensor, *splits: Sequence[Any]) -> Any:
    if not isinstance(options, type(None)) and not type(options).__name__.endswith("Options"):
        raise Untraceable(f"it calls a process group's method directly; use torch.distributed.{pattern}")
    if getattr(options, "config", None) is not None:
        raise Untraceable(f"it passes a config to {pattern}")
    reduction = reduction_name(getattr(options, "reduceOp", "sum")) if "reduce" in pattern else ""
    if reduction == "premul_sum":
        source, reduction = (source * options.reduceOp.factor).to(source.dtype), "sum"
    root = getattr(options, "rootRank", 0)
    collective = Collective(pattern, group_name(group), group.size(), reduction, root, pinned=pattern == "barrier")
    collective.check()
    return collective_operator(*collective.arguments(source, *splits))


def _store(targets: Tensors, result: torch.Tensor) -> _Work:
    """Autograd knows nothing of such a write, as in eager."""
    parts = result.split([target.numel() for target in targets]) if len(targets) > 1 else [result] * len(targets)
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(x for x in targets if not x.is_inference())):
        for target, part in zip(targets, parts, strict=True):
            target.copy_(part.reshape(target.shape))
    return _Work(targets)


def _joined(tensors: Tensors) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _check_parts(pattern: str, group: Any, parts: Tensors, like: torch.Tensor | None = None) -> None:
    if len(parts) != group.size():
        raise ValueError(f"{pattern} needs a tensor for each of its group's {group.size()} ranks, not {len(parts)}")
    if like is not None and any(part.shape != like.shape for part in parts):
        shapes = [list(part.shape) for part in parts]
        raise ValueError(f"{pattern} needs a list of tensors of shape {list(like.shape)}, not {shapes}")


def _check_whole(pattern: str, group: Any, whole: torch.Tensor, part: torch.Tensor) -> None:
    if whole.dtype != part.dtype or whole.numel() != part.numel() * group.size():
        raise ValueError(
            f"{pattern} among {group.size()} ranks cannot relate {whole.dtype} {list(whole.shape)} "
            f"to parts of {part.dtype} {list(part.shape)}"
        )


def _in_place(pattern: str, group: Any, tensors: Any, opts: Any = None) -> _Work:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    for tensor in tensors:
        result = _record(pattern, group, opts, tensor)
        is_root = group.rank() == getattr(opts, "rootRank", 0)
        if pattern == "all_reduce" or is_root == (pattern == "reduce"):
            _store([tensor], result)
    return _Work(tensors)


def _gather(group: Any, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> _Work:
    for parts in outputs:
        _check_parts("gather", group, parts, inputs[0])
    return _store(outputs[0] if outputs else [], _record("gather", group, opts, inputs[0].reshape(-1)))


def _scatter(group: Any, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> _Work:
    for parts in inputs:
        _check_parts("scatter", group, parts, outputs[0])
    source = _joined(inputs[0]) if inputs else outputs[0].new_empty(group.size() * outputs[0].numel())
    return _store(outputs, _record("scatter", group, opts, source))


def _own_part(pattern: str, group: Any, parts: Tensors, own: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The splits of `own`, all of which is this rank's, and those of the `parts`."""
    _check_parts(pattern, group, parts)
    place = parts[group.rank()]
    if any(part.dtype != own.dtype for part in parts):
        raise ValueError(f"{pattern} needs a list of tensors of {own.dtype}, not {[part.dtype for part in parts]}")
    torch._check_value(
        place.numel() == own.numel(),
        lambda: (
            f"{pattern} has a tensor of shape {list(own.shape)}, "
            f"but this rank's place in the list has shape {list(place.shape)}"
        ),
    )
    return [own.numel() * (rank == group.rank()) for rank in range(group.size())], [part.numel() for part in parts]


def _all_gather(group: Any, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> _Work:
    sent, received = _own_part("all_gather", group, outputs[0], inputs[0])
    if all(statically_known_true(count == inputs[0].numel()) for count in received):
        return _store(outputs[0], _record("all_gather", group, opts, inputs[0].reshape(-1)))
    return _store(outputs[0], _record("all_gather_list", group, opts, inputs[0].reshape(-1), sent, received))


def _reduce_scatter(group: Any, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> _Work:
    """Even for equal parts, Gloo sends a list otherwise than one tensor, which a peer in eager would notice."""
    received, sent = _own_part("reduce_scatter", group, inputs[0], outputs[0])
    return _store(outputs, _record("reduce_scatter_list", group, opts, _joined(inputs[0]), sent, received))


def _all_reduce_coalesced(group: Any, tensors: Tensors, opts: Any = None) -> _Work:
    """As a peer in eager sends them: Gloo joins the tensors, and NCCL does not."""
    if not tensors or not is_gloo(group, tensors[0].device):
        return _in_place("all_reduce", group, tensors, opts)
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        raise ValueError(f"all_reduce_coalesced needs tensors of one dtype, not {[x.dtype for x in tensors]}")
    return _store(tensors, _record("all_reduce", group, opts, _joined(tensors)))


def _all_gather_single(group: Any, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> _Work:
    _check_whole("all_gather", group, output, input)
    return _store([output], _record("all_gather", group, opts, input))


def _reduce_scatter_single(group: Any, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> _Work:
    _check_whole("reduce_scatter", group, input, output)
    return _store([output], _record("reduce_scatter", group, opts, input.reshape(-1)))


def _all_to_all(group: Any, outputs: Tensors, inputs: Tensors, opts: Any = None) -> _Work:
    for parts in (outputs, inputs):
        _check_parts("all_to_all", group, parts)
    sent, received = ([part.numel() for part in parts] for parts in (inputs, outputs))
    return _store(outputs, _record("all_to_all", group, opts, _joined(inputs), sent, received))


def _all_to_all_single(
    group: Any, output: torch.Tensor, input: torch.Tensor, received: list[int], sent: list[int], opts: Any = None
) -> _Work:
    def elements(tensor: torch.Tensor, rows: list[int]) -> list[int]:
        rows = rows or [tensor.shape[0] // group.size()] * group.size()
        if len(rows) != group.size() or sum(rows) != tensor.shape[0]:
            raise ValueError(f"all_to_all cannot split {tensor.shape[0]} rows among {group.size()} ranks as {rows}")
        return [count * tensor.shape[1:].numel() for count in rows]

    splits = elements(input, sent), elements(output, received)
    return _store([output], _record("all_to_all", group, opts, input.reshape(-1), *splits))


def _barrier(group: Any, opts: Any = None) -> _Work:
    _record("barrier", group, opts, torch.zeros(1, device="cpu"))
    return _Work([])


METHODS: dict[str, Callable[..., _Work]] = {
    "allreduce": functools.partial(_in_place, "all_reduce"),
    "allreduce_coalesced": _all_reduce_coalesced,
    "reduce": functools.partial(_in_place, "reduce"),
    "broadcast": functools.partial(_in_place, "broadcast"),
    "allgather": _all_gather,
    "gather": _gather,
    "reduce_scatter": _reduce_scatter,
    "scatter": _scatter,
    "all_gather_single": _all_gather_single,
    "_allgather_base": _all_gather_single,
    "reduce_scatter_single": _reduce_scatter_single,
    "_reduce_scatter_base": _reduce_scatter_single,
    "alltoall": _all_to_all,
    "all_to_all_single": _all_to_all_single,
    "alltoall_base": _all_to_all_single,
    "barrier": _barrier,
}


def refuse_wrapper(*args: Any, **kwargs: Any) -> _Work:
    raise Untraceable(
        "DistributedDataParallel communicates from C++; capture the module inside it and all-reduce the gradients, "
        "or use torch.compile"
    )


def stand_in(name: str) -> Callable[..., _Work]:
    def method(*args: Any, **kwargs: Any) -> _Work:
        with torch.no_grad():
            return METHODS[name](*args, **kwargs)

    return method


def look_up(usual: Callable[[Any, str], Any], group: Any, name: str) -> Any:
    """Finds the stand-ins, whichever class overrides the methods. Users' classes are guarded, and so left alone."""
    found = usual(group, name)
    return functools.partial(stand_in(name), group) if name in METHODS else found
