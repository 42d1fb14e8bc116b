"""Matches a call against a saved signature, by what its arguments hold and not by their classes."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...ir.errors import GuardError
from ...ir.program.file_form.trees import Record as Record  # Older pickles look for it here.
from ...ir.program.file_form.trees import spelling, tensors_in
from ...ir.program.signature import Signature
from ...ir.program.trees import Absorbed, Container, TensorAt, Tree


class Given(NamedTuple):
    """What a call has in a place where the signature has a tensor."""

    path: str
    position: int
    value: Any


def mismatch(problem: str) -> GuardError:
    return GuardError(f"{problem}. Pass what the program was traced with, or trace it again.")


class SignatureMatcher:
    def __init__(self, signature: Signature) -> None:
        self._signature, self._parameters = signature, signature.parameters
        self._positional = signature.names
        self._required = [x for x, tree in self._parameters.items() if any(tensors_in(tree, ""))]
        tensors = [*map(TensorAt, range(len(self._positional)))]
        self._is_flat = [*self._parameters.values()] == tensors

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], Sequence[Given]]:
        """The graph's arguments, and each other value given where the trace repeated one."""
        if self._is_flat and not kwargs and len(args) == len(self._positional):
            return args, ()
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
        found: list[Given] = []
        for name, tree in self._parameters.items():
            if name in given:
                _match(tree, given[name], name, found)
        first: dict[int, Any] = {}
        repeated = [x for x in found if first.setdefault(x.position, x.value) is not x.value]
        return [first[position] for position in range(len(first))], repeated

    def _wrong_call(self, problem: str) -> GuardError:
        return GuardError(f"the program's arguments are ({self._signature}), and {problem}.")


def _match(tree: Tree, value: Any, path: str, found: list[Given]) -> None:
    if isinstance(tree, TensorAt):
        found.append(Given(path, tree.position, value))
    elif isinstance(tree, Container):
        kind, keys, _ = tree.kind
        keys = range(len(tree.children)) if keys is None else list(keys)
        items = _items(kind, keys, value, path)
        for key, child, item in zip(keys, tree.children, items, strict=True):
            _match(child, item, f"{path}.{key}", found)
    elif isinstance(tree, Absorbed):
        if value is not None:
            raise GuardError(
                f"argument {path} was a {tree.class_name} at capture, and the program holds all "
                "that it used of it. Pass None in its place."
            )
    elif spelling(value) != str(tree):
        raise mismatch(f"argument {path} changed from {tree} to {spelling(value):.200}")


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
