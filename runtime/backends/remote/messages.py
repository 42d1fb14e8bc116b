"""What a client and a server send each other: JSON and the bytes of arrays, and never code.

A message is the length of all the rest (8 bytes), the length of the header (4 bytes), the header,
and the arrays whose types the header lists. It travels in pieces, one WebSocket message each.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.graph import Graph, Role
from ....ir.program.file_form.graphs import MAX_RANK, Decoder, Encoder, encode_source
from ....ir.program.file_form.text import MAX_TEXT_BYTES, dump, expect, parse
from ....ir.sizes import is_symbolic
from ....ir.types import DTYPES, UINT8, Array, TensorType, is_float
from ....ir.verifier import verify
from ...arrays import aligned_empty, bytes_of

PATH = "/wholestep/1"
"""The WebSocket's resource. Its number is the version of this protocol."""
PIECE_BYTES = 1 << 18
HEARTBEAT_SECONDS = 0.25
"""How often a server gives a sign of life while it owes a reply."""
LENGTH = struct.Struct("<Q")
_HEADER_LENGTH = struct.Struct("<I")
_MAX_CACHED_HEADER_BYTES = 1 << 17


class Message(NamedTuple):
    header: Mapping[str, Any]
    arrays: Sequence[Array] = ()
    head: bytes = b""
    """What `head_of` gives for these, if the sender has kept it from an earlier message."""


def type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def dense_bytes(array: Array) -> memoryview:
    return bytes_of(np.ascontiguousarray(array))


def head_of(header: Mapping[str, Any], types: Sequence[TensorType]) -> bytes:
    """All of a message that comes before its arrays."""
    text = dump({**header, "arrays": [[x.dtype.name, *x.shape] for x in types]})
    expect(len(text) <= MAX_TEXT_BYTES, "its header is too long")
    length = _HEADER_LENGTH.size + len(text) + sum(x.nbytes for x in types)
    return LENGTH.pack(length) + _HEADER_LENGTH.pack(len(text)) + text


def pieces(message: Message) -> Iterator[bytes | bytearray]:
    """Small arrays share a piece. One with gaps is copied only when its turn comes."""
    header, arrays, head = message
    head = head or head_of(header, [*map(type_of, arrays)])
    if LENGTH.size + LENGTH.unpack_from(head)[0] <= PIECE_BYTES:
        yield b"".join([head, *map(np.ndarray.tobytes, arrays)])
        return
    piece = bytearray()
    for array in (np.frombuffer(head, UINT8), *arrays):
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

    def take_array(type: TensorType) -> Array:
        take(bytes_of(array := aligned_empty(type)))
        return array

    (left,) = LENGTH.unpack(take_bytes(LENGTH.size))
    try:
        (size,) = _HEADER_LENGTH.unpack(take_bytes(_HEADER_LENGTH.size))
        expect(size <= min(left, MAX_TEXT_BYTES), "its header is too long")
        decode = _decode_repeated if size <= _MAX_CACHED_HEADER_BYTES else _decode_header
        header, types, sizes = decode(take_bytes(size).tobytes())
        expect(sum(sizes) == left, "its length is not that of its arrays")
        arrays = [
            np.ndarray(type.shape, type.dtype, take_bytes(size))
            if size < PIECE_BYTES
            else take_array(type)
            for type, size in zip(types, sizes, strict=True)
        ]
    except ConnectionError:
        raise
    except Exception:
        while left:
            take_bytes(min(left, PIECE_BYTES))
        raise
    return Message(header, arrays)


def _decode_header(text: bytes) -> tuple[Mapping[str, Any], Sequence[TensorType], Sequence[int]]:
    header = parse(text)
    types = list(map(_decode_type, header.pop("arrays")))
    return header, types, [x.nbytes for x in types]


# A call has the same header each time. Parsing it again would be much of what a call costs.
_decode_repeated = functools.lru_cache(maxsize=64)(_decode_header)


def _decode_type(data: list[Any]) -> TensorType:
    name, *shape = data
    expect(name in DTYPES, "an element type is unknown")
    is_whole = all(type(size) is int and 0 <= size < 1 << 63 for size in shape)
    expect(is_whole and len(shape) <= MAX_RANK, "a shape is malformed")
    return TensorType(DTYPES[name], tuple(shape))


def number_format(graph: Graph) -> struct.Struct:
    """A call's numbers travel as the bytes of its last array."""
    codes = ("d" if is_float(x.dtype) else "q" for x in graph.inputs_of(Role.NUMBER))
    return struct.Struct("<" + "".join(codes))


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
