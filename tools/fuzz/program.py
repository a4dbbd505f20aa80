"""A program is Python text, so what runs is what is printed."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuzz import inputs

NUMBER = re.compile(r"(?<![\w.])\d+(?![\w.])")
GIVEN = re.compile(r"given\(([^()]*)\)")
_NAME = re.compile(r"\b[xv]\d+\b")
_PUBLIC = {
    "cond": "torch.cond",
    "switch": "torch._higher_order_ops.switch",
    "while_loop": "(lambda t, b, s, e: torch.while_loop(lambda *c: t(*c, *e), lambda *c: b(*c, *e), s))",
}
_MAKERS = (inputs.data, inputs.indices, inputs.distinct)


def _remembering(maker: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A program's arguments are made many times, and a copy is quicker."""
    original = functools.lru_cache(maxsize=64)(maker)
    return lambda *args: original(*args).clone()


_NAMESPACE = {
    "torch": torch,
    "F": torch.nn.functional,
    "aten": torch.ops.aten,
    "prims": torch.ops.prims,
    "hop": torch.ops.higher_order,
    **{maker.__name__: _remembering(maker) for maker in _MAKERS},
}


def given(number: object) -> str:
    """Marks a number in a step's code as one that a call may pass. The mark is dropped from what runs."""
    return f"given({number})"


def _plain(code: str) -> str:
    return GIVEN.sub(r"\1", code)


def evaluate(code: str, values: dict[str, torch.Tensor]) -> Any:
    """The value of an expression, or None for an assignment."""
    return eval(_compiled(code), _NAMESPACE | values)


@functools.lru_cache(maxsize=256)
def _compiled(code: str) -> Any:
    return compile(_plain(code), "<step>", "exec" if " = " in code else "eval")


@dataclasses.dataclass(frozen=True)
class Step:
    name: str | None  # None for a write, whose target is its first operand.
    code: str
    rule: str = "exact"  # A key of rules.RULES.

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(_NAME.findall(self.code)))

    def __str__(self) -> str:
        return _plain(f"{self.name} = {self.code}" if self.name else self.code)


def _definition(header: str, steps: Sequence[Step], results: Sequence[str]) -> str:
    lines = [*map(str, steps), f"return [{', '.join(results)}]"]
    return f"def {header}:\n" + "".join(f"    {line}\n" for line in lines)


@dataclasses.dataclass(frozen=True)
class Program:
    inputs: tuple[Step, ...]  # One may be a view of an earlier one.
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    @property
    def has_control_flow(self) -> bool:
        return any("hop." in step.code for step in self.steps)

    def arguments(self) -> dict[str, torch.Tensor]:
        values: dict[str, torch.Tensor] = {}
        for step in self.inputs:
            values[str(step.name)] = evaluate(step.code, values)
        return values

    def source(self) -> str:
        return _definition(f"f({', '.join(str(step.name) for step in self.inputs)})", self.steps, self.outputs)

    def function(self) -> Callable[..., list[torch.Tensor]]:
        namespace: dict[str, Any] = dict(_NAMESPACE, __name__=__name__)
        exec(self.source(), namespace)
        function: Callable[..., list[torch.Tensor]] = namespace["f"]
        return function

    def with_public_control_flow(self) -> "Program":
        """With the wrappers that users call, which have Dynamo trace the bodies. It must have no scans."""

        def public(step: Step) -> Step:
            return dataclasses.replace(step, code=re.sub(r"hop\.(\w+)", lambda call: _PUBLIC[call[1]], step.code))

        return dataclasses.replace(self, steps=tuple(map(public, self.steps)))

    def pruned(self) -> "Program":
        """Without what neither an output nor a write needs."""
        needed = set(self.outputs)

        def keep(steps: tuple[Step, ...]) -> tuple[Step, ...]:
            kept = []
            for step in reversed(steps):
                if step.name is None or step.name in needed:
                    needed.update(step.operands)
                    kept.append(step)
            return tuple(reversed(kept))

        steps = keep(self.steps)
        return Program(keep(self.inputs), steps, self.outputs)


def script(
    program: Program, calls: Sequence[Sequence[Step]], dynamic: bool | None = None, dynamic_shapes: str | None = None
) -> str:
    """A stand-alone comparison with eager. Each call has a step for each argument."""
    makers = [_definition(f"call{k}()", call, [str(x.name) for x in call]) for k, call in enumerate(calls, 1)]
    compiled = f'torch.compile(f, backend="spotweld", options={{"fallback": False}}, dynamic={dynamic})'
    if dynamic_shapes is not None:
        compiled = f"spotweld.capture(f, call1(), dynamic_shapes={dynamic_shapes}, fallback=False)"
    parts = [
        "import torch\nimport torch.nn.functional as F\nfrom torch.export import Dim\n\nimport spotweld\n",
        "hop = torch.ops.higher_order\n",
        *(inspect.getsource(maker) for maker in _MAKERS if f"{maker.__name__}(" in "".join(makers)),
        program.source(),
        *makers,
        "def run(f, args):\n    return f(*args), args\n",
        f"compiled = {compiled}\nfor call in [{', '.join(f'call{k + 1}' for k in range(len(calls)))}]:\n"
        "    got, want = run(compiled, call()), run(f, call())\n"
        "    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_stride=True)\n",
    ]
    return "\n".join(parts)
