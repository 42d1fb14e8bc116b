"""`nn.LSTM`, `nn.GRU` and `nn.RNN`: one product for a layer's inputs, then a loop over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ....ir.ops import LoopInputs
from ...control_flow.scan import Tensors, scan, unrolled
from ...internals import Op
from ...tensors.memory import current_memory
from .composites import are_plain, has_named_size

aten = torch.ops.aten
Cell = Callable[[Tensor, Tensor, Tensors], list[Tensor]]
"""From the input's and the hidden state's products, and the old state, to the new state."""


def _lstm(given: Tensor, kept: Tensor, state: Tensors) -> list[Tensor]:
    i, f, g, o = (given + kept).chunk(4, 1)
    cell = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * cell.tanh(), cell]


def _gru(given: Tensor, kept: Tensor, state: Tensors) -> list[Tensor]:
    a, b = given.chunk(3, 1), kept.chunk(3, 1)
    new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return [(state[0] - new) * (a[1] + b[1]).sigmoid() + new]


def _tanh(given: Tensor, kept: Tensor, _: Tensors) -> list[Tensor]:
    return [(given + kept).tanh()]


def _relu(given: Tensor, kept: Tensor, _: Tensors) -> list[Tensor]:
    return [(given + kept).relu()]


CELLS: dict[Op, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: _tanh,
    aten.rnn_relu.input: _relu,
}
SINGLE_CELLS: dict[Op, Cell] = {
    aten.lstm_cell.default: _lstm,
    aten.gru_cell.default: _gru,
    aten.rnn_tanh_cell.default: _tanh,
    aten.rnn_relu_cell.default: _relu,
}


def single_cell(op: Op, _: Any, x: Tensor, start: Tensor | Tensors, *weights: Any) -> Any:
    """Leaves the usual case, and any wrong shape, to the original."""
    state = [start] if isinstance(start, Tensor) else start
    if not has_named_size(x) or any(s.shape != (x.shape[0], weights[1].shape[1]) for s in state):
        return NotImplemented
    new = SINGLE_CELLS[op](F.linear(x, *weights[::2]), F.linear(state[0], *weights[1::2]), state)
    return new[0] if isinstance(start, Tensor) else tuple(new)


class Settings(NamedTuple):
    """The arguments that all of the ATen ops have after their input."""

    start: Tensor | Tensors
    weights: Tensors
    biased: bool
    depth: int
    dropout: float
    training: bool
    both_ways: bool

    @property
    def starts(self) -> Tensors:
        return [self.start] if isinstance(self.start, Tensor) else self.start

    @property
    def weights_per_cell(self) -> int:
        return len(self.weights) // (self.depth * (1 + self.both_ways))


def layers(op: Op, _: Any, x: Tensor, *arguments: Any) -> Any:
    *rest, batch_first = arguments
    x = x.transpose(0, 1) if batch_first else x
    output, *ends = run_layers(CELLS[op], x, Settings(*rest))
    return output.transpose(0, 1) if batch_first else output, *ends


def run_layers(cell: Cell, x: Tensor, settings: Settings, real: Tensor | None = None) -> Tensors:
    """The output for `x`, which is [time, batch, features], and then the last states.

    Where `real`, which is [time, batch, 1], is false, a sequence keeps its state.
    """
    if x.shape[0] == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    narrow, dtypes = _dtypes(cell, x, settings, real is not None)
    count, ends = settings.weights_per_cell, list[Tensors]()
    with torch.autocast(x.device.type, enabled=False):
        for layer in range(settings.depth):
            if layer and settings.dropout:
                x = F.dropout(x, settings.dropout, settings.training)
            outputs = []
            for reverse in (False, True)[: 1 + settings.both_ways]:
                state = [_wide(part[len(ends)]) for part in settings.starts]
                own = [w.to(narrow) for w in settings.weights[len(ends) * count :][:count]]
                *end, output = _one_direction(cell, x.to(narrow), real, state, own, reverse)
                outputs.append(output.to(dtypes[0]))
                ends.append(end)
            x = torch.cat(outputs, 2)
        parts = zip(zip(*ends, strict=True), dtypes, strict=True)
        return [x, *(torch.stack(part).to(dtype) for part, dtype in parts)]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _dtypes(
    cell: Cell, x: Tensor, settings: Settings, is_packed: bool
) -> tuple[torch.dtype, Sequence[torch.dtype]]:
    """That of the products' operands, and those that eager gives the parts of the state."""
    device, starts = x.device.type, settings.starts
    if not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        for other in (*starts, *settings.weights):
            if other.dtype != x.dtype:
                raise RuntimeError(f"an RNN's input is {x.dtype}, and its state or weight is not")
        return x.dtype, [x.dtype] * len(starts)
    narrow, projects = torch.get_autocast_dtype(device), settings.weights_per_cell % 2
    is_fused = cell is _lstm and torch.backends.mkldnn.enabled and not (projects or is_packed)
    if cell in (_tanh, _relu) or (torch.backends.cudnn.enabled if x.is_cuda else is_fused):
        return narrow, [narrow] * len(starts)
    promoted = torch.promote_types(narrow, starts[-1].dtype)
    return narrow, [narrow if projects else promoted, promoted][: len(starts)]


def _one_direction(
    cell: Cell, x: Tensor, real: Tensor | None, state: list[Tensor], weights: Tensors, reverse: bool
) -> Tensors:
    given, shared = _wide(F.linear(x, weights[0])), {"weight": weights[1]}
    if len(weights) % 2:
        shared["projection"] = weights[-1]
    if len(weights) > 3:
        # The biases are added in the loop, where their gradient is summed from the cache.
        shared |= {"input bias": _wide(weights[2]), "hidden bias": _wide(weights[3])}
    inputs = LoopInputs(state, [given] if real is None else [given, real], [*shared.values()])
    step = functools.partial(_step, cell, [*shared])
    if all(map(_is_ordinary, inputs.joined())):
        return scan(current_memory(), step, inputs, reverse, is_closed=True)
    return unrolled(step, inputs, reverse)


def _is_ordinary(x: Tensor) -> bool:
    """A loop has only a backward rule, and `torch.func` and forward mode need others."""
    return are_plain(x) and forward_ad.unpack_dual(x).tangent is None


def _step(
    cell: Cell, names: Sequence[str], state: Tensors, rows: Tensors, tensors: Tensors
) -> Tensors:
    def times(x: Tensor, weight: Tensor) -> Tensor:
        return _wide(F.linear(x.to(weight.dtype), weight))

    shared, (given, *real) = dict(zip(names, tensors, strict=True)), rows
    kept = times(state[0], shared["weight"])
    if "input bias" in shared:
        given, kept = given + shared["input bias"], kept + shared["hidden bias"]
    new = cell(given, kept, state)
    if "projection" in shared:
        new[0] = times(new[0], shared["projection"])
    if real:
        new = [torch.where(real[0], *pair) for pair in zip(new, state, strict=True)]
    return [*new, new[0]]
