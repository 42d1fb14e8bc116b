"""A saved program's arguments and results as JSON and back. They name none of the user's classes.

["tensor", index]      an argument or an output of the graph
["number", index]      a 0-d output, as a Python number
["value", plain]       a constant
["spelled", text]      any other constant, by its `spelling`
["absorbed", class]    an argument, such as a module, whose tensors became the program's state
["tuple" | "list", [tree...]]
["dict" | "record" | "namedtuple", [tree...], [key...], class]
"""

from __future__ import annotations

import collections
import functools
import hashlib
import keyword
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ...types import Shape
from ...value import Value
from ..trees import Absorbed, Constant, Container, NumberAt, Spelled, TensorAt, Tree
from .text import MalformedError, decode_plain, encode_plain, expect, item, label


class Record(dict[Any, Any]):
    """Stands for an object of a class that a file cannot hold, such as a model's output.

    Its fields are items and attributes, and can be indexed by position.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name!r}, only {', '.join(map(str, self))}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return (
            tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)
        )


class SavedKind(NamedTuple):
    """The `kind` of every container in a saved program."""

    name: str
    keys: tuple[Any, ...] | None = None
    """None for a tuple or a list."""
    class_name: str = ""

    def of(self, children: Sequence[Tree]) -> Container:
        return Container(self, children, {"tuple": tuple, "list": list}.get(self.name, self._keyed))

    def _keyed(self, items: list[Any]) -> Any:
        if self.name == "namedtuple":
            return _named_tuple(self.class_name, self.keys)._make(items)
        return (dict if self.name == "dict" else Record)(zip(self.keys or (), items, strict=True))

    def __str__(self) -> str:
        return self.name if self.keys is None else f"{self.class_name}{list(self.keys)}"


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "Result"
    kind = cast(Any, collections.namedtuple(name, fields, rename=True))
    # pickle would look for the class by name, as when a worker process returns a result.
    kind.__reduce__ = lambda self: (SavedKind("namedtuple", fields, name)._keyed, ([*self],))
    return kind


def spelling(value: Any) -> str:
    """Text that is equal for equal values, also in another process."""
    if isinstance(value, np.ndarray):
        return array_spelling(value.dtype, value.shape, value.tobytes())
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    return repr(value)


def array_spelling(dtype: object, shape: Shape, data: bytes) -> str:
    return f"the {dtype} array of shape {shape} with digest {hashlib.sha256(data).hexdigest()[:32]}"


def tensors_in(tree: Tree, path: str) -> Iterator[tuple[str, int]]:
    """A dotted name and the position for each tensor or number of the graph that the tree holds."""
    if isinstance(tree, TensorAt | NumberAt):
        yield path, tree.position
    elif isinstance(tree, Container):
        keys = map(encode_plain, tree.kind.keys or range(len(tree.children)))
        for key, child in zip(keys, tree.children, strict=True):
            yield from tensors_in(child, f"{path}.{key}" if path else str(key))


def encode_tree(tree: Tree) -> list[Any]:
    match tree:
        case TensorAt(position):
            return ["tensor", position]
        case NumberAt(position):
            return ["number", position]
        case Constant(_, value):
            return ["value", encode_plain(value)]
        case Spelled(_, text):
            return ["spelled", text]
        case Absorbed(class_name):
            return ["absorbed", class_name]
        case Container(SavedKind(name, keys, class_name), children, _):
            keyed = [] if keys is None else [encode_plain(keys), class_name]
            return [name, [*map(encode_tree, children)], *keyed]
    raise TypeError(f"a file cannot hold {tree}")


def decode_tree(data: Any, values: Sequence[Value], is_result: bool) -> Tree:
    """`values` are the graph's outputs for a result, and else its arguments."""
    match data:
        case ["tensor", position]:
            item(values, position)
            return TensorAt(position)
        case ["number", position] if is_result:
            shape = item(values, position).shape
            expect(shape.count(1) == len(shape), "a number has several elements")
            return NumberAt(position)
        case ["value", plain]:
            return Constant.of(decode_plain(plain))
        case ["spelled", text] if not is_result:
            return Spelled(None, label(text))
        case ["absorbed", class_name] if not is_result:
            return Absorbed(label(class_name))
        case ["tuple" | "list" as name, list(children)]:
            kind = SavedKind(name)
        case ["dict" | "record" | "namedtuple" as name, list(children), list(keys), class_name]:
            kind = SavedKind(name, decode_plain(keys), label(class_name))
            expect(len(set(kind.keys or ())) == len(children) == len(keys), "keys repeat")
        case _:
            raise MalformedError("its signature is malformed")
    return kind.of([decode_tree(child, values, is_result) for child in children])
