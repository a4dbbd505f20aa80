"""Carries a program's collectives through torch.distributed.

Each rank compiles alone, so their buckets and orders may differ, and some may run in eager. So the ranks of each group
first vote. If the orders differ a call keeps to the written one, and if the buckets do it also takes them apart.
src/passes/bucket_collectives.cpp makes sure that this is always possible.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._compile.agreement import Agreement, Voter, digest
from spotweld._importer.builder import Builder
from spotweld._importer.sites import locate
from spotweld._runtime import rehearsal
from spotweld._torch.distributed.collective import Collective, find_group, membership
from spotweld._torch.distributed.functional_collectives import collectives_in, unify_collectives

_pinning = False


@contextlib.contextmanager
def without_scheduling() -> Iterator[None]:
    """For measuring the passes: what is traced meanwhile starts and awaits each collective where it is written."""
    global _pinning
    before, _pinning = _pinning, True
    try:
        yield
    finally:
        _pinning = before


def prepare(module: torch.fx.GraphModule) -> None:
    unify_collectives(module)
    for node in collectives_in(module) if _pinning else ():
        args: Any = node.args
        node.args = dataclasses.replace(Collective.of(args), pinned=True).arguments(args[0], *args[-2:])


@dataclasses.dataclass(frozen=True)
class Written:
    """A collective of the program's."""

    collective: Collective
    dtype: torch.dtype
    device: torch.device
    stack: str | None = dataclasses.field(compare=False)


class Communicator:
    """For one program. Calling it begins a call."""

    def __init__(self, written: Sequence[Written], schedule: list[list[int]], is_whole: bool) -> None:
        """`schedule` lists each bucket's members, by their positions in `written`, in the order of the starts.

        Only for a `whole` function do ranks compare schedules, as Dynamo may break each rank's graph at other places.
        """
        self.written = written
        names = list(dict.fromkeys(x.collective.group for x in written))
        self.memberships = {name: membership(find_group(name)) for name in names}
        # All groups' collectives count, so that two ranks also agree on the order among the groups that they share.
        groups = [names.index(x.collective.group) for x in written]
        digests = digest(groups, sorted(schedule)), digest(groups, schedule)
        is_rearranged = schedule != [[number] for number in range(len(written))]
        # For each group that has collectives that could share a bucket, the first of them and the voter.
        self.voters = {
            x.collective.group: (x, Voter(x.device, *digests))
            for x, count in collections.Counter(written).items()
            if is_whole and is_rearranged and count > 1 and not x.collective.pinned and not x.collective.is_split
        }

    def __call__(self) -> "Exchange | rehearsal.Loopback":
        return rehearsal.Loopback() if rehearsal.is_on() else Exchange(self)


def for_program(builder: Builder, program: _core.Program, is_whole: bool) -> Communicator | None:
    sites = (builder.sites[id][0] for id in builder.graph.collective_ids())
    written = [Written(Collective.of(x.args), x.args[0].fake.dtype, x.args[0].fake.device, x.stack) for x in sites]
    return Communicator(written, program.buckets, is_whole) if written else None


@dataclasses.dataclass
class _Transfer:
    """What is issued as one collective: a bucket, or a member of one. A member's tensors may have gaps."""

    members: Sequence[int]
    source: torch.Tensor
    target: torch.Tensor
    splits: Sequence[int] = ()
    received: torch.Tensor | None = None  # In place of a target that has gaps.
    work: Any = None


class Exchange:
    """The collectives of one call. python/bindings/variant.cpp calls `start` and `wait`."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._groups = {name: find_group(name) for name in communicator.memberships}
        for name, group in self._groups.items():
            if membership(group) != communicator.memberships[name]:
                raise ValueError(f"the process group {name!r} has other ranks than when the program was compiled")
        self._in_flight: dict[int, list[_Transfer]] = {}  # By the plan's buffer.
        self._queued: dict[int, _Transfer | None] = {}  # None for one that is issued, or goes with its bucket.
        self._next = 0  # The first collective that has not been issued.

    @functools.cached_property
    def _agreements(self) -> dict[str, Agreement]:
        """Asked at the first start, so that a call that raises before it has cast no vote."""
        ballots, agreements = {}, {}
        for name, (first, voter) in self._communicator.voters.items():
            with self._blaming(first):
                ballots[name] = voter.vote(self._groups[name])
        for name, (first, voter) in self._communicator.voters.items():
            if (ballot := ballots[name]) is not None:
                with self._blaming(first):
                    agreements[name] = voter.agreement(ballot)
        return agreements

    def start(
        self, buffer: int, members: list[int], counts: list[int], source: torch.Tensor, target: torch.Tensor
    ) -> None:
        group = self._communicator.written[members[0]].collective.group
        agreed = self._agreements.get(group, Agreement())
        transfers = [_Transfer(members, source, target, counts)]
        if len(members) > 1 and not agreed.buckets:
            parts = zip(members, source.split(counts, 1), target.split(counts, 1), strict=True)
            transfers = [_Transfer([member], own_source, own_target) for member, own_source, own_target in parts]
        self._in_flight[buffer] = transfers
        self._queued |= dict.fromkeys(members)
        if agreed.order:
            self._issue(transfers[0])
        else:
            self._queued |= {transfer.members[0]: transfer for transfer in transfers}
        while self._next in self._queued:
            if (transfer := self._queued.pop(self._next)) is not None:
                self._issue(transfer)
            self._next += 1

    def wait(self, buffer: int) -> None:
        for transfer in self._in_flight.pop(buffer):
            written = self._communicator.written[transfer.members[0]]
            with self._blaming(written, len(transfer.members)):
                transfer.work.wait()
            if transfer.received is not None:
                transfer.target.copy_(transfer.received)
            written.collective.finish(self._groups[written.collective.group], transfer.target)

    def _issue(self, transfer: _Transfer) -> None:
        written = self._communicator.written[transfer.members[0]]
        source, target = transfer.source.contiguous(), transfer.target
        if not target.is_contiguous():
            target = transfer.received = target.new_empty(target.shape)
        group = self._groups[written.collective.group]
        with self._blaming(written, len(transfer.members)):
            transfer.work = written.collective.issue(group, source.view(-1), target.view(-1), transfer.splits)

    @contextlib.contextmanager
    def _blaming(self, written: Written, count: int = 1) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            collective, (file, line) = written.collective, locate(written.stack)
            rank, ranks = self._communicator.memberships[collective.group]
            what = f"{collective.pattern}{f' at {file}:{line}' if file else ''}"
            what += f", in a bucket with {count - 1} more," if count > 1 else ""
            raise type(error)(
                f"{what} failed on rank {ranks[rank]}, one of {len(ranks)} in the group {collective.group!r}: {error}"
            ) from error
