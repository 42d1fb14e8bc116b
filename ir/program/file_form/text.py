"""JSON from elsewhere, within limits, and the plain Python values that it holds."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

MAX_TEXT_BYTES = 32 << 20
MAX_DEPTH = 100
MAX_CONTAINERS = 4_000_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class MalformedError(ValueError):
    """Says what is wrong, as a clause. Whoever reads the file adds its name."""


class NewerError(MalformedError):
    """The file is whole, but needs a later release."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedError(problem)


def dump(data: Any) -> bytes:
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()


def parse(text: bytes) -> Any:
    """The limits are checked first, since parsing is what would take the time and the memory."""
    expect(len(text) <= MAX_TEXT_BYTES, f"its text is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    steps = np.frombuffer(_STRING.sub(b"", text).translate(_STEPS, _NOT_BRACKETS), np.int8)
    expect(len(steps) <= 2 * MAX_CONTAINERS, f"it is over the limit of {MAX_CONTAINERS} lists")
    depth = steps.cumsum(dtype=np.int32).max(initial=0)
    expect(depth <= MAX_DEPTH, f"it is nested deeper than the limit of {MAX_DEPTH}")
    return json.loads(text.decode())


def item(table: Sequence[T], index: Any) -> T:
    expect(type(index) is int and 0 <= index < len(table), "an index is out of range")
    return table[index]


def label(text: Any) -> str:
    """Text that is safe to print, and to put in a comment of generated code."""
    expect(isinstance(text, str) and text.isprintable(), "a name is not printable text")
    return text


def is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, complex, str)


def encode_plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(encode_plain, value))
    if isinstance(value, list):
        return {"list": list(map(encode_plain, value))}
    if isinstance(value, complex):
        return {"complex": [encode_plain(value.real), encode_plain(value.imag)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value


def decode_plain(data: Any) -> Any:
    match data:
        case None | int() | float() | str():
            return data
        case list():
            return tuple(map(decode_plain, data))
        case {"list": list(items)}:
            return list(map(decode_plain, items))
        case {"complex": [real, imag]}:
            return complex(float(decode_plain(real)), float(decode_plain(imag)))
        case {"float": "inf" | "-inf" | "nan" as spelled}:
            return float(spelled)
    raise MalformedError("a value is of no known kind")
