"""The fused LSTM layer that PyTorch picks on a CPU, and the fused cells that it picks on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import DataDependentShapeError
from ...ir.types import TensorType
from ...ir.value import Value
from ..frames import user_source
from .table import aten, equivalent, rule

T = TypeVar("T", Value, Tensor)


class _Step(NamedTuple):
    time: int
    old_hidden: Value
    old_cell: Value
    gates: tuple[Value, ...]
    cell: Value
    hidden: Value


def _state(x: Value) -> Value:
    return ops.reshape(ops.widen(x), x.shape[-2:])


def _unrolled(
    x: Value, weights: tuple[Value, ...], hidden: Value, cell: Value, reverse: bool, biased: bool
) -> list[_Step]:
    """The steps in the order in which they run."""
    input_weight, hidden_weight, input_bias, hidden_bias = map(ops.widen, weights)
    hidden, cell = _state(hidden), _state(cell)
    projected = ops.dot(ops.widen(x), input_weight, ([2], [1]))
    if biased:
        projected = projected + (input_bias + hidden_bias)
    steps, width = [], hidden.shape[1]
    for time in range(x.shape[0])[:: -1 if reverse else 1]:
        gates = ops.slice_at(projected, 0, time)
        gates = gates + ops.matmul(hidden, hidden_weight, transpose_b=True)
        i, f, g, o = (ops.narrow(gates, 1, part * width, width) for part in range(4))
        i, f, g, o = ops.sigmoid(i), ops.sigmoid(f), ops.tanh(g), ops.sigmoid(o)
        new_cell = f * cell + i * g
        steps.append(_Step(time, hidden, cell, (i, f, g, o), new_cell, o * ops.tanh(new_cell)))
        hidden, cell = steps[-1].hidden, new_cell
    return steps


def _lstm_grads(
    gates: Sequence[T], old_cell: T, squashed: T, hidden_grad: T, cell_grad: T
) -> tuple[list[T], T]:
    """The gradient of each gate's input, and of the new cell, whose tanh is `squashed`."""
    i, f, g, o = gates
    cell_grad = cell_grad + hidden_grad * o * (1 - squashed * squashed)
    parts = [
        cell_grad * g * (i * (1 - i)),
        cell_grad * old_cell * (f * (1 - f)),
        cell_grad * i * (1 - g * g),
        hidden_grad * squashed * (o * (1 - o)),
    ]
    return parts, cell_grad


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
    for time, _, old_cell, (i, f, g, o), new_cell, _ in reversed(steps):
        if output_grad is not None:
            hidden_grad = hidden_grad + ops.widen(ops.slice_at(output_grad, 0, time))
        squashed = ops.tanh(new_cell)
        parts, cell_grad = _lstm_grads((i, f, g, o), old_cell, squashed, hidden_grad, cell_grad)
        gate_grads.append(ops.concat(parts, 1))
        hidden_grad, cell_grad = ops.matmul(gate_grads[-1], ops.widen(weights[1])), cell_grad * f
    gates = _in_time_order(gate_grads[::-1], reverse)
    old_hidden = _in_time_order([step.old_hidden for step in steps], reverse)
    biases = [
        ops.reduce_sum(gates, (0, 1)) if biased else ops.full_like(described, 0)
        for described in out[3:5]
    ]
    return (
        ops.dot(gates, ops.widen(weights[0]), ([2], [0])),
        ops.dot(gates, ops.widen(x), ([0, 1], [0, 1])),
        ops.dot(gates, old_hidden, ([0, 1], [0, 1])),
        *biases,
        hidden_grad,
        cell_grad,
    )


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return _wide(gates) if bias is None else _wide(gates) + bias


def _like(example: Tensor, *results: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.to(example.dtype) for x in results)


@equivalent(aten._thnn_fused_gru_cell)
def gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    """The second result is a workspace, which only the backward op reads."""
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    workspace = torch.cat([reset, keep, new, _wide(hidden), hidden_new], 1)
    return _like(hidden, new + keep * (hidden - new), workspace)


@equivalent(aten._thnn_fused_gru_cell_backward)
def gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, keep, new, hidden, hidden_new = _wide(workspace).chunk(5, 1)
    new_grad = grad * (1 - keep) * (1 - new * new)
    reset_grad = new_grad * hidden_new * (reset * (1 - reset))
    keep_grad = grad * (hidden - new) * (keep * (1 - keep))
    gates = [torch.cat([reset_grad, keep_grad, last], 1) for last in (new_grad, new_grad * reset)]
    return _like(grad, *gates, grad * keep, *(x.sum(0) if has_bias else None for x in gates))


@equivalent(aten._thnn_fused_lstm_cell)
def lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return _like(cell, o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1))


@equivalent(aten._thnn_fused_lstm_cell_backward_impl)
def lstm_cell_backward(
    hidden_grad: Tensor | None,
    cell_grad: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> Any:
    i, f, g, o = _wide(workspace).chunk(4, 1)
    squashed = _wide(new_cell).tanh()
    grad, total = (torch.zeros_like(i) if x is None else x for x in (hidden_grad, cell_grad))
    parts, total = _lstm_grads((i, f, g, o), cell, squashed, grad, total)
    gates = torch.cat(parts, 1)
    return _like(cell, gates, total * f, gates.sum(0) if has_bias else None)


@equivalent(aten._pack_padded_sequence)
def pack_padded_sequence(*_: Any) -> None:
    raise DataDependentShapeError(
        "the shape of a packed sequence depends on its lengths, and a graph's shapes are fixed. "
        "Run the layer on the padded batch, and mask or gather its outputs by the lengths.",
        user_source(),
    )
