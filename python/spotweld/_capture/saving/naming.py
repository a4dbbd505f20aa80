"""Finds the distinct tensors of a file's entries, and names them as a module's `state_dict` does."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch

from spotweld import _core
from spotweld._base.errors import UnsupportedError
from spotweld._base.layouts import extent
from spotweld._capture.saving.draft import Draft, Used


@dataclasses.dataclass
class Shared:
    used: Used
    entry: str  # The first that uses it.
    is_state: bool = False
    names: list[str] = dataclasses.field(default_factory=list)  # Tied weights have several.


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_setting(used: Used) -> bool:
    """Such as a learning rate that is a tensor. As state, it can be changed between calls."""
    keys = [key for _, key in used.path.steps if isinstance(key, str)] if used.path else []
    return "param_groups" in keys and "params" not in keys


def _members(module: torch.nn.Module) -> Iterator[tuple[str, Hashable]]:
    tensors = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return ((name, identity(tensor)) for name, tensor in tensors if not torch.nn.parameter.is_lazy(tensor))


def _names_in_modules(drafts: Sequence[Draft], shared: dict[Hashable, Shared]) -> Iterator[tuple[str, Hashable]]:
    """The one model that has state, or else the only model, lends no prefix to its names."""
    found: dict[int, tuple[str, torch.nn.Module]] = {}
    for draft in drafts:
        for name, path in draft.trace.modules:
            if isinstance(module := path.get(), torch.nn.Module):
                found.setdefault(id(module), (name or draft.source.name, module))
    inner = {id(part) for _, module in found.values() for part in module.modules() if part is not module}
    outermost = [pair for key, pair in found.items() if key not in inner]
    owned = [(prefix, [pair for pair in _members(module) if pair[1] in shared]) for prefix, module in outermost]
    models = [model for model in owned if model[1]]
    stateful = [model for model in models if any(shared[key].is_state for _, key in model[1])] or models
    for model in sorted(models, key=lambda model: model not in stateful):
        prefix = "" if stateful == [model] else f"{model[0]}."
        yield from ((prefix + name, key) for name, key in model[1])


def _own_name(used: Used, shared: dict[Hashable, Shared]) -> str:
    """What an optimiser keeps for a parameter is named after that, as in `optimizer.state.fc.weight.exp_avg`."""
    for _, key in used.path.steps if used.path else ():
        if isinstance(key, torch.Tensor) and (owner := shared.get(identity(key))) and owner.names:
            before, _, after = used.name.rpartition("state[")
            field = after.partition("]")[2].replace("['", ".").replace("']", "")
            return f"{before}state.{owner.names[0]}{field}"
    if used.path and used.path.steps and used.path.steps[-1][1] == "grad":
        parameter = used.path.owner(())
        if isinstance(parameter, torch.Tensor) and (owner := shared.get(identity(parameter))) and owner.names:
            return f"{owner.names[0]}.grad"
    return used.name


def _check_overlap(shared: Sequence[Shared]) -> None:
    """Each tensor of a file has memory of its own, so a write to one would not show in the other."""
    dense = [x for x in shared if x.used.tensor.layout == torch.strided and not x.used.tensor.is_nested]
    uses = [
        (tensor.data_ptr(), extent(tensor.shape, tensor.stride()) * tensor.element_size(), each.is_state)
        for each in dense
        for tensor in [each.used.tensor]
    ]
    if found := _core.find_overlap(uses):  # A process's GPUs and its CPU have one address space.
        raise _overlap(*(dense[position].names[0] for position in sorted(found)))


def _overlap(first: str, second: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot save the program, because {first!r} and {second!r} share memory, and it writes one of them. "
        "Keep one tensor, and take views of it inside the function."
    )


class Tensors:
    def __init__(self, drafts: Sequence[Draft]) -> None:
        self.shared: dict[Hashable, Shared] = {}
        self._taken: set[str] = set()
        for draft in drafts:
            for used in draft.tensors:
                self.shared.setdefault(identity(used.tensor), Shared(used, draft.source.name, _is_setting(used)))
            for written in draft.written():
                self.shared[identity(written.tensor)].is_state = True
        for draft in drafts:
            _check_distinct(draft)
            _check_constants(draft, self.shared)
        for name, key in _names_in_modules(drafts, self.shared):
            self.shared[key].names.append(self.unique(name))
        for each in self.shared.values():
            if not each.names:
                name = _own_name(each.used, self.shared) or "tensor"
                each.names.append(self.unique(f"{each.entry}.{name}" if name in self._taken else name))
        _check_overlap(list(self.shared.values()))

    def unique(self, stem: str) -> str:
        name = next(x for k in itertools.count(1) if (x := stem if k == 1 else f"{stem}_{k}") not in self._taken)
        self._taken.add(name)
        return name

    def name_of(self, used: Used) -> str:
        return self.shared[identity(used.tensor)].names[0]


def _check_distinct(draft: Draft) -> None:
    written = {identity(used.tensor): used for used in draft.written()}
    for used in draft.tensors:
        if (other := written.get(identity(used.tensor), used)) is not used:
            raise _overlap(other.name, used.name)


def _check_constants(draft: Draft, shared: dict[Hashable, Shared]) -> None:
    for used in draft.tensors:
        if used.name in draft.trace.constants_read and shared[identity(used.tensor)].is_state:
            raise UnsupportedError(
                f"cannot save the program, because its Python code uses the value of {used.name!r}, "
                "which the file's other entries or its users can change"
            )
