"""Functions that compile to a kernel or a few. `scale` multiplies the number of elements."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads.workload import Workload


def _normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


def bias_gelu(scale: int = 1) -> Workload:
    return Workload(lambda hidden, bias: functional.gelu(hidden + bias), _normal((512 * scale, 3072), (3072,)))


def swiglu(scale: int = 1) -> Workload:
    shape = (512 * scale, 2048)
    return Workload(lambda gate, up: functional.silu(gate) * up, _normal(shape, shape))


def residual_layer_norm(scale: int = 1, rows: int = 2048, width: int = 768) -> Workload:
    def program(hidden: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(hidden + residual, weight.shape, weight, bias)

    shape = (rows * scale, width)
    return Workload(program, _normal(shape, shape, (width,), (width,)))


def rms_norm_bf16(scale: int = 1) -> Workload:
    def program(hidden: Tensor, weight: Tensor) -> Tensor:
        wide = hidden.to(torch.float32)
        mean_square = wide.square().mean(dim=-1, keepdim=True)
        return weight * (wide * (mean_square + 1e-6).rsqrt()).to(hidden.dtype)

    return Workload(program, _normal((1024 * scale, 2048), (2048,), dtype=torch.bfloat16))


def masked_softmax(scale: int = 1) -> Workload:
    def program(scores: Tensor, padding: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(padding, -1e9).softmax(dim=-1)

    batch, tokens = 4 * scale, 197
    return Workload(program, (torch.randn(batch, 12, tokens, tokens), torch.rand(batch, 1, 1, tokens) < 0.15))


def cross_entropy(scale: int = 1) -> Workload:
    rows, classes = 128 * scale, 32000
    return Workload(functional.cross_entropy, (torch.randn(rows, classes), torch.randint(classes, (rows,))))


def rotate(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """The rotary position embedding."""
    low, high = heads.chunk(2, dim=-1)
    return heads * cosines + torch.cat([-high, low], dim=-1) * sines


def rotary(scale: int = 1) -> Workload:
    return Workload(rotate, _normal((4 * scale, 16, 256, 64), (256, 64), (256, 64)))


def column_stats(scale: int = 1) -> Workload:
    return Workload(lambda samples: torch.var_mean(samples, dim=0), _normal((4096 * scale, 512)))


def transpose_add(scale: int = 1, rows: int = 1536, columns: int = 1024) -> Workload:
    shapes = (columns, rows * scale), (rows * scale, columns)
    return Workload(lambda turned, upright: (turned.T + upright).contiguous(), _normal(*shapes))


def embedding_mean(scale: int = 1) -> Workload:
    words = 50000 * scale
    arguments = torch.randn(words, 128), torch.randint(words, (512 * scale, 40))
    return Workload(lambda table, bags: table[bags].mean(dim=1), arguments)


def pairwise_nearest(scale: int = 1) -> Workload:
    def program(points: Tensor, centres: Tensor) -> Tensor:
        return (points.unsqueeze(1) - centres).square().sum(dim=2).argmin(dim=1)

    return Workload(program, _normal((8192 * scale, 3), (256, 3)))


def stencil(scale: int = 1) -> Workload:
    def program(heat: Tensor) -> Tensor:
        padded = functional.pad(heat, [1] * 4)
        neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return heat + 0.1 * (neighbours - 4 * heat)

    return Workload(program, _normal((1024 * scale, 1024)))


def discounted_cumsum(scale: int = 1) -> Workload:
    shape = (1024 * scale, 1024)
    return Workload(lambda rewards, logs: torch.cumsum(rewards * logs.exp(), dim=1), _normal(shape, shape))


def histogram_lookup(scale: int = 1) -> Workload:
    def program(samples: Tensor, boundaries: Tensor, gains: Tensor) -> Tensor:
        return samples * gains[torch.bucketize(samples, boundaries)]

    return Workload(program, (torch.randn(2**19 * scale), torch.linspace(-3, 3, steps=63), torch.randn(64)))


def tiny() -> Workload:
    """So small that only the cost of a call is left."""
    return Workload(lambda a, b: torch.relu(a * b + 1), _normal((16,), (16,)))


def layer_norm_odd() -> Workload:
    return residual_layer_norm(rows=2039, width=771)


def transpose_odd() -> Workload:
    return transpose_add(rows=1531, columns=1021)


def matmul() -> Workload:
    return Workload(lambda a, b: a @ b, _normal((1024, 1024), (1024, 1024)))


def matmul_odd() -> Workload:
    return Workload(lambda a, b: a @ b, _normal((509, 1031), (1031, 773)))


def causal_attention() -> Workload:
    def program(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)

    return Workload(program, _normal(*[(1, 8, 2048, 64)] * 3))


SCALABLE = (
    bias_gelu,
    swiglu,
    residual_layer_norm,
    rms_norm_bf16,
    masked_softmax,
    cross_entropy,
    rotary,
    column_stats,
    transpose_add,
    embedding_mean,
    pairwise_nearest,
    stencil,
    discounted_cumsum,
    histogram_lookup,
)
EXTRA = (layer_norm_odd, transpose_odd, matmul, matmul_odd, causal_attention)
