"""LSTM, GRU and RNN layers as a `scan` over time, so that the graph does not grow with the sequence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan_op

from spotweld._torch.api.compatibility import DIFFERENTIATES_SCANS
from spotweld._torch.patches.plain_numbers import ReadsData

State = Sequence[torch.Tensor]  # The hidden state, and an LSTM's cell state.
# From the state, the input's and the hidden state's terms of all gates, and any projection, to the next state.
Cell = Callable[..., State]


def _lstm(state: State, of_input: torch.Tensor, of_hidden: torch.Tensor, *projection: torch.Tensor) -> State:
    admit, keep, candidate, show = (of_hidden + of_input).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return (F.linear(hidden, *projection) if projection else hidden), cell


def _gru(state: State, of_input: torch.Tensor, of_hidden: torch.Tensor) -> State:
    (input_reset, input_keep, input_new), (reset, keep, new) = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    candidate = (input_new + new * (reset + input_reset).sigmoid()).tanh()
    return [(state[0] - candidate) * (keep + input_keep).sigmoid() + candidate]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda _, of_input, of_hidden: [(of_hidden + of_input).tanh()],
    "rnn_relu": lambda _, of_input, of_hidden: [(of_hidden + of_input).relu()],
}


def _step(cell: Cell, states: int, linear: int, *operands: torch.Tensor) -> list[torch.Tensor]:
    """Takes the state, the input's terms, `linear` parameters of the hidden state's terms, and any projection."""
    state, (of_input, *weights) = operands[:states], operands[states:]
    after = cell(state, of_input, F.linear(state[0], *weights[:linear]), *weights[linear:])
    return [*after, after[0].clone()]


def _direction(cell: Cell, x: torch.Tensor, state: State, weights: State, has_biases: bool) -> list[torch.Tensor]:
    """The last state, and then the hidden states of all steps."""
    linear = 1 + has_biases
    of_inputs = F.linear(x, *weights[: 2 * linear : 2])
    recurrent = [*weights[1 : 2 * linear : 2], *weights[2 * linear :]]
    step = functools.partial(_step, cell, len(state), linear)
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *state, *weights))
    # Autocast changes the state's dtype in the first step, which a loop cannot.
    if not torch.is_autocast_enabled(x.device.type) and (DIFFERENTIATES_SCANS or not needs_gradient):
        initial = [each.clone(memory_format=torch.contiguous_format) for each in state]
        return list(scan_op(step, initial, [of_inputs], [weight.view_as(weight) for weight in recurrent]))
    hidden = []
    for of_input in of_inputs:
        *state, shown = step(*state, of_input, *recurrent)
        hidden.append(shown)
    return [*state, torch.stack(hidden)]


def run(
    op: Any,
    x: torch.Tensor,
    initial: torch.Tensor | State,
    weights: State,
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    cell, directions = _CELLS[op._opname], 1 + bidirectional
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    count = len(weights) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    torch._check(x.shape[0] > 0, lambda: "Expected sequence length to be larger than 0 in RNN")
    finals = []
    for layer in range(layers):
        x, outputs = F.dropout(x, dropout, training) if layer > 0 and dropout else x, []
        for backward in range(directions):
            k = layer * directions + backward
            own = [each[k] for each in states], weights[k * count : (k + 1) * count]
            *final, hidden = _direction(cell, x.flip(0) if backward else x, *own, has_biases)
            finals.append(final)
            outputs.append(hidden.flip(0) if backward else hidden)
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(each) for each in zip(*finals, strict=True))


def refuse_packed(*_: Any) -> NoReturn:
    """Even where the lengths are constants, since PyTorch's decomposition loses the dropout between layers."""
    raise ReadsData
