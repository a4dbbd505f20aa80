"""The symbolic sizes of a trace: making them, and working with them after the trace has ended."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import dynamic_shapes
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._torch.api.fakes import fake_mode_with
from spotweld._torch.api.symints import expression as expression
from spotweld._torch.patches.copies import Copies
from spotweld._torch.patches.modes import adopt
from spotweld._torch.patches.patching import Stage
from spotweld._torch.patches.sizes import Assumptions
from spotweld._torch.patches.sizes import example_has_view as example_has_view
from spotweld._torch.patches.table import patched

DimHint = dynamic_shapes._DimHint  # Dim.AUTO, Dim.DYNAMIC and Dim.STATIC.
unrecorded: Callable[[], contextlib.AbstractContextManager[object]] = _disable_current_modes


def allowing_zero_and_one(allowed: bool = True) -> contextlib.AbstractContextManager[object]:
    """For the importer. Operators then take the way that suits every size, where they would ask if one is 0 or 1."""
    return patched(Stage.SMALL_IMPORT) if allowed else contextlib.nullcontext()


@contextlib.contextmanager
def keeping_sizes_symbolic(zero_and_one: bool) -> Iterator[None]:
    """While a function is traced: spares it assumptions about sizes that nothing needs."""
    copies, stages = Copies(), Stage.SIZES
    if zero_and_one:
        stages |= Stage.SMALL_SIZES
    torch._dynamo.trace_rules.get_torch_obj_rule_map()  # Dynamo lists the functions that it knows once, and by name.
    with patched(stages, copies):
        yield
    copies.guard_written()


def new_size(environment: ShapeEnv, example: int, lowest: int, highest: int | None) -> torch.SymInt:
    source = ConstantSource(f"size{len(environment.var_to_range)}")
    symbol = environment.create_symbol(
        example, source, DimDynamic.DYNAMIC, positive=lowest > 0 or None, do_not_specialize_zero_one=True
    )
    upper = environment.var_to_range[symbol].upper if highest is None else highest
    environment.var_to_range[symbol] = type(environment.var_to_range[symbol])(lowest, upper)
    return environment.create_symintnode(symbol, hint=example, source=source)  # type: ignore[return-value]


def _has_integers(condition: Any) -> bool:
    return any(symbol.is_integer for symbol in condition.free_symbols)


def floats_beside_sizes(environment: ShapeEnv, condition: Any) -> dict[Any, Any]:
    """The examples of a condition's floats, if it also has integers. A program checks each kind on its own."""
    floats = (symbol for symbol in condition.free_symbols if not symbol.is_integer and _has_integers(condition))
    return {symbol: environment.backed_var_to_val[symbol] for symbol in floats}


class Symbols:
    """Of one trace."""

    def __init__(self, mode: Any) -> None:
        self.mode = adopt(mode)
        self._environment = self.mode.shape_env

    @staticmethod
    def among(values: Sequence[Any]) -> "Symbols | None":
        """None unless a traced tensor's sizes are symbolic, or a number is."""
        tensors = [x for x in values if hasattr(x, "fake_mode")]
        numbers = [x for x in values if isinstance(x, torch.SymInt)]
        if not numbers and not any(x._has_symbolic_sizes_strides for x in tensors):
            return None
        return Symbols(tensors[0].fake_mode if tensors else FakeTensorMode(shape_env=numbers[0].node.shape_env))

    def bounds(self, formula: Any) -> tuple[int | None, int | None]:
        known = self._environment.bound_sympy(sympy.sympify(formula))
        lowest, highest = (int(x) if isinstance(x, sympy.Integer) else None for x in (known.lower, known.upper))
        return lowest, highest

    def example(self, symbol: Any) -> int | None:
        """None for one that depends on data."""
        value = self._environment.backed_var_to_val.get(symbol)
        return int(value) if isinstance(value, sympy.Integer) else None

    def without_ones(self, formula: Any) -> Any:
        """With 1 in the place of each part that the trace has assumed to be 1."""
        parts = (part for part in sympy.preorder_traversal(formula) if part.is_integer and not part.is_Integer)
        return formula.xreplace(dict.fromkeys(filter(self._is_one, parts), sympy.Integer(1)))

    def _is_one(self, formula: Any) -> bool:
        environment = self._environment
        if formula.xreplace(environment.backed_var_to_val) != 1:
            return False
        claim = sympy.Eq(formula, 1)
        # PyTorch's proofs miss a guard on a symbol that it has since replaced.
        stated = any(claim == environment.replace(guard.expr) for guard in environment.guards)
        return stated or environment._maybe_evaluate_static(claim) is sympy.true

    def assumptions(self) -> list[Any]:
        """What the trace took for granted of its integers, given that a float beside them keeps its value."""
        guards = (guard.expr for guard in self._environment.guards)
        return [x.xreplace(floats_beside_sizes(self._environment, x)) for x in guards if _has_integers(x)]

    def simplest(self, formula: Any) -> Any:
        """Without the symbols that the trace has found equal to something else."""
        return self._environment.replace(formula)

    @contextlib.contextmanager
    def noting(self, conditions: list[Any]) -> Iterator[None]:
        """Operators may run on the trace's fake tensors. What they assume goes to `conditions`, not to the trace."""
        with (
            patched(Stage.IMPORT, Assumptions(self._environment, conditions)),
            self._environment.suppress_guards(),
            self._environment.ignore_fresh_unbacked_symbols(),
            # A remembered result would skip its conditions.
            fake_mode_with(self.mode, cache_enabled=False, allow_fallback_kernels=False),
        ):
            yield
