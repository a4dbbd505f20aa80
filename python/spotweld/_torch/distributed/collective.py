"""One operator, `spotweld::collective`, that stands for each of torch.distributed's collectives and its wait."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from spotweld._torch.api import compatibility

GATHERS = ("all_gather", "gather")
SCATTERS = ("reduce_scatter", "scatter")
# These have a size for each rank's part. The last two stand for the calls that take a list of parts.
_SPLIT = ("all_to_all", "all_gather_list", "reduce_scatter_list")
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")

_unregistered: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def group_name(group: Any) -> str:
    """A group that was built without `new_group` gets a name here."""
    try:
        name = str(group.group_name)
    except (AttributeError, RuntimeError):
        name = ""
    if not name:
        name = f"unregistered {id(group):x}"
        _unregistered[name] = group
    elif find_group(name) is not group:
        raise ValueError(f"the process group {name!r} has been destroyed")
    return name


def find_group(name: str) -> Any:
    try:
        return _unregistered[name] if name in _unregistered else torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        raise ValueError(f"there is no process group {name!r}; it was never made, or has been destroyed") from None


def membership(group: Any) -> tuple[int, tuple[int, ...]]:
    """This process's rank within the group, and the global ranks of all in it."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return group.rank(), tuple(range(group.size()) if ranks is None else ranks)


def _backend(group: Any, device: torch.device) -> Any:
    """None for a group that is written in Python."""
    return group._get_backend(device) if type(group) is dist.ProcessGroup else None


def is_gloo(group: Any, device: torch.device) -> bool:
    return (backend := _backend(group, device)) is not None and backend.name() == "gloo"


def issued_count(group: Any, device: torch.device) -> int | None:
    """How many collectives this rank has issued in the group, by any means. None if its backend does not count them."""
    backend = _backend(group, device)
    counts = backend is not None and backend.name() in ("gloo", "nccl")
    return int(backend._get_sequence_number_for_group()) if counts else None


class _Works(list[Any]):
    def wait(self) -> None:
        for work in self:
            work.wait()


@dataclasses.dataclass(frozen=True)
class Collective:
    """The operator's arguments, but for its tensor and its splits. src/graph/ops.h explains them."""

    pattern: str
    group: str
    ranks: int
    reduction: str = ""
    root: int = 0
    pinned: bool = False

    @staticmethod
    def of(arguments: Sequence[Any]) -> "Collective":
        return Collective(*arguments[1:7])

    def arguments(self, tensor: Any, sent: Sequence[Any] = (), received: Sequence[Any] = ()) -> tuple[Any, ...]:
        return (tensor, *dataclasses.astuple(self), list(sent), list(received))

    @property
    def works_in_place(self) -> bool:
        return self.pattern not in (*GATHERS, *SCATTERS, *_SPLIT)

    @property
    def is_split(self) -> bool:
        return self.pattern in _SPLIT

    def check(self) -> None:
        size = find_group(self.group).size()
        if self.ranks != size:
            raise ValueError(f"{self.pattern} is told that its group has {self.ranks} ranks, but it has {size}")
        if not 0 <= self.root < size:
            raise ValueError(f"the root of {self.pattern} is rank {self.root}, but its group has ranks 0 to {size - 1}")
        if "reduce" in self.pattern and self.reduction not in _REDUCTIONS:
            raise ValueError(f"{self.pattern} has no reduction {self.reduction!r}; they are {', '.join(_REDUCTIONS)}")

    def issue(self, group: Any, source: torch.Tensor, target: torch.Tensor, splits: Sequence[int]) -> Any:
        """Starts it on flat tensors, and returns its work. `splits` are the elements sent and then those received."""
        options: dict[str, Any] = {"group": group, "async_op": True}
        if self.reduction:
            options["op"] = getattr(dist.ReduceOp, self.reduction.upper())
        is_root = group.rank() == self.root
        sent, received = list(splits[: self.ranks]), list(splits[self.ranks :])
        match self.pattern:
            case "all_reduce":
                return dist.all_reduce(target, **options)
            case "reduce":
                return dist.reduce(target, group_dst=self.root, **options)
            case "broadcast":
                return dist.broadcast(target, group_src=self.root, **options)
            case "all_gather":
                return compatibility.collective("all_gather_single")(target, source, **options)
            case "gather":
                parts = list(target.tensor_split(self.ranks)) if is_root else None
                return dist.gather(source, parts, group_dst=self.root, **options)
            case "reduce_scatter":
                return compatibility.collective("reduce_scatter_single")(target, source, **options)
            case "scatter":
                parts = list(source.tensor_split(self.ranks)) if is_root else None
                return dist.scatter(target, parts, group_src=self.root, **options)
            case "all_to_all":
                return dist.all_to_all_single(target, source, received, sent, **options)
            case "all_gather_list":
                parts = list(target.split(received))
                if len(set(received)) == 1 or not is_gloo(group, source.device):
                    return dist.all_gather(parts, source, **options)
                parts[group.rank()].copy_(source)  # Gloo gathers only equal parts.
                return _Works(dist.broadcast(part, group_src=rank, **options) for rank, part in enumerate(parts))
            case "reduce_scatter_list":
                return dist.reduce_scatter(target, list(source.split(sent)), **options)
        return dist.barrier(**options)

    def finish(self, group: Any, target: torch.Tensor) -> None:
        """After its wait. Only the root has a result of these, and PyTorch's gradients count on zeros elsewhere."""
        if self.pattern in ("reduce", "gather") and group.rank() != self.root:
            target.zero_()


def new_result(*arguments: Any) -> torch.Tensor:
    collective, tensor, sent, received = Collective.of(arguments), arguments[0], *arguments[7:]
    shape = list(tensor.shape)
    if collective.pattern in GATHERS:
        shape[:1] = [collective.ranks * (shape[0] if shape else 1)]
    elif collective.pattern in SCATTERS:
        shape[0] //= collective.ranks
    elif collective.is_split:
        counts = len(sent), len(received)
        if counts != (collective.ranks,) * 2:
            raise ValueError(f"all_to_all needs {collective.ranks} splits each way, one for each rank, not {counts}")
        torch._check(sum(sent) == shape[0], lambda: "the splits of all_to_all do not add up to its tensor's length")
        shape[0] = sum(received)
    return tensor.new_empty(shape)  # type: ignore[no-any-return]


def _run(*arguments: Any) -> torch.Tensor:
    """For tensors that kernels cannot read."""
    collective, tensor, target = Collective.of(arguments), arguments[0], new_result(*arguments)
    group = find_group(collective.group)
    source = target.copy_(tensor) if collective.works_in_place else tensor.contiguous()
    splits = [rows * tensor.shape[1:].numel() for rows in (*arguments[7], *arguments[8])]
    collective.issue(group, source.view(-1), target.view(-1), splits).wait()
    collective.finish(group, target)
    return target


_library = torch.library.Library("spotweld", "FRAGMENT")
_library.define(
    "collective(Tensor self, str pattern, str group, int ranks, str reduction, int root, bool pinned, "
    "SymInt[] sent, SymInt[] received) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],  # Or else tracing would run it on small constants.
)
_library.impl("collective", _run, "CompositeExplicitAutograd")
torch.library.register_fake("spotweld::collective", new_result, lib=_library)
collective_operator: Any = torch.fx.node.has_side_effect(torch.ops.spotweld.collective.default)
