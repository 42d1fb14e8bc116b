"""Packed sequences. A recurrent layer runs on the padded batch, where ended sequences stand still.

Where the lengths are data, the packed rows are `x[mask]`, held at full length beside their mask.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ....ir.errors import DataDependentShapeError
from ...context import current
from ...frames import user_source
from ...rules.operands import require_at_run_time
from ...tensors.memory import current_memory
from . import recurrent
from .masked_selection import Selection

_CELLS = {getattr(torch, op.overloadpacket.__name__): x for op, x in recurrent.CELLS.items()}


class BatchSizes(Selection):
    """A packed sequence's `batch_sizes`, which knows the size of the whole batch."""

    is_real: Tensor
    """[time, batch]: where a sequence has not ended."""
    is_for_layer = False
    """A layer uses the first entry only as a size. As a tensor, that would fix a named batch."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS:
            data, sizes, *settings = args
            real = sizes.is_real.to(data.device)
            padded, given = _padded(data, real), recurrent.Settings(*settings)
            output, *ends = recurrent.run_layers(_CELLS[func], padded, given, real.unsqueeze(2))
            return _packed_like(data, output, real), *ends
        if func is Tensor.__getitem__ and type(args[1]) is int and args[1] == 0:
            batch = args[0].is_real.shape[1]
            if args[0].is_for_layer:
                return batch
            return torch.full((), batch, dtype=torch.int64, device="cpu")
        return super().__torch_function__(func, types, args, kwargs)


def _refusal(what: str, remedy: str) -> DataDependentShapeError:
    return DataDependentShapeError(
        f"{what} depends on its lengths, and a graph's shapes are fixed. {remedy}", user_source()
    )


def _held_rows_refusal() -> DataDependentShapeError:
    return _refusal(
        "the shape of a packed sequence",
        "Pass it to a recurrent layer and then to pad_packed_sequence, and use that padded batch.",
    )


def _batch_sizes(real: Tensor) -> BatchSizes:
    counts = real.sum(1)
    sizes = BatchSizes.of(counts, counts > 0, _held_rows_refusal())
    sizes.is_real = real
    return sizes


def pack(_: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.ndim != 1 or not lengths.is_cpu or lengths.dtype != torch.int64:
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor")
    if 0 in x.shape:
        raise RuntimeError("Cannot pack empty tensors.")
    if lengths.shape[0] != x.shape[1]:
        raise RuntimeError(f"Expected `len(lengths)` to be equal to batch_size={x.shape[1]}")
    require_at_run_time(
        (lengths > 0) & (lengths <= x.shape[0]),
        "the length of a packed sequence has to be from 1 to that of the padded batch",
    )
    require_at_run_time(
        lengths >= torch.nn.functional.pad(lengths, (-1, 1)),
        "`lengths` must be sorted in decreasing order when `enforce_sorted` is True",
    )
    real = torch.arange(x.shape[0], device="cpu").unsqueeze(1) < lengths
    if (known := current_memory().constant(real)) is not None:
        counts = known.sum(1)
        return x[real], torch.tensor(counts[counts > 0].tolist(), device="cpu")
    rows = x.flatten(0, 1).clone()
    return Selection.of(rows, real.flatten().to(x.device), _held_rows_refusal()), _batch_sizes(real)


def _padded(data: Tensor, real: Tensor, fill: float = 0) -> Tensor:
    if isinstance(data, Selection):
        data.require_same_mask(real.flatten())
        rows = data.rows
    else:
        rows = data[(real.flatten().cumsum(0) - 1).clamp(0, data.shape[0] - 1)]
    rows = rows.unflatten(0, real.shape)
    return torch.where(real[(..., *[None] * (rows.ndim - 2))], rows, rows.new_full((), fill))


def _packed_like(data: Tensor, padded: Tensor, real: Tensor) -> Tensor:
    if isinstance(data, Selection):
        return Selection.of(padded.flatten(0, 1), data.mask, data.refusal)
    # Each real position goes to its row's slot, and all others to one spare slot.
    flat = real.flatten()
    slots = torch.where(flat, flat.cumsum(0) - 1, data.shape[0]).clamp(max=data.shape[0])
    places = slots.new_zeros(data.shape[0] + 1).scatter(
        0, slots, torch.arange(flat.shape[0]).to(slots)
    )
    return padded.flatten(0, 1)[places[:-1]]


def _as_int(number: Tensor, refusal: DataDependentShapeError, likely: int = 1) -> int:
    """A positive number that may be data. Then it is found by branches, which each call checks."""
    if (known := current_memory().constant(number)) is not None:
        return int(known)
    if not current().may_branch_on_data:
        raise refusal
    if number == likely:
        return likely
    low, high = 0, 1
    while number > high:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if number > middle else (low, middle)
    return high


def _real(sequence: PackedSequence, batch: int | None = None) -> Tensor:
    sizes = sequence.batch_sizes
    if isinstance(sizes, BatchSizes):
        return sizes.is_real
    if sequence.sorted_indices is not None:
        batch = sequence.sorted_indices.shape[0]
    if batch is None:
        remedy = "Pack it inside the step, or with enforce_sorted=False."
        batch = _as_int(sizes[0], _refusal("the batch size of a packed sequence", remedy))
    fits = (sizes[0] == batch) & (sizes.sum() == sequence.data.shape[0])
    require_at_run_time(fits, "a packed sequence's batch_sizes do not fit its rows or its state")
    return torch.arange(batch, device="cpu") < sizes.unsqueeze(1)


def forward(original: Any, layer: Any, input: Any, hx: Any = None) -> Any:
    if not isinstance(input, PackedSequence):
        return original(layer, input, hx)
    state = hx[0] if isinstance(hx, tuple | list) else hx
    sizes = _batch_sizes(_real(input, None if state is None else state.shape[1]))
    sizes.is_for_layer = True
    output, state = original(layer, PackedSequence(input.data, sizes, *input[2:]), hx)
    return PackedSequence(output.data, *input[1:]), state


def pad(
    _: Any,
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    real, order = _real(sequence), sequence.unsorted_indices
    padded, lengths = (
        _padded(sequence.data, real.to(sequence.data.device), padding_value),
        real.sum(0),
    )
    if total_length is not None:
        message = "Expected total_length to be at least the length of the longest sequence in input"
        require_at_run_time(lengths <= total_length, message)
    elif isinstance(sequence.batch_sizes, BatchSizes):
        refusal = _refusal("the shape of an unpacked sequence", "Pass total_length.")
        total_length = _as_int(lengths[0], refusal, real.shape[0])
    if total_length is not None:
        amounts = (0, 0) * (padded.ndim - 1) + (0, total_length - real.shape[0])
        padded = torch.nn.functional.pad(padded, amounts, value=padding_value)
    padded = padded.transpose(0, 1) if batch_first else padded
    if order is None:
        return padded, lengths
    return padded.index_select(int(not batch_first), order), lengths[order.cpu()]
