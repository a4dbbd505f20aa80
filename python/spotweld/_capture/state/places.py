"""Ways to reach an object of the Python state, to name it and to replace it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from spotweld._calling.routes import Access

ABSENT: Any = object()
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_UNNAMED = ("cell_contents", "__self__", "__func__")


@dataclasses.dataclass(eq=False, slots=True)
class Place:
    """An object, and a way to reach it."""

    value: Any
    parent: "Place | None" = None
    access: Access = Access.ROOT
    key: Any = None
    position: int = 0  # Among its parent's children, or among the roots.
    root_name: str = ""
    is_namespace: bool = False  # A dict whose keys read as attributes or variables.
    label: str = ""  # The attribute or variable that holds it, or that holds the containers that it is in.

    @staticmethod
    def root(value: Any, name: str, position: int = 0, is_namespace: bool = False) -> "Place":
        return Place(value, position=position, root_name=name, is_namespace=is_namespace, label=name)

    def child(self, access: Access, key: Any, value: Any, position: int = 0) -> "Place":
        is_table = self._is_module_dict and key in MODULE_TABLES
        is_namespace = is_table or access is Access.DICT or (access is Access.CALL and key.gives_namespace)
        child = Place(value, self, access, key, position, is_namespace=is_namespace, label=self.label)
        if child._is_named:
            child.label = str(key)
        return child

    @property
    def _is_module_dict(self) -> bool:
        return self.access is Access.DICT and self.parent is not None and _is_a(self.parent.value, torch.nn.Module)

    @property
    def _is_named(self) -> bool:
        if self.parent is None or self.is_namespace:
            return False
        return self.parent.is_namespace or (self.access is Access.ATTRIBUTE and self.key not in _UNNAMED)

    @property
    def is_variable(self) -> bool:
        """Whether code reaches it by its label alone."""
        return self._is_named or (self.access is Access.ATTRIBUTE and self.key == "cell_contents")

    def way(self) -> list["Place"]:
        """From the root."""
        places = [self]
        while places[-1].parent is not None:
            places.append(places[-1].parent)
        return places[::-1]

    @property
    def name(self) -> str:
        """As the user's code would write it."""
        root, *steps = self.way()
        name = root.root_name
        for step in steps:
            if step._is_named:
                name = f"{name}.{step.key}" if name else str(step.key)
            elif step.access is Access.ITEM and not step.is_namespace:
                name += f"[{step.key!r}]" if type(step.key) in (int, str) else f"[{step.position}]"
        return name

    @property
    def order(self) -> tuple[int, ...]:
        """Sorts places as the program's objects list them."""
        return tuple(place.position for place in self.way())

    @property
    def table(self) -> str | None:
        """Which of a module's tables it is in."""
        is_in_table = self.parent is not None and self.parent.is_namespace and self.parent.access is Access.ITEM
        return self.parent.key if self.parent is not None and is_in_table else None

    @property
    def is_weight(self) -> bool:
        """A parameter or buffer, or a tensor inside a subclass that is one, such as a quantised weight's codes."""
        if self.table is not None or _is_a(self.value, torch.nn.Parameter):
            return True
        owner = self.parent.parent if self.parent is not None and self.parent.access is Access.DICT else None
        return owner is not None and hasattr(type(owner.value), "__tensor_flatten__") and owner.is_weight

    @property
    def is_gradient(self) -> bool:
        return self.parent is not None and _is_a(self.parent.value, torch.Tensor) and self.key == "grad"


def _is_a(value: object, cls: type) -> bool:
    """Unlike `isinstance`, it runs none of the object's code."""
    return issubclass(type(value), cls)


class Path(NamedTuple):
    """Reaches a place again, without keeping what was there alive."""

    root: Any  # An object, or with `from_input` the position of one.
    from_input: bool
    steps: tuple[tuple[Access, Any], ...]

    @staticmethod
    def to(place: Place) -> "Path":
        root, *steps = place.way()
        from_input = root.access is Access.INPUT
        return Path(root.key if from_input else root.value, from_input, tuple((x.access, x.key) for x in steps))

    def get(self, inputs: Sequence[Any] = ()) -> Any:
        return self._follow(self.steps, inputs)

    def owner(self, inputs: Sequence[Any]) -> Any:
        return self._follow(self.steps[:-1], inputs)

    def _follow(self, steps: Sequence[tuple[Access, Any]], inputs: Sequence[Any]) -> Any:
        value = inputs[self.root] if self.from_input else self.root
        try:
            for access, key in steps:
                if access is Access.ITEM:
                    value = dict.get(value, key, ABSENT) if isinstance(value, dict) else value[key]
                else:
                    value = key(value) if access is Access.CALL else object.__getattribute__(value, key)
        except (AttributeError, LookupError, TypeError, ValueError):
            return ABSENT
        return value


def store(owner: Any, access: Access, key: Any, value: Any) -> None:
    """Past a frozen dataclass's refusal, and any other code of the owner's class. ABSENT deletes."""
    if access is Access.CALL:
        key.write(owner, value)
    elif access is Access.ITEM:
        base: Any = next(x for x in (collections.OrderedDict, dict, list, collections.deque) if _is_a(owner, x))
        base.__delitem__(owner, key) if value is ABSENT else base.__setitem__(owner, key, value)
    else:
        base = type if _is_a(owner, type) else object
        base.__delattr__(owner, key) if value is ABSENT else base.__setattr__(owner, key, value)
