"""From a call's arguments to the graph's, and from the graph's outputs to the call's result."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...ir.errors import GuardError
from ...ir.program.file_form.contents import Parameter, Tree, spelling, tensors_in
from ...ir.program.file_form.text import decode_plain

Builder = Callable[[Sequence[Any]], Any]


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


def mismatch(problem: str) -> GuardError:
    return GuardError(f"{problem}. Pass what the program was traced with, or trace it again.")


class Signature:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._positional = [x.name for x in parameters if not x.keyword_only]
        self._required = [x.name for x in parameters if any(tensors_in(x.tree, ""))]
        self._is_flat = [x.tree for x in parameters] == [
            ["tensor", index] for index in range(len(self._positional))
        ]

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], list[tuple[str, int, Any]]]:
        """The graph's arguments, and what was given where the trace had one of them again."""
        if self._is_flat and not kwargs and len(args) == len(self._positional):
            return args, []
        given = dict(zip(self._positional, args, strict=False))
        if len(args) > len(given):
            is_keywords = isinstance(args[-1], Mapping) and set(args[-1]) & set(self._parameters)
            remedy = ". Pass the mapping's items as keywords: program(**inputs)" * bool(is_keywords)
            raise self._wrong_call(
                f"it takes {len(given)} by position, and got {len(args)}{remedy}"
            )
        for name in kwargs:
            if name in given or name not in self._parameters:
                raise self._wrong_call(
                    f"{name!r} is {'given twice' if name in given else 'unknown'}"
                )
        given |= kwargs
        for name in self._required:
            if name not in given:
                raise self._wrong_call(f"{name!r} is missing")
        found: list[tuple[str, int, Any]] = []
        for name, parameter in self._parameters.items():
            if name in given:
                _match(parameter.tree, given[name], name, found)
        first: dict[int, Any] = {}
        repeated = [x for x in found if first.setdefault(x[1], x[2]) is not x[2]]
        return [first[index] for index in range(len(first))], repeated

    def _wrong_call(self, problem: str) -> GuardError:
        return GuardError(f"the program's arguments are ({self}), and {problem}.")

    def __str__(self) -> str:
        keywords = list(self._parameters)[len(self._positional) :]
        return ", ".join([*self._positional, *["*"] * bool(keywords), *keywords])


def _match(tree: Tree, value: Any, path: str, found: list[tuple[str, int, Any]]) -> None:
    kind, traced = tree[:2]
    if kind == "tensor":
        found.append((path, traced, value))
    elif kind == "absorbed":
        if value is not None:
            raise GuardError(
                f"argument {path} was a {traced} at capture, and the program holds all that it "
                "used of it. Pass None in its place."
            )
    elif kind in ("value", "spelled"):
        spelled = repr(decode_plain(traced)) if kind == "value" else traced
        if spelling(value) != spelled:
            raise mismatch(f"argument {path} changed from {spelled} to {spelling(value):.200}")
    else:
        keys = list(map(decode_plain, tree[2])) if tree[2:] else range(len(traced))
        for key, child, item in zip(keys, traced, _items(kind, keys, value, path), strict=True):
            _match(child, item, f"{path}.{key}", found)


def _items(kind: str, keys: Sequence[Any], value: Any, path: str) -> Sequence[Any]:
    if kind in ("tuple", "list", "namedtuple") and isinstance(
        value, tuple | list | collections.deque
    ):
        if len(value) == len(keys):
            return value
    elif kind not in ("tuple", "list") and isinstance(value, Mapping):
        if set(value) == set(keys):
            return [value[key] for key in keys]
    elif kind == "record" and all(hasattr(value, str(key)) for key in keys):
        return [getattr(value, str(key)) for key in keys]
    wanted = f"{len(keys)} items" if isinstance(keys, range) else f"the keys {keys}"
    got = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
    got += f" of {len(value)}" if isinstance(value, tuple | list) else ""
    raise mismatch(f"argument {path} had {wanted} at capture, and is now given {got}")


def result_builder(tree: Tree, number: Callable[[Any], Any] = lambda x: x.item()) -> Builder:
    kind, data = tree[:2]
    if kind == "tensor":
        return lambda outputs: outputs[data]
    if kind == "number":
        return lambda outputs: number(outputs[data])
    if kind == "value":
        return lambda outputs: decode_plain(data)
    children = [result_builder(child, number) for child in data]
    make = _maker(kind, *tree[2:])
    return lambda outputs: make([child(outputs) for child in children])


def _maker(
    kind: str, encoded_keys: Sequence[Any] = (), name: str = ""
) -> Callable[[list[Any]], Any]:
    keys = tuple(map(decode_plain, encoded_keys))
    if kind == "namedtuple":
        return _named_tuple(name if name.isidentifier() else "Result", keys)._make
    if kind in ("tuple", "list"):
        return tuple if kind == "tuple" else list
    mapping = dict if kind == "dict" else Record
    return lambda items: mapping(zip(keys, items, strict=True))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
