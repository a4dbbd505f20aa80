"""The state that PyTorch is in while Spotweld's tracer runs."""

import contextlib
from collections.abc import Iterator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import _disable_current_modes

from spotweld._base.garbage import without_collecting
from spotweld._base.silence import without_logs
from spotweld._torch.api.compatibility import compile_session
from spotweld._torch.patches.draws import Draws
from spotweld._torch.patches.fast_recording import Arithmetic
from spotweld._torch.patches.memo import ResultMemo
from spotweld._torch.patches.patching import Stage
from spotweld._torch.patches.repeated_regions import Regions
from spotweld._torch.patches.table import patched


@contextlib.contextmanager
def tracing(draws: Draws) -> Iterator[None]:
    """Around `make_fx`, whose graph it changes on the way out."""
    regions = Regions()
    with (
        patched(Stage.TRACER, draws, regions, ResultMemo(), Arithmetic()),
        _disable_current_modes(),
        # Otherwise a GPU's backward pass runs on another thread, for which the patches are off.
        torch.autograd.set_multithreading_enabled(False),
        compile_session(),
        without_logs(fake_tensor.log),
        enable_python_dispatcher(),
        without_collecting(),
    ):
        yield
        regions.outline()
