"""Steps that change an argument or an intermediate in place, often through a view."""

from fuzz.draft import Draft, Value
from fuzz.oracle import storage
from fuzz.templates import elementwise, indexing, movement


def _target(d: Draft) -> Value:
    x = d.operand(d.can_write) if d.chance(0.6) else d.operand(lambda x: d.can_write(x) and x.name.startswith("x"))
    for _ in range(d.pick(0, 0, 1, 1, 2)):
        x = d.pick(movement.sliced, movement.sliced, movement.permuted, movement.reshaped, movement.part)(d, x)
    return x


def _source(d: Draft, target: Value) -> Value:
    """Often made from the target itself, so that a write could overtake a read."""
    if target.rank and d.chance(0.3):
        dim = d.dim(target)
        return d.emit(d.pick(f"{target}.flip({dim})", f"{target}.roll(1, {dim})", f"{target}.transpose(0, -1).clone()"))
    y = d.partner(target, None if d.chance(0.3) else target.dtype, may_grow=False)
    return d.emit(f"{y}.clone()") if y is not target and storage(y.tensor) == storage(target.tensor) else y


def updated(d: Draft) -> None:
    x = _target(d)
    y = elementwise.number(d, x) if d.chance(0.3) else _source(d, x)
    d.write(f"{x}.{d.pick('add', 'add', 'sub', 'mul', 'div', 'bitwise_xor', 'lt')}_({y})")


def replaced(d: Draft) -> None:
    x = _target(d)
    y = _source(d, x)
    d.write(f"{x}.copy_({y})", "cast")


def assigned(d: Draft) -> None:
    x = d.operand(d.can_write)
    where = movement.subscript(d, x)
    shape = d.emit(f"{x}{where}").shape
    d.write(f"{x}{where} = {d.pick(elementwise.number(d, x), d.shaped(shape, x.dtype))}")


def filled(d: Draft) -> None:
    x = _target(d)
    if d.chance(0.3):
        d.write(f"{x}.masked_fill_({elementwise.mask(d, x, may_grow=False)}, {elementwise.number(d, x)})")
    else:
        d.write(f"{x}.{d.pick('zero_()', 'fill_(3)', 'neg_()', 'relu_()', 'abs_()', 'clamp_(1, 2)', 'tril_()')}")


def scattered(d: Draft) -> None:
    x = _target(d)
    method, arguments, rule = indexing.scatter_call(d, x)
    d.write(f"{x}.{method}_({arguments})", rule)


TEMPLATES = {updated: 5, replaced: 3, assigned: 2, filled: 3, scattered: 2}
