"""What a client and a server send each other: JSON and the bytes of arrays, and never code.

A message is the length of all the rest (8 bytes), the length of the header (4 bytes), the header,
and the arrays whose types the header lists. It travels in pieces, one WebSocket message each.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.graph import Graph
from ....ir.program.file_form.graphs import MAX_RANK, Decoder, Encoder, encode_source
from ....ir.program.file_form.text import MAX_TEXT_BYTES, dump, expect, parse
from ....ir.sizes import is_symbolic
from ....ir.types import DTYPES, UINT8, Array, TensorType
from ....ir.verifier import verify
from ...arrays import aligned_empty, bytes_of

PATH = "/wholestep/1"
"""The WebSocket's resource. Its number is the version of this protocol."""
PIECE_BYTES = 1 << 18
HEARTBEAT_SECONDS = 0.25
"""How often a server gives a sign of life while it owes a reply."""
LENGTH = struct.Struct("<Q")
_HEADER_LENGTH = struct.Struct("<I")
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # `dtype.name` is slow.


class Message(NamedTuple):
    header: dict[str, Any]
    arrays: Sequence[Array] = ()


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def dense_bytes(array: Array) -> memoryview:
    return bytes_of(np.ascontiguousarray(array))


def pieces(message: Message) -> Iterator[bytearray]:
    """Small arrays share a piece. One with gaps is copied only when its turn comes."""
    header, arrays = message
    text = dump({**header, "arrays": [[_DTYPE_NAMES[x.dtype], *x.shape] for x in arrays]})
    length = _HEADER_LENGTH.size + len(text) + sum(x.nbytes for x in arrays)
    piece = bytearray(LENGTH.pack(length) + _HEADER_LENGTH.pack(len(text)))
    for array in (np.frombuffer(text, UINT8), *arrays):
        rest = dense_bytes(array)
        while len(rest) > (room := PIECE_BYTES - len(piece)):
            piece += rest[:room]
            yield piece
            piece, rest = bytearray(), rest[room:]
        piece += rest
    yield piece


def read(fill: Callable[[memoryview], object]) -> Message:
    """`fill` reads exactly as many bytes as it is given room for, or raises ConnectionError.

    A message that is malformed or too large is still read to its end, so that the next can be.
    """
    left = LENGTH.size

    def take(room: memoryview) -> memoryview:
        nonlocal left
        expect(len(room) <= left, "it is cut short")
        fill(room)
        left -= len(room)
        return room

    def take_bytes(count: int) -> memoryview:
        return take(memoryview(bytearray(count)))

    (left,) = LENGTH.unpack(take_bytes(LENGTH.size))
    try:
        (size,) = _HEADER_LENGTH.unpack(take_bytes(_HEADER_LENGTH.size))
        expect(size <= min(left, MAX_TEXT_BYTES), "its header is too long")
        header = parse(take_bytes(size).tobytes())
        types = list(map(_decode_type, header.pop("arrays")))
        expect(sum(x.nbytes for x in types) == left, "its length is not that of its arrays")
        arrays = list(map(aligned_empty, types))
    except ConnectionError:
        raise
    except Exception:
        while left:
            take_bytes(min(left, PIECE_BYTES))
        raise
    for array in arrays:
        take(bytes_of(array))
    return Message(header, arrays)


def _decode_type(data: list[Any]) -> TensorType:
    name, *shape = data
    expect(name in DTYPES, "an element type is unknown")
    is_whole = all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    expect(is_whole and len(shape) <= MAX_RANK, "a shape is malformed")
    return TensorType(DTYPES[name], tuple(shape))


def encode_graph(graph: Graph) -> list[Array]:
    """The graph as a `.wstep` file holds it: its text, and its constants."""
    encoder = Encoder()
    described = encoder.graph(graph)
    sources = list(map(encode_source, encoder.sources))
    text = dump({"graph": described, "types": encoder.types, "sources": sources})
    return [np.frombuffer(data, UINT8) for data in (text, b"".join(encoder.constants))]


def decode_graph(text: Array, constants: Array) -> Graph:
    """A verified graph. The file form has no way to hold a custom op or a host call."""
    data = parse(text.tobytes())
    decoder = Decoder(data["types"], data["sources"], constants.tobytes())
    is_static = not any(is_symbolic(decoder.type(i).shape) for i in range(len(data["types"])))
    expect(is_static, "its graph has a named size")
    graph = decoder.graph(data["graph"])
    verify(graph)
    return graph
