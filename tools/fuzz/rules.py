"""How far eager defines each kind of step. This file holds every exception to bitwise agreement.

A rule sees one step with its actual operands. It returns None if the result must have eager's bits (NaN payloads
aside), or else the error allowed in each element. It raises Undefined if eager's result depends on which of its code
paths runs, so that nothing could match it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fuzz.program import Step, evaluate


class Undefined(Exception):
    pass


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Undefined(reason)


_ADAPTIVE_AVERAGES = {F.adaptive_avg_pool1d: 1, F.adaptive_avg_pool2d: 2, F.adaptive_avg_pool3d: 3}


def _window_means(x: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """Adaptive average pooling by `mean`, which sums pairwise."""
    for dim, count in enumerate(sizes, -len(sizes)):
        bounds = ((k * x.shape[dim] // count, -(-(k + 1) * x.shape[dim] // count)) for k in range(count))
        x = torch.stack([x.narrow(dim, start, end - start).mean(dim) for start, end in bounds], dim)
    return x


class _InTwoPasses(TorchFunctionMode):
    """Eager's running variances, norms, softmaxes and pooled sums of float64 are hundreds of last places off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.Tensor.var, torch.Tensor.std) and args[0].numel():
            x, dim, correction = args[0], kwargs["dim"], kwargs["correction"]
            squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, kwargs.get("keepdim", False))
            variance = squares / (x.numel() // squares.numel() - correction)
            return variance if func is torch.Tensor.var else variance.sqrt()
        if func is torch.linalg.vector_norm:
            x, order, dim = args
            return x.abs().pow(order).sum(dim).pow(1 / order)
        if func is torch.Tensor.softmax and args[0].numel():
            x, dim = args
            powers = (x - x.amax(dim, keepdim=True)).exp()
            return powers / powers.sum(dim, keepdim=True)
        if func in _ADAPTIVE_AVERAGES and args[0].numel():
            x, size = args
            return _window_means(x, [size] * _ADAPTIVE_AVERAGES[func] if isinstance(size, int) else size)
        return func(*args, **kwargs)


class Trial:
    """Evaluates a step without changing its operands."""

    def __init__(self, step: Step, values: dict[str, torch.Tensor]) -> None:
        self._step = step
        self._values = {name: values[name] for name in step.operands}
        self.operands = list(self._values.values())
        self.floats = [x for x in self.operands if x.is_floating_point()]

    def eager(self) -> torch.Tensor:
        return self._run(lambda x: x)

    def in_double(self, change: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> torch.Tensor:
        return self._run(lambda x: change(x.double()) if x.is_floating_point() else x).double()

    def on_ones(self) -> torch.Tensor:
        return self._run(lambda x: torch.ones(x.shape))

    def precisely(self) -> torch.Tensor:
        with _InTwoPasses():
            return self.in_double()

    def _run(self, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        values = {name: change(x if self._step.name else x.clone()) for name, x in self._values.items()}
        result: torch.Tensor = evaluate(self._step.code, values)
        return result


Slack = torch.Tensor | None


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.double().nan_to_num(0, 0, 0)


def _largest(tensors: list[torch.Tensor]) -> float:
    return max((float(_finite(x).abs().max()) for x in tensors if x.numel()), default=0.0)


def _units(count: float, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`count` last places at `scale`. Half types compute in float32, so theirs are just two roundings."""
    limits = torch.finfo(dtype)
    return (_finite(scale).abs() + limits.tiny) * limits.eps * (count if limits.bits > 16 else 2)


def _unsigned_zeros(result: torch.Tensor) -> Slack:
    return torch.zeros(()) if result.is_floating_point() and (result == 0).any() else None


def exact(_: Trial) -> Slack:
    return None


def extreme(trial: Trial) -> Slack:
    """Which of 0.0 and -0.0 is the larger differs between eager's scalar and vector code."""
    has_negative_zero = any(((x == 0) & x.signbit()).any() for x in trial.floats)
    return _unsigned_zeros(trial.eager()) if has_negative_zero else None


def bits(trial: Trial) -> Slack:
    require(not any(x.isnan().any() for x in trial.floats), "the sign or the payload of a NaN is read")
    return None


def cast(trial: Trial) -> Slack:
    dtype = trial.eager().dtype
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        in_range = all(((x.double() > limits.min - 1.0) & (x.double() < limits.max + 1.0)).all() for x in trial.floats)
        require(in_range, "a float is out of an integer's range")
    return None


def division(trial: Trial) -> Slack:
    """Floor and truncating division, and remainders."""
    for x in trial.operands:
        if x.is_floating_point():
            sizes = _finite(x).abs()
            require(((sizes == 0) | (sizes > 1e-15) & (sizes < 1e15)).all(), "eager's vector fmod overflows")
        elif x.dtype.is_signed and not trial.floats:
            require(x.dtype.itemsize < 4 or (x != torch.iinfo(x.dtype).min).all(), "eager traps on lowest / -1")
    return None


def no_ties(trial: Trial) -> Slack:
    values = trial.operands[0].double()
    require(values.unique().numel() == values.numel() and not values.isnan().any(), "eager picks any of equal values")
    return None


def wrapped(trial: Trial) -> Slack:
    """Circular padding. Where the other side crops what it would wrap around, eager leaves memory uninitialised."""
    torch._C._set_deterministic_algorithms(True)  # Eager then fills new memory with NaN.
    try:
        require(not trial.on_ones().isnan().any(), "eager leaves part of the padding uninitialised")
    finally:
        torch._C._set_deterministic_algorithms(False)
    return None


def function(trial: Trial) -> Slack:
    """A math function, whose error is relative to its result."""
    result = trial.eager()
    return _units(8, result, result.dtype) if result.is_floating_point() else None


def formula(trial: Trial) -> Slack:
    """A few elementwise operations that may cancel, so that the error is relative to 1 or to an operand."""
    result = trial.eager()
    if not result.is_floating_point():
        return None
    require(_largest(trial.operands) < torch.finfo(result.dtype).max ** 0.5, "an intermediate may overflow")
    return _units(8, sum((_finite(x).abs() for x in trial.operands), _finite(result).abs() + 1), result.dtype)


def special(trial: Trial) -> Slack:
    """Eager's own series are not good to the last place, and near a root the error is absolute."""
    require(_largest(trial.operands) < 50, "the phase of a far argument is lost")
    result = trial.eager()
    return _units(256, _finite(result).abs() + 1, result.dtype)


def _magnitude(trial: Trial, dtype: torch.dtype) -> torch.Tensor:
    magnitude = trial.in_double(lambda x: _finite(x).abs())
    limit = torch.finfo(dtype).max / 4
    require(not (magnitude > limit).any() and _largest(trial.floats) < limit, "overflow depends on the order")
    return magnitude


def _quantum(x: torch.Tensor) -> float:
    """A power of two that divides every finite element, or 0 if it would have to be very small."""
    return next((q for q in (1.0, 2.0**-2, 2.0**-6) if not (_finite(x) / q).frac().any()), 0.0)


def sums(trial: Trial) -> Slack:
    """Sums of operands or of their products, in any order. They are exact if every partial sum is."""
    dtype = trial.eager().dtype
    if not dtype.is_floating_point:
        return None
    if len(trial.floats) == 0:
        raise Undefined("integers are summed as floats")
    magnitude = _magnitude(trial, dtype)
    quantum = float(torch.tensor([_quantum(x) for x in trial.floats]).prod()) ** (2 if len(trial.floats) == 1 else 1)
    return None if _largest([magnitude]) < quantum / torch.finfo(dtype).eps else _units(32, magnitude, dtype)


def dots(trial: Trial) -> Slack:
    """As sums, but the sign of a zero depends on whether eager's library starts from 0 or from the first product."""
    slack = sums(trial)
    return _unsigned_zeros(trial.eager()) if slack is None else slack + _flushed(trial)


def _flushed(trial: Trial) -> float:
    """oneDNN's bfloat16 instructions take denormals for zero."""
    return 1e3 * torch.finfo(torch.float32).tiny * max(_largest(trial.floats), 1)


def windows(trial: Trial) -> Slack:
    require(all(x.isfinite().all() for x in trial.operands[1:]), "eager may or may not multiply padding by a weight")
    return dots(trial)


def averages(trial: Trial) -> Slack:
    """Sums with weights that are not negative."""
    dtype = trial.eager().dtype
    if not dtype.is_floating_point:
        return None
    total = sum(float(_finite(x).abs().sum()) for x in trial.floats)
    require(total < torch.finfo(torch.promote_types(dtype, torch.float32)).max / 4, "overflow depends on the order")
    return _units(32, _magnitude(trial, dtype), dtype)


def resampled(trial: Trial) -> Slack:
    """The weights come from coordinates, whose rounding error grows with the image."""
    (image,) = trial.operands
    require(image.isfinite().all() and _largest([image]) < 1e4, "a weight of 0 may or may not meet an infinity")
    result = trial.eager()
    return _units(8 * max(image.shape[2:]), torch.full(result.shape, _largest([image])), result.dtype)


def products(trial: Trial) -> Slack:
    result = trial.eager()
    if not result.is_floating_point():
        return None
    limits = torch.finfo(result.dtype)
    spread = trial.in_double(lambda x: _finite(x).abs().where(_finite(x) != 0, 1).log().abs().exp())
    require((spread < limits.tiny**-0.9).all(), "overflow and underflow depend on the order")
    return _units(4, result.double() * trial.in_double(lambda x: torch.full_like(x, 2)).log2(), result.dtype)


def statistic(trial: Trial) -> Slack:
    """Variances, norms, softmaxes and the like, whose error is relative to the largest operand and result."""
    result = trial.eager()
    if not result.is_floating_point():
        return None
    require(_largest(trial.floats) < 100, "the error grows with the operands")
    require(not any(x.isinf().any() for x in trial.floats), "an infinity becomes NaN or not, depending on the order")
    growth = max(_largest(trial.floats), 1) if result.element_size() > 2 else 1
    return _units(16, (_finite(result).abs() + 1) * growth, result.dtype)


def standardized(trial: Trial) -> Slack:
    """Where the variance is near 0, eps = 0.01 lets it magnify the error of the mean up to ten times."""
    slack = statistic(trial)
    return slack if slack is None or trial.eager().element_size() == 2 else slack * 10


def attention(trial: Trial) -> Slack:
    """The error of a score is a relative error of a weight."""
    require(all((x.abs() < 10).all() for x in trial.floats), "the error grows with the scores")
    result = trial.eager()
    return _units(64, torch.full(result.shape, _largest(trial.floats)), result.dtype)


def softmax(trial: Trial) -> Slack:
    """An error in `x - max` is a relative error of the result."""
    result = trial.eager()
    return _units(32, result.double() * (1 + _finite(result.double().log()).abs()), result.dtype)


RULES: dict[str, Callable[[Trial], Slack]] = {
    rule.__name__: rule
    for rule in (
        *(exact, extreme, bits, cast, division, no_ties, wrapped, function, formula, special),
        *(sums, dots, windows, averages, resampled, products, statistic, standardized, attention, softmax),
    )
}
ALWAYS_EXACT = ("exact", "bits", "cast", "division", "no_ties", "wrapped")
