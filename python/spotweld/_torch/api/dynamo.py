"""What Spotweld asks of Dynamo and of autograd, beside tracing."""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch._decomp
import torch._dynamo

# Dynamo steers its own work with these, so they must reach it.
DynamoSignal = (torch._dynamo.exc.TorchDynamoException, *torch._dynamo.exc.exceptions_allowed_to_be_fallback)

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A compiled function may call a program or `backward` at a break in its graph. Dynamo then meets every Python frame
# that follows, and must take none of Spotweld's for the user's.
torch._dynamo.trace_rules.add("spotweld")


def hidden_from_dynamo(function: _Function) -> _Function:
    """With all that it calls."""
    return cast(_Function, torch._dynamo.disable(function))


def sources_of(module: torch.fx.GraphModule) -> tuple[str, ...]:
    """Where each input of one of Dynamo's graphs comes from, with modules named as in a `state_dict`."""

    def dotted(node: torch.fx.Node) -> str:
        name = getattr(getattr(node.meta.get("grapharg"), "source", None), "name", node.name)
        words = re.findall(r"\w+", name() if callable(name) else name)
        return ".".join(word for word in words[1:] if word not in ("_modules", "_parameters", "_buffers"))

    return tuple(map(dotted, module.graph.find_nodes(op="placeholder")))


def is_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def uncompiled(function: Any) -> Any:
    """The module inside what `torch.compile` made of one."""
    return function._orig_mod if isinstance(function, torch._dynamo.OptimizedModule) else function


def is_compiled(function: Any) -> bool:
    """Whether it comes from `torch.compile`, or is a module whose `compile` has been called."""
    in_place = isinstance(function, torch.nn.Module) and function._compiled_call_impl is not None
    return in_place or uncompiled(function) is not function or hasattr(function, "_torchdynamo_orig_callable")


def is_in_backward() -> bool:
    """Whether this thread works for autograd's engine."""
    return torch._C._current_graph_task_id() >= 0
