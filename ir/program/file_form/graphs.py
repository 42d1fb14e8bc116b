"""Graphs as JSON. Types and source lines go in tables, and constants in one run of bytes."""

from __future__ import annotations

import math
import os
import re
from typing import Any

import numpy as np

from ... import ops, sizes
from ...errors import UnsupportedOpError
from ...graph import Check, Graph, Input, Role
from ...registry import OPS
from ...source import Source
from ...types import BOOL, DTYPES, Array, TensorType
from ...value import Value
from .text import MalformedError, NewerError, decode_plain, encode_plain, expect, item, label

MAX_RANK = 32
MAX_TENSOR_BYTES = 1 << 40
# An attribute may be spelled into generated code, so it is a word and nothing else.
_WORD = re.compile(r"\w{0,64}", re.ASCII)
_NEVER_STORED = ("input", "foreign", "host_call")


class _StoredSource(Source):
    @property
    def code(self) -> str:
        """No text: a file of that name on this machine need not be the one that was traced."""
        return ""


def encode_source(source: Source) -> list[Any]:
    """Leaves out the file's folder, which is private and means nothing on another machine."""
    return [os.path.basename(source.file), *source[1:]]


def decode_source(data: Any) -> Source:
    match data:
        case [file, int(line), bool(backward), module, op] if "/" not in label(file):
            return _StoredSource(file, line, backward, label(module), label(op))
    raise MalformedError("a source line is malformed")


def require_within_limits(type: TensorType) -> None:
    shape = list(map(sizes.example_of, type.shape))
    expect(len(shape) <= MAX_RANK, f"a tensor is over the limit of {MAX_RANK} axes")
    expect(all(n.__class__ is int and n >= 0 for n in shape), "a size is not a whole number")
    nbytes = math.prod(max(n, 1) for n in shape) * type.dtype.itemsize
    expect(nbytes <= MAX_TENSOR_BYTES, "a tensor is over the limit of 1 TiB")


class Encoder:
    def __init__(self) -> None:
        self._types: dict[tuple[str, str], int] = {}
        self.types: list[Any] = []
        self.sources: dict[Source, int] = {}
        self.constants: list[bytes] = []

    def type(self, type: TensorType) -> int:
        index = self._types.setdefault((type.dtype.name, str(type)), len(self.types))
        if index == len(self.types):
            self.types.append([type.dtype.name, *map(self._attr, type.shape)])
        return index

    def _source(self, source: Source | None) -> int | None:
        return None if source is None else self.sources.setdefault(source, len(self.sources))

    def graph(self, graph: Graph) -> dict[str, Any]:
        values = [*(entry.value for entry in graph.inputs), *graph.nodes]
        number = {value: index for index, value in enumerate(values)}
        return {
            "inputs": [[x.role.value, x.name, self.type(x.value.type)] for x in graph.inputs],
            "nodes": [self._node(node, number) for node in graph.nodes],
            "outputs": [number[value] for value in graph.outputs],
            "updates": [[number[state], number[new]] for state, new in graph.updates.items()],
            "checks": [
                [
                    number[x.passed],
                    " ".join(x.message.split()),
                    x.about_index,
                    self._source(x.source),
                ]
                for x in graph.checks
            ],
        }

    def _node(self, node: Value, number: dict[Value, int]) -> list[Any]:
        if ops.is_collective(node):
            raise UnsupportedOpError(
                f"{node.attrs['target']} needs this job's process group, which a file cannot hold. "
                "Save the plain module, such as ddp.module, or a step without collectives.",
                node.source,
            )
        if node.op == "foreign":
            raise UnsupportedOpError(
                f"{node.attrs['target']} has no lowering, and a saved program cannot call "
                "PyTorch's kernel for it. Write it with other ops, or leave it outside the graph.",
                node.source,
            )
        types = list(map(self.type, node.parts)) or self.type(node.type)
        fields = [node.op, [number[x] for x in node.operands], types, self._source(node.source)]
        attrs = {name: self._attr(attr) for name, attr in node.attrs.items()}
        return [*fields, attrs] if attrs else fields

    def _attr(self, attr: Any) -> Any:
        if isinstance(attr, np.generic):
            attr = attr.item()
        match attr:
            case sizes.Symbolic():
                return {"size": sizes.encode(attr)}
            case TensorType():
                return {"type": self.type(attr)}
            case ops.Window():
                return {"window": list(map(self._attr, attr))}
            case tuple() if not hasattr(attr, "_fields"):
                return list(map(self._attr, attr))
            case np.dtype():
                return {"dtype": attr.name}
            case np.ndarray():
                self.constants.append(attr.tobytes())
                return {"array": self.type(TensorType(attr.dtype, attr.shape))}
            case Graph():
                return {"graph": self.graph(attr)}
            case None | int() | float() | complex() | str():
                return encode_plain(attr)
        raise MalformedError(f"an attribute of type {type(attr).__name__} has no file form")


class Decoder:
    """Checks the form. Whether the types follow from the ops is for the verifier."""

    def __init__(self, types: list[Any], sources: list[Any], constants: bytes) -> None:
        self._constants, self._taken = constants, 0
        self._types: list[TensorType] = []
        self._sources = list(map(decode_source, sources))
        for name, *shape in types:
            expect(name in DTYPES, "an element type is unknown")
            self._types.append(TensorType(DTYPES[name], tuple(map(self._attr, shape))))
            require_within_limits(self._types[-1])

    def type(self, index: Any) -> TensorType:
        return item(self._types, index)

    def _source(self, index: Any) -> Source | None:
        return None if index is None else item(self._sources, index)

    def graph(self, data: dict[str, Any]) -> Graph:
        inputs = [
            Input(ops.placeholder(*self.type(type)), Role(role), label(name))
            for role, name, type in data["inputs"]
        ]
        values = [entry.value for entry in inputs]
        for op, operands, types, source, *attrs in data["nodes"]:
            expect(op not in _NEVER_STORED, f"it has the op {op!r:.40}, which no file may hold")
            if op not in OPS:
                raise NewerError(f"it has the op {op!r:.40}, which this release does not know")
            parts = tuple(map(self.type, types)) if isinstance(types, list) else ()
            values.append(
                Value(
                    op,
                    tuple([item(values, index) for index in operands]),
                    {_word(name): self._attr(x) for name, x in attrs[0].items()} if attrs else {},
                    parts[0] if parts else self.type(types),
                    parts,
                    self._source(source),
                )
            )
        checks = [
            Check(item(values, passed), label(message), bool(about_index), self._source(source))
            for passed, message, about_index, source in data["checks"]
        ]
        updates = {item(values, state): item(values, new) for state, new in data["updates"]}
        return Graph(inputs, [item(values, index) for index in data["outputs"]], updates, checks)

    def _attr(self, data: Any) -> Any:
        match data:
            case int():
                expect(abs(data) <= 1 << 64, "a number is over the limit of 64 bits")
                return data
            case list():
                return tuple(map(self._attr, data))
            case str():
                return _word(data)
            case {"size": expression}:
                return sizes.decode(expression)
            case {"type": index}:
                return self.type(index)
            case {"window": [_, _, _, _] as fields}:
                return ops.Window(*map(self._attr, fields))
            case {"dtype": str(name)} if name in DTYPES:
                return DTYPES[name]
            case {"array": index}:
                return self._array(self.type(index))
            case {"graph": dict(inner)}:
                return self.graph(inner)
            case None | float() | {"float": _} | {"complex": _}:
                return decode_plain(data)
        raise MalformedError("an attribute is of no known kind")

    def _array(self, type: TensorType) -> Array:
        start, self._taken = self._taken, self._taken + type.nbytes
        expect(self._taken <= len(self._constants), "its constants are too short")
        array = np.frombuffer(self._constants[start : self._taken], type.dtype).reshape(type.shape)
        require_valid_elements(array)
        return array


def require_valid_elements(array: Array) -> None:
    if array.dtype == BOOL:
        expect(array.view(np.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")


def _word(text: str) -> str:
    expect(_WORD.fullmatch(text), "an attribute is not a plain word")
    return text
