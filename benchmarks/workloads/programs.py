"""Signals, linear algebra and flex_attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, linalg, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.workloads.workload import Workload

_TOKENS = 2048


def log_mel() -> Workload:
    window, filters = torch.hann_window(400), torch.rand(80, 201)

    def program(audio: Tensor) -> Tensor:
        power = torch.stft(audio, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        levels = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    return Workload(program, (randn(480_000),))


def complex_rotary(dtype: torch.dtype = torch.float32) -> Workload:
    def program(queries: Tensor, keys: Tensor, turns: Tensor) -> list[Tensor]:
        pairs = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (queries, keys))
        return [torch.view_as_real(z * turns[:, None]).flatten(-2).to(dtype) for z in pairs]

    turns = torch.polar(torch.ones(512, 64), randn(512, 64))
    return Workload(program, (randn(1, 512, 32, 128, dtype=dtype), randn(1, 512, 8, 128, dtype=dtype), turns))


def complex_rotary_bf16() -> Workload:
    return complex_rotary(torch.bfloat16)


def _positive_definite(*shape: int) -> Tensor:
    a = randn(shape)
    return a @ a.mT + shape[-1] * torch.eye(shape[-1])


def kalman_step() -> Workload:
    def program(x: Tensor, p: Tensor, z: Tensor, motion: Tensor, sensor: Tensor) -> tuple[Tensor, Tensor]:
        x, p = motion @ x, motion @ p @ motion.mT + torch.eye(4)
        gain = linalg.solve(sensor @ p @ sensor.mT + torch.eye(2), sensor @ p).mT
        return x + gain @ (z - sensor @ x), p - gain @ sensor @ p

    state = randn(4096, 4, 1), _positive_definite(4096, 4, 4)
    return Workload(program, (*state, randn(4096, 2, 1), randn(4, 4), randn(2, 4)))


def fft() -> Workload:
    return Workload(lambda z: torch.view_as_real(torch.fft.fft(z)), (randn(2**20, dtype=torch.complex64),))


def cholesky() -> Workload:
    return Workload(lambda a: linalg.cholesky(a), (_positive_definite(2048, 2048),))


def solve() -> Workload:
    return Workload(lambda a, b: linalg.solve(a, b), (_positive_definite(2048, 2048), randn(2048, 64)))


def svd() -> Workload:
    def program(a: Tensor) -> tuple[Tensor, Tensor]:
        u, values, vh = linalg.svd(a)
        return values, u.diagonal() * vh.diagonal()  # The product does not depend on the vectors' signs.

    return Workload(program, (randn(768, 768),))


def _flex(mask: Callable[..., Any] | None, score: Callable[..., Any] | None = None) -> Workload:
    blocks = None if mask is None else create_block_mask(mask, None, None, _TOKENS, _TOKENS, device="cpu")
    arguments = tuple(randn(1, 8, _TOKENS, 64) for _ in range(3))
    positions = torch.arange(_TOKENS)
    scores = _TOKENS**2 if mask is None else int(mask(0, 0, positions[:, None], positions).sum())
    return Workload(lambda q, k, v: flex_attention(q, k, v, score, blocks), arguments, flops=4 * 8 * 64 * scores)


def flex_causal() -> Workload:
    return _flex(lambda b, h, i, j: i >= j)


def flex_window() -> Workload:
    return _flex(lambda b, h, i, j: (i >= j) & (i - j < 128))


def flex_documents() -> Workload:
    document = torch.arange(_TOKENS) // 300
    return _flex(lambda b, h, i, j: document[i] == document[j])


def flex_bias() -> Workload:
    slopes = torch.rand(8)
    return _flex(None, lambda score, b, h, i, j: score - slopes[h] * (i - j).abs())


ALL = (
    log_mel,
    complex_rotary,
    complex_rotary_bf16,
    kalman_step,
    fft,
    cholesky,
    solve,
    svd,
    flex_causal,
    flex_window,
    flex_documents,
    flex_bias,
)
