"""Which of the operators that run in eager a file can leave to a function of its host's."""

import torch

from spotweld._base.nests import leaves
from spotweld._importer.sites import Inexpressible, Refusal, Site, spell_argument
from spotweld._importer.values import NumberValue, TensorValue
from spotweld._torch.api.operators import is_built_in, is_operator, returns_new_tensors


def _obstacle(site: Site) -> str | None:
    if not returns_new_tensors(site.target):
        return "gives only new tensors"
    if not all(isinstance(operand, TensorValue | NumberValue) for operand in site.operands):
        return "takes only dense tensors and numbers"
    if any(isinstance(x, TensorValue) and x.fake.device.type != "cpu" for x in site.operands):
        return "runs only on the CPU"
    try:
        constants = (x for x in leaves(list(site.arguments.values())) if not isinstance(x, torch.SymInt))
        spell_argument(list(constants), dict.fromkeys(site.operands, 0), lenient=False)
    except Inexpressible:
        return "takes only tensors, numbers, strings and dtypes"
    return None


def still_refused(refusals: list[Refusal]) -> list[Refusal]:
    """All but the custom operators that a host's function can stand for."""
    refused = []
    for site, reason in refusals:
        if not is_operator(site.target) or is_built_in(site.target):
            refused.append(Refusal(site, reason))
        elif (obstacle := _obstacle(site)) is not None:
            refused.append(Refusal(site, f"{reason}, and a registered function {obstacle}"))
        elif reason.startswith("it gives"):  # Something that no kernel could read.
            refused.append(Refusal(site, reason))
    return refused
