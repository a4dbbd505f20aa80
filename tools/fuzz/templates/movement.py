"""Views, and copies that only move elements."""

import math
from collections.abc import Iterable

from fuzz.draft import Draft, Value
from fuzz.program import given
from fuzz.templates.elementwise import number


def _given_all(numbers: Iterable[int]) -> str:
    return f"({''.join(f'{given(number)}, ' for number in numbers)})"


def subscript(d: Draft, x: Value) -> str:
    def item(size: int) -> str:
        if size and d.chance(0.15):
            return given(d.randrange(-size, size))
        if d.chance(0.4):
            return d.pick(":", ":", ":", ":", "None, :")
        start, stop = d.pick("", "", 1, size // 3, -(size // 2)), d.pick("", "", -1, size - size // 4, size + 2)
        bounds = (start, stop, *d.pick((), (), (), (2,), (3,)))
        return ":".join("" if bound == "" else given(bound) for bound in bounds)

    return f"[{', '.join(map(item, x.shape)) or '...'}]"


def sliced(d: Draft, x: Value | None = None) -> Value:
    x = x or d.operand()
    return d.emit(f"{x}{subscript(d, x)}")


def permuted(d: Draft, x: Value | None = None) -> Value:
    x = x or d.operand(lambda x: x.rank > 1)
    return d.emit(f"{x}.permute({tuple(d.sample(range(x.rank), x.rank))})")


def reshaped(d: Draft, x: Value | None = None) -> Value:
    x = x or d.operand()
    if x.rank > 1 and d.chance(0.35):
        start = d.randrange(x.rank - 1)
        return d.emit(f"{x}.flatten({start}, {d.randrange(start + 1, x.rank)})")
    if d.chance(0.25):
        return d.emit(d.pick(f"{x}.unsqueeze({d.randint(0, x.rank)})", f"{x}.squeeze()"))
    rest, shape = math.prod(x.shape), []
    for _ in range(d.randint(0, 3)):
        shape.append(d.choice([size for size in range(1, 70) if rest % size == 0]))
        rest //= shape[-1]
    shape.insert(d.randint(0, len(shape)), rest)
    return d.emit(f"{x}.reshape({tuple(shape)})")


def part(d: Draft, x: Value | None = None) -> Value:
    x = x or d.operand(lambda x: x.rank)
    dim = d.dim(x)
    if x.rank > 1 and d.chance(0.3):
        return d.emit(f"{x}.diagonal({given(d.pick(0, 0, 1, -2))}, {dim}, {d.dim(x)})")
    return d.emit(f"{x}.chunk({given(d.pick(2, 3))}, {dim})[{d.pick(0, 1, -1)}]")


def overlapping(d: Draft) -> None:
    x = d.operand()
    if d.chance(0.5):
        code = f"{x}.unfold({d.dim(x)}, {given(d.pick(1, 2, 3, 8))}, {given(d.pick(1, 2, 5))})"
    else:
        shape = [d.size() if size == 1 else size for size in (1,) * d.chance(0.5) + x.shape]
        code = f"{x}.expand({tuple(shape)})"
    d.emit(code, writable=False)


def rearranged(d: Draft) -> None:
    x = d.operand()
    dims = tuple(d.sample(range(x.rank), d.randint(min(x.rank, 1), x.rank)))
    d.emit(
        d.pick(
            f"{x}.flip({dims})",
            f"{x}.roll({_given_all(d.randint(-9, 20) for _ in dims)}, {dims})",
            f"{x}.roll({given(d.randint(-3, 9))})",
            f"{x}.repeat({_given_all(d.pick(1, 1, 2, 3) for _ in range(x.rank + d.chance(0.2)))})",
            f"{x}.repeat_interleave({given(d.pick(2, 3))}, {d.dim(x)})",
            f"{x}.{d.pick('tril', 'triu')}({given(d.randint(-2, 2))})",
            f"{x}.clone()",
            f"{x}.contiguous()",
            f"{x}.contiguous(memory_format=torch.channels_last)",
        )
    )


def padded(d: Draft) -> None:
    x = d.operand(lambda x: x.rank)
    if x.rank > 1 and d.chance(0.35):
        amounts = _given_all(d.pick(0, 1, 2, 3) for _ in range(2 * max(1, x.rank - d.pick(1, 2))))
        mode = d.pick("reflect", "replicate", "circular")
        d.emit(f"F.pad({x}, {amounts}, {mode!r})", "wrapped" if mode == "circular" else "exact")
    else:
        amounts = _given_all(d.pick(0, 0, 1, 1, 2, 5, 17, -1) for _ in range(2 * d.randint(1, min(x.rank, 2))))
        d.emit(f"F.pad({x}, {amounts}, value={number(d, x)})")


def joined(d: Draft) -> None:
    x = d.operand()
    dim, stack = d.dim(x), x.rank == 0 or d.chance(0.25)
    parts = [x]
    for _ in range(d.pick(1, 1, 2, 4)):
        shape = x.shape if stack or d.chance(0.6) else (*x.shape[:dim], d.size(), *x.shape[dim + 1 :])
        parts.insert(d.randint(0, len(parts)), d.shaped(shape))
    names = ", ".join(map(str, parts))
    d.emit(f"torch.stack([{names}], {d.randint(0, x.rank)})" if stack else f"torch.cat([{names}], {dim})")


TEMPLATES = {sliced: 5, permuted: 4, reshaped: 5, part: 2, overlapping: 2, rearranged: 4, padded: 3, joined: 3}
