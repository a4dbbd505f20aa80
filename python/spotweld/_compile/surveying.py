"""Runs a quantised program in a form that measures its layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld import _core
from spotweld._base.options import Options, read_environment
from spotweld._compile import program_cache
from spotweld._runtime.watching import Origin, with_copies


class Survey:
    def __init__(self, origin: Origin, statistic: _core.Statistic) -> None:
        assert origin.variant_for is not None
        options = Options(single_op_fusion=origin.single_op_fusion)
        with program_cache.compiler(options, read_environment()) as settings:
            program, self.layers = _core.survey(origin.graph, origin.program, statistic, origin.corrections, settings)
        self._run: Callable[..., list[Any]] = origin.variant_for(program)
        self._written = origin.written

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The layers' statistics. No argument and no random state changes."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return self._run(*with_copies(arguments, self._written))
