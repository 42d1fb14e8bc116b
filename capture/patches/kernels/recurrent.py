"""Recurrent layers without cuDNN, and unrolled over time where the batch size is named."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....ir.temporary import temporarily
from ...internals import Op
from .composites import has_named_size

aten = torch.ops.aten
Cell = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]
"""From the input's and the hidden state's products, and the old state, to the new state."""


def _lstm(given: Tensor, kept: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    i, f, g, o = (given + kept).chunk(4, 1)
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, kept: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    a, b = given.chunk(3, 1), kept.chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return [(state[0] - new) * (a[1] + b[1]).sigmoid() + new]


CELLS: dict[Op, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: lambda given, kept, _: [(given + kept).tanh()],
    aten.rnn_relu.input: lambda given, kept, _: [(given + kept).relu()],
}


def _one_direction(
    cell: Cell, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], biased: bool, step: int
) -> tuple[Tensor, list[Tensor]]:
    input_bias, hidden_bias = weights[2:4] if biased else (None, None)
    outputs = []
    for given in F.linear(x, weights[0], input_bias).unbind(0)[::step]:
        state = cell(given, F.linear(state[0], weights[1], hidden_bias), state)
        if len(weights) % 2:  # An LSTM's projection.
            state[0] = F.linear(state[0], weights[-1])
        outputs.append(state[0])
    return torch.stack(outputs[::step]), state


def layers(op: Op, original: Any, x: Tensor, *arguments: Any) -> Any:
    start, weights, biased, depth, dropout, training, both_ways, batch_first = arguments
    starts = [start] if isinstance(start, Tensor) else start
    if not has_named_size(x, *starts):
        return _without_cudnn(original, x, *arguments)
    x, steps = x.transpose(0, 1) if batch_first else x, (1, -1) if both_ways else (1,)
    count, ends = len(weights) // (depth * len(steps)), list[list[Tensor]]()
    for layer in range(depth):
        x, outputs = F.dropout(x, dropout, training) if layer and dropout else x, []
        for step in steps:
            index = len(ends)
            state, own = [part[index] for part in starts], weights[index * count :][:count]
            output, state = _one_direction(CELLS[op], x, state, own, biased, step)
            outputs.append(output)
            ends.append(state)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*ends, strict=True))


def _without_cudnn(original: Any, input: Tensor, *arguments: Any) -> Any:
    """cuDNN's path reads the addresses of the weights, which captured tensors do not have."""
    if not input.is_cuda or not torch.backends.cudnn.enabled:
        return NotImplemented
    with temporarily(torch.backends.cudnn, "enabled", False):
        return original(input, *arguments)
