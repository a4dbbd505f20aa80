"""All that differs between the versions of PyTorch that Spotweld supports.

Importing this warns of an untested version, so it touches no private API until it is asked to.
"""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

OLDEST, NEWEST = (2, 11), (2, 16)
RANGE = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_tested(version: str) -> bool:
    return OLDEST <= release(version) <= NEWEST


IS_OLDER = release(torch.__version__) < NEWEST
ASKS_OVERLAP_AT_EACH_CALL = IS_OLDER  # AOTAutograd's wrapper does, when no patch applies.
DIFFERENTIATES_SCANS = not IS_OLDER  # Older versions can give wrong gradients for the operator under `scan`.

if not is_tested(torch.__version__):
    warnings.warn(
        f"Spotweld is tested with PyTorch {RANGE}, and this is {torch.__version__}. "
        "SPOTWELD_CHECK=1 compares each call with eager.",
        stacklevel=1,
    )


class PatchError(RuntimeError):
    """A patch does not fit this PyTorch."""

    def __init__(self, patch: str, cause: str) -> None:
        advice = (
            "Another library may have changed PyTorch."
            if is_tested(torch.__version__)
            else f"Spotweld is tested with PyTorch {RANGE}; install one of those, or a Spotweld that supports this one."
        )
        super().__init__(f"Spotweld's patch {patch!r} does not fit PyTorch {torch.__version__}: {cause}. {advice}")


# Targets of patches that only some versions have. The newest has all but the last, whose patch it has outgrown.
_OPTIONAL = re.compile(r".*\.switch(\.\w+)?|.*\.(ProcessGroup|Backend)\.\w+_single|torch\.compiler\._is_compiling_flag")
# Patches for faults that the newest version no longer has.
_OUTGROWN = ("one_hot", "rounding to tens", "compiling flag")


def may_lack(target: str) -> bool:
    """Whether this PyTorch is expected to do without a patch's target. Any other missing target is an error."""
    is_unbuilt = "_distributed_c10d" in target and not torch.distributed.is_available()
    is_unused = target.startswith("torchvision.")  # It is not imported for a patch's sake.
    return is_unbuilt or is_unused or (IS_OLDER and _OPTIONAL.fullmatch(target) is not None)


def is_for_older(patch: str) -> bool:
    return patch in _OUTGROWN


def needs_patch(patch: str) -> bool:
    return IS_OLDER or not is_for_older(patch)


def _added(owner: Any, name: str, otherwise: Any) -> Any:
    return getattr(owner, name, otherwise) if IS_OLDER else getattr(owner, name)


@contextlib.contextmanager
def compile_session() -> Iterator[None]:
    """Tells PyTorch that this thread traces without Dynamo, and traces through compiled functions."""
    with (
        _added(torch.compiler, "_compile_session_context", contextlib.nullcontext)(),
        _added(torch.compiler, "_non_strict_tracing_context", contextlib.nullcontext)(),
        _added(torch._dynamo.eval_frame, "_use_eager_on_nested_compile", contextlib.nullcontext)(),
    ):
        yield


@functools.cache
def keep_device_guard() -> None:
    """Without a GPU, older versions keep a stand-in for CUDA's device guard in the memory of the first thread that uses
    fake tensors, and crash once that thread has ended. So one that never ends goes first."""
    if not IS_OLDER or threading.current_thread() is threading.main_thread() or torch.cuda.is_available():
        return
    ready = threading.Event()

    def keep() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            ready.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="spotweld-device-guard", daemon=True).start()
    ready.wait()


def decompositions_of(proxy_mode: Any) -> Mapping[Any, Any]:
    """Those that `make_fx` applies. Older versions keep them in a global."""
    table = _added(proxy_mode, "decomposition_table", None)
    return vars(torch.fx.experimental.proxy_tensor)["CURRENT_DECOMPOSITION_TABLE"] if table is None else table  # type: ignore[no-any-return]


def earlier_source(source: Any) -> Any:
    """Where `make_fx` had found a symbol before it found it in `source`, if it remembers."""
    return _added(source, "prev", None)


_OLDER_COLLECTIVES = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}


def collective(name: str) -> Any:
    """A function of `torch.distributed` that has been renamed."""
    return _added(torch.distributed, name, None) or getattr(torch.distributed, _OLDER_COLLECTIVES[name])


_OLDER_PARAMETERS = {(f"aten::_{kind}dist_backward", "grad"): "grad_output" for kind in "cp"}


def parameter_name(operator: str, name: str) -> str:
    """As the newest version calls it, and so do the compiler's rules."""
    return _OLDER_PARAMETERS.get((operator, name), name)
