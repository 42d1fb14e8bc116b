"""The fused LSTM layer that `nn.LSTM` picks on a CPU. The other recurrent layers need no rule."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...ir import ops
from ...ir.errors import DataDependentShapeError
from ...ir.types import TensorType
from ...ir.value import Value
from ..frames import user_source
from .operands import wide
from .table import aten, equivalent, rule


class _Step(NamedTuple):
    time: int
    old_hidden: Value
    old_cell: Value
    input_gate: Value
    forget_gate: Value
    candidate: Value
    output_gate: Value
    cell: Value
    hidden: Value


def _at(sequence: Value, time: int) -> Value:
    return ops.reshape(ops.narrow(sequence, 0, time, 1), sequence.shape[1:])


def _state(x: Value) -> Value:
    return ops.reshape(wide(x), x.shape[-2:])


def _unrolled(
    x: Value, weights: tuple[Value, ...], hidden: Value, cell: Value, reverse: bool, biased: bool
) -> list[_Step]:
    """The steps in the order in which they run."""
    input_weight, hidden_weight, input_bias, hidden_bias = map(wide, weights)
    hidden, cell = _state(hidden), _state(cell)
    projected = ops.dot(wide(x), input_weight, ([2], [1]))
    if biased:
        projected = projected + (input_bias + hidden_bias)
    steps, width = [], hidden.shape[1]
    for time in range(x.shape[0])[:: -1 if reverse else 1]:
        gates = _at(projected, time) + ops.matmul(hidden, hidden_weight, transpose_b=True)
        i, f, g, o = (ops.narrow(gates, 1, part * width, width) for part in range(4))
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        new_cell = f * cell + i * g
        steps.append(_Step(time, hidden, cell, i, f, g, o, new_cell, o * ops.tanh(new_cell)))
        hidden, cell = steps[-1].hidden, new_cell
    return steps


def _in_time_order(values: list[Value], reverse: bool) -> Value:
    return ops.stack(values[::-1] if reverse else values, 0)


@rule(aten.mkldnn_rnn_layer)
def lstm_layer(out: list[TensorType], x: Value, *arguments: Any) -> tuple[Value, ...]:
    hidden, cell, reverse, _, _, _, _, biased = arguments[4:12]
    steps = _unrolled(x, arguments[:4], hidden, cell, reverse, biased)
    output = _in_time_order([step.hidden for step in steps], reverse)
    return output, steps[-1].hidden, steps[-1].cell, ops.full_like(out[3], 0)


@rule(aten.mkldnn_rnn_layer_backward)
def lstm_layer_backward(out: list[TensorType], x: Value, *arguments: Any) -> tuple[Value, ...]:
    weights, (hidden, cell) = arguments[:4], arguments[4:6]
    output_grad, hidden_grad, cell_grad, reverse, _, _, _, biased = arguments[9:17]
    # The same ops as in the forward pass, which common-subexpression elimination then merges.
    steps = _unrolled(x, weights, hidden, cell, reverse, biased)
    hidden_grad, cell_grad = (
        ops.full_like(steps[0].cell, 0) if grad is None else _state(grad)
        for grad in (hidden_grad, cell_grad)
    )
    gate_grads = []
    for time, _, old_cell, i, f, g, o, new_cell, _ in reversed(steps):
        if output_grad is not None:
            hidden_grad = hidden_grad + wide(_at(output_grad, time))
        squashed = ops.tanh(new_cell)
        cell_grad = cell_grad + hidden_grad * o * (1 - squashed * squashed)
        parts = [
            cell_grad * g * (i * (1 - i)),
            cell_grad * old_cell * (f * (1 - f)),
            cell_grad * i * (1 - g * g),
            hidden_grad * squashed * (o * (1 - o)),
        ]
        gate_grads.append(ops.concat(parts, 1))
        hidden_grad, cell_grad = ops.matmul(gate_grads[-1], wide(weights[1])), cell_grad * f
    gates = _in_time_order(gate_grads[::-1], reverse)
    old_hidden = _in_time_order([step.old_hidden for step in steps], reverse)
    biases = [
        ops.reduce_sum(gates, (0, 1)) if biased else ops.full_like(described, 0)
        for described in out[3:5]
    ]
    return (
        ops.dot(gates, wide(weights[0]), ([2], [0])),
        ops.dot(gates, wide(x), ([0, 1], [0, 1])),
        ops.dot(gates, old_hidden, ([0, 1], [0, 1])),
        *biases,
        hidden_grad,
        cell_grad,
    )


@equivalent(aten._pack_padded_sequence)
def pack_padded_sequence(*_: Any) -> None:
    raise DataDependentShapeError(
        "the shape of a packed sequence depends on its lengths, and a graph's shapes are fixed. "
        "Run the layer on the padded batch, and mask or gather its outputs by the lengths.",
        user_source(),
    )
