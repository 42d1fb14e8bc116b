"""Indexing by a counter, as in `rates[step]` or `alphas[t]`, with no capture for each value."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir import ops
from ...ir.program.origins import is_a
from ..binding.trees import is_number
from ..scalars.numbers import Number
from ..tensors.memory import current_memory
from .containers import Containers
from .lookalikes import is_python_state, value_number

_MAX_ENTRIES = 1 << 17
"""Each call compares the whole table."""


def counter_in(index: Any) -> Number | None:
    number = value_number(index)
    return number if number is not None and number.is_int() and is_python_state(number) else None


def table_entry(containers: Containers, table: Any, index: Number) -> Any:
    """The entry as a symbolic number. None unless the table has only numbers, all of one class."""
    is_array = type(table) is np.ndarray and table.ndim == 1
    if not (is_array or type(table) in (list, tuple)) or len(table) > _MAX_ENTRIES:
        return None
    if is_array and table.dtype not in (np.float64, np.int64):
        return None
    entries = containers.expose(table, deep=False)
    if not is_array and (len({*map(type, entries)}) != 1 or not all(map(is_number, entries))):
        return None
    count, position = len(entries), index.value
    if not index.recorder.expect(ops.in_range(position, -count, count), "an index is out of range"):
        return None
    position = ops.select(position < 0, position + count, position)
    entry = index.like(ops.gather(ops.constant(np.array(entries)), [position], [0]))
    entry.is_numpy = is_a(entries[0], np.generic)
    return entry.symbolic()


def as_position(index: Number) -> Tensor:
    """A 0-d tensor by which PyTorch's indexing takes a view whose place each call finds anew."""
    position = torch.full((), index.symbolic(), dtype=torch.int64, device="cpu")
    index.recorder.host_values.left_to_graph.add(current_memory().read(position))
    return position
