"""Rotary embeddings whose frequencies change once a sequence passes some length: "dynamic" and "longrope".

Keys in a cache keep the frequencies that they were made with, so such a model compiles only up to that length.
"""

from collections.abc import Iterator
from typing import Any


def _changing(model: Any) -> Iterator[tuple[Any, str | None, int]]:
    """Each such module, with the kind of layer if it serves several, and the length."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, str(kinds))]:
            if kind == "longrope":
                parameters = module.config.rope_parameters
                yield module, layers, parameters.get(layers, parameters)["original_max_position_embeddings"]
            elif "dynamic" in kind:
                yield module, layers, module.original_max_seq_len


def steady_length(model: Any) -> int | None:
    return min((length for _, _, length in _changing(model)), default=None)


def keep_steady(model: Any) -> None:
    """Gives a private copy of a model its frequencies for short sequences, for good."""
    for module, layers, _ in list(_changing(model)):
        prefix = "" if layers is None else f"{layers}_"
        setattr(module, f"{prefix}inv_freq", getattr(module, f"{prefix}original_inv_freq"))
        module.rope_type = "default" if layers is None else module.rope_type | {layers: "default"}
