"""Gathers and scatters."""

from collections.abc import Sequence

from fuzz.draft import Draft, Value
from fuzz.templates.elementwise import number


def index(d: Draft, shape: Sequence[int], size: int, wrap: bool = False) -> Value:
    """Given, or computed by the program. In a program that may raise, some are out of range."""
    limit = size + (d.may_raise and d.chance(0.5))
    computed = [x for x in d.values if x.shape == tuple(shape) and not x.is_float]
    if computed and size and d.chance(0.5):
        return d.emit(f"{d.choice(computed)}.long() % {size}")
    return d.add_input(f"indices({d.randrange(100)}, {tuple(shape)}, {limit}{', True' * wrap})", writable=False)


def _index_shape(d: Draft) -> tuple[int, ...]:
    return d.pick((d.size(),), (d.size(),), (d.pick(1, 2, 3), d.size()), d.operand().shape[:2])


def _with_size(x: Value, dim: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dim], size, *x.shape[dim + 1 :])


def subscripted(d: Draft) -> None:
    x, shape = d.operand(lambda x: x.rank), _index_shape(d)
    indexed = d.sample(range(x.rank), d.pick(1, 1, min(2, x.rank)))
    items = [str(index(d, shape, size, wrap=True)) if dim in indexed else ":" for dim, size in enumerate(x.shape)]
    # With a 0-d index it is a view whose place depends on data, which only eager can return or write.
    d.emit(f"{x}[{', '.join(items)}]{'.clone()' * (shape == ())}")


def gathered(d: Draft) -> None:
    x = d.operand(lambda x: x.rank)
    dim = d.dim(x)
    if x.rank == 2 and d.chance(0.3):
        d.emit(f"F.embedding({index(d, _index_shape(d), x.shape[0])}, {x})")
    elif d.chance(0.4):
        d.emit(f"{x}.index_select({dim}, {index(d, (d.size(),), x.shape[dim])})")
    else:
        d.emit(f"{x}.gather({dim}, {index(d, _with_size(x, dim, d.pick(x.shape[dim], d.size())), x.shape[dim])})")


def scatter_call(d: Draft, x: Value) -> tuple[str, str, str]:
    """A method's name, its arguments and its rule. Indices repeat only where the updates are combined."""
    dim = d.dim(x)
    size = x.shape[dim]
    if d.chance(0.35):
        shape = _with_size(x, dim, d.randint(0, size))
        if d.chance(0.5):
            places = d.add_input(f"distinct({d.randrange(100)}, {shape}, {size}, {dim})", writable=False)
            return "scatter", f"{dim}, {places}, {d.pick(d.shaped(shape, x.dtype), number(d, x))}", "exact"
        places = d.add_input(f"distinct({d.randrange(100)}, ({shape[dim]},), {size}, 0)", writable=False)
        return "index_copy", f"{dim}, {places}, {d.shaped(shape, x.dtype)}", "exact"
    shape = _with_size(x, dim, d.pick(size, d.size(), d.shape(1)[0] if x.rank == 1 else size))
    if d.chance(0.15):
        return "index_fill", f"{dim}, {index(d, (shape[dim],), size)}, {number(d, x)}", "exact"
    updates = d.shaped(shape, x.dtype)
    if d.chance(0.4):
        places = index(d, (shape[dim],), size)
        if dim == 0 and d.chance(0.5):
            return "index_put", f"({places},), {updates}, accumulate=True", "sums"
        return "index_add", f"{dim}, {places}, {updates}", "sums"
    arguments = f"{dim}, {index(d, shape, size)}, {updates}"
    if d.chance(0.4):
        return "scatter_add", arguments, "sums"
    kind, rule = d.pick(("sum", "dots"), ("amax", "extreme"), ("amin", "extreme"), ("mean", "averages"))
    return "scatter_reduce", f"{arguments}, {kind!r}, include_self={d.chance(0.5)}", rule


def scattered(d: Draft) -> None:
    x = d.operand(lambda x: x.rank)
    method, arguments, rule = scatter_call(d, x)
    d.emit(f"{x}.{method}({arguments})", rule)


TEMPLATES = {subscripted: 3, gathered: 3, scattered: 5}
