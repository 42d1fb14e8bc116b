"""Tensors in the safetensors format, one at a time.

The `safetensors` package reads and writes only whole files. Here the format is one section of a
file, and a tensor goes straight into the memory that it stays in.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from ...ir.program.file_form.graphs import require_valid_elements, require_within_limits
from ...ir.program.file_form.text import MAX_TEXT_BYTES, dump, expect, parse
from ...ir.types import DTYPES, Array, TensorType, is_complex, real_dtype, short_name
from ..arrays import aligned_empty, bytes_of

_LENGTH = struct.Struct("<Q")
_DTYPES = {short_name(dtype).upper(): dtype for dtype in DTYPES.values()}


class Stream(Protocol):
    remaining: int

    def read(self, size: int) -> bytes: ...

    def read_into(self, memory: memoryview) -> None: ...


def as_stored(type: TensorType) -> TensorType:
    """The type in the file. Complex numbers are pairs of floats, which every reader knows."""
    return TensorType(real_dtype(type.dtype), (*type.shape, 2)) if is_complex(type.dtype) else type


def serialized(
    types: Mapping[str, TensorType], contents: Callable[[str], Array]
) -> tuple[int, Iterator[bytes | memoryview]]:
    """The length in bytes, and the pieces. The widest types come first, so that all are aligned."""
    names = sorted(types, key=lambda name: -as_stored(types[name]).dtype.itemsize)
    table, end = {}, 0
    for name in names:
        (dtype, shape), start, end = as_stored(types[name]), end, end + types[name].nbytes
        table[name] = {
            "dtype": short_name(dtype).upper(),
            "shape": shape,
            "data_offsets": [start, end],
        }
    header = dump(table)
    header += b" " * (-len(header) % 8)

    def pieces() -> Iterator[bytes | memoryview]:
        yield _LENGTH.pack(len(header)) + header
        for name in names:
            yield bytes_of(np.ascontiguousarray(contents(name)))

    return _LENGTH.size + len(header) + end, pieces()


def read_types(stream: Stream) -> dict[str, TensorType]:
    """The tensors' types in the order of their data, which must fill the rest of the stream."""
    (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
    expect(length <= MAX_TEXT_BYTES, "its table of tensors is damaged, or over the limit")
    table: dict[str, Any] = parse(stream.read(length))
    table.pop("__metadata__", None)
    types, end = {}, 0
    for name, entry in sorted(table.items(), key=lambda pair: pair[1]["data_offsets"]):
        expect(entry["dtype"] in _DTYPES, f"the tensor {name!r:.80} has an unknown element type")
        types[name] = TensorType(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
        require_within_limits(types[name])
        start, end = end, end + types[name].nbytes
        expect(entry["data_offsets"] == [start, end], "its tensors overlap or leave gaps")
    expect(end == stream.remaining, "its tensors do not have the length that their table gives")
    return types


def read_tensor(stream: Stream, type: TensorType) -> Array:
    array = aligned_empty(type)
    stream.read_into(bytes_of(array))
    require_valid_elements(array)
    return array
