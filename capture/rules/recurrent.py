"""The fused recurrent cells that PyTorch picks on a GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .table import aten, equivalent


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
    total = total + grad * o * (1 - squashed * squashed)
    parts = [
        total * g * (i * (1 - i)),
        total * cell * (f * (1 - f)),
        total * i * (1 - g * g),
        grad * squashed * (o * (1 - o)),
    ]
    gates = torch.cat(parts, 1)
    return _like(cell, gates, total * f, gates.sum(0) if has_bias else None)
