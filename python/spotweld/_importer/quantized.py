"""Decompositions of the operators that models use once torchao or PT2E has quantised them.

They dequantise in plain operators. The compiler recognises that, and its kernels read the bytes themselves.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spotweld._torch.api.operators import Operator
from spotweld._torch.api.quantized import packed_in_nibbles, python_definition


def int8_product(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (x.float() @ weight.float().T * scales.float()).to(x.dtype)


def _unpack_blocks(packed: Tensor, width: int, in_halves: bool) -> Tensor:
    """The codes [K, N] in bytes [block, K, width / 2]. A byte has two columns: neighbours, or half a block apart."""
    shifts = 4 * torch.arange(2, dtype=torch.int32, device=packed.device)
    words = packed.to(torch.int32).transpose(0, 1)
    codes = (words[:, :, None] >> shifts[:, None] if in_halves else words[..., None] >> shifts) & 15
    return codes.reshape(packed.shape[1], packed.shape[0] * width)


def _unpack_nibbles(packed: Tensor, width: int, in_halves: bool) -> list[Tensor]:
    """The codes of the whole blocks, and of the narrower last one if there is any."""
    columns, depth = packed.shape[0], 2 * packed.shape[1]
    whole, rest = divmod(columns, width)
    flat, end = packed.reshape(-1), whole * width * depth // 2
    parts = [_unpack_blocks(flat[:end].view(whole, depth, width // 2), width, in_halves)] if whole else []
    return parts + ([_unpack_blocks(flat[end:].view(1, depth, rest // 2), rest, False)] if rest else [])


@functools.cache
def _nibble_layout() -> tuple[int, bool] | None:
    """Eager's layout depends on the processor, so it is found by trial."""

    def fits(width: int, in_halves: bool) -> Callable[[Tensor, Tensor], bool]:
        return lambda codes, packed: torch.equal(torch.cat(_unpack_nibbles(packed, width, in_halves), 1), codes.T)

    layouts = [(width, in_halves) for width in (64, 32, 16) for in_halves in (True, False)]
    return next((layout for layout in layouts if packed_in_nibbles(fits(*layout))), None)


def int4_product(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Any:
    layout, depth, columns = _nibble_layout(), x.shape[1], packed.shape[0]
    is_valid = (
        group in (32, 64, 128, 256)
        and depth == 2 * packed.shape[1]
        and depth % group == columns % 16 == 0
        and scales_and_zeros.shape == (depth // group, columns, 2)
        and scales_and_zeros.dtype == x.dtype
        and scales_and_zeros.is_contiguous()
        and packed.is_contiguous()
    )
    if layout is None or not is_valid or x.device.type != "cpu":
        return NotImplemented
    parts, start = [], 0
    for codes in _unpack_nibbles(packed, *layout):
        width = codes.shape[1]
        scale, zero = scales_and_zeros[:, None, start : start + width].float().unbind(-1)
        weight = (codes.view(-1, group, width) - 8).float() * scale + zero
        parts.append(x.float() @ weight.view(depth, width))
        start += width
    return torch.cat(parts, 1).to(x.dtype)


# PyTorch defines these by reading a scale or a range into Python.


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, least: int, most: int, dtype: torch.dtype) -> Any:
    if x.dtype == torch.float64 or not torch.iinfo(dtype).min <= least <= most <= torch.iinfo(dtype).max:
        return NotImplemented
    inverse = (1 / scale.double().reshape(())).float()
    return ((x.float() * inverse).round() + zero.reshape(()).float()).clamp(least, most).to(dtype)


def _dequantize(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor,
    least: int,
    most: int,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Any:
    if codes.dtype != dtype or out_dtype not in (None, torch.float32):
        return NotImplemented
    return (codes.float() - zero.reshape(()).float()) * scale.reshape(()).float()


def _choose_parameters(symmetric: bool, x: Tensor, least: int, most: int, eps: float, dtype: torch.dtype) -> Any:
    if x.dtype != torch.float32 or not least <= 0 <= most or least == most:
        return NotImplemented
    low, high = x.amin().clamp(max=0).reshape(1), x.amax().clamp(min=0).reshape(1)
    if symmetric:
        scale = (torch.maximum(-low, high) / ((most - least) / 2)).clamp(min=eps)
        zero = torch.full_like(scale, 128 if dtype == torch.uint8 else 0)
    else:
        scale = ((high - low) / float(most - least)).clamp(min=eps)
        zero = (least - (low / scale).round().int()).clamp(least, most)
    return scale.double(), zero.long()


_OWN: dict[str, Callable[..., Any]] = {
    "aten._weight_int8pack_mm.default": int8_product,
    "aten._weight_int4pack_mm_for_cpu.default": int4_product,
    "quantized_decomposed.convert_element_type.no_fuse": lambda x, dtype: x.to(dtype, copy=True),
    "quantized_decomposed.quantize_per_tensor.tensor": _quantize,
    "quantized_decomposed.dequantize_per_tensor.tensor": _dequantize,
    "quantized_decomposed.choose_qparams.tensor": functools.partial(_choose_parameters, False),
    "quantized_decomposed.choose_qparams_symmetric.tensor": functools.partial(_choose_parameters, True),
}


def decomposition(op: Operator) -> Callable[..., Any] | None:
    return _OWN.get(str(op)) or (python_definition(op) if op.namespace == "quantized_decomposed" else None)
