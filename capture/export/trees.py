"""A capture's arguments and results as the trees of a saved program."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ...ir.errors import ArtifactError
from ...ir.program.file_form.contents import Tree, array_spelling, spelling
from ...ir.program.file_form.text import encode_plain, is_plain
from ..binding.trees import Branch, _Identity, _Spelled, split, split_object

_SPELLED_RESULTS = (torch.dtype, torch.device, type, enum.Enum)


def argument_tree(structure: tuple[Any, ...], positions: Iterator[int]) -> Tree:
    """From what `Flattened.describe` gives. Each new tensor takes the next of `positions`."""
    match structure:
        case ("tensor", *_):
            return ["tensor", next(positions)]
        case ("alias", position):
            return ["tensor", position]
        case ("array", dtype, shape, data):
            return ["spelled", array_spelling(dtype, shape, data)]
        case ("container", kind, children):
            return _container(kind, [argument_tree(child, positions) for child in children])
    _, cls, value = structure
    if isinstance(value, _Identity) or callable(value):
        return ["absorbed", cls.__name__]
    if isinstance(value, _Spelled):
        if cls not in (float, complex):
            return ["spelled", str(value)]
        value = cls(value)
    return ["value", encode_plain(value)] if is_plain(value) else ["spelled", spelling(value)]


def result_tree(value: Any, leaf: Callable[[Any], Tree | None]) -> Tree:
    """`leaf` gives the tree for what the graph computes, and None for anything else."""
    if (tree := leaf(value)) is not None:
        return tree
    value = value.item() if isinstance(value, np.generic) else value
    if is_plain(value) and (type(value) is torch.Size or not isinstance(value, tuple | list)):
        return ["value", encode_plain(value)]
    if isinstance(value, _SPELLED_RESULTS):
        return ["value", str(value)]
    branch: Branch | None = split(value)
    if branch is None and _is_record(value):
        branch = split_object(value)
    if branch is None:
        raise ArtifactError(
            f"the step returns a {type(value).__name__}, which a file cannot hold. Return only "
            "tensors, numbers and strings, in tuples, lists, dicts or dataclasses."
        )
    return _container(branch.kind, [result_tree(x, leaf) for x in branch.children])


def _is_record(value: Any) -> bool:
    """Such as a cache of keys and values. A module or a function is more than its data."""
    return hasattr(value, "__dict__") and not callable(value)


def _container(kind: Any, children: list[Tree]) -> Tree:
    """`kind` is a `Branch.kind`."""
    if kind in (tuple, list):
        return [kind.__name__, children]
    if len(kind) != 2 or (not isinstance(kind[0], type) and kind[0] is not collections.namedtuple):
        return _keyed("dict", kind, children, dict)
    cls, context = kind
    cls = context if cls is collections.namedtuple else cls
    if issubclass(cls, tuple):
        fields = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ())
        named = len(fields) == len(children)
        return _keyed("namedtuple", fields, children, cls) if named else ["tuple", children]
    if issubclass(cls, collections.UserDict) and "data" in context:
        return children[context.index("data")]
    names = context[1] if cls is collections.defaultdict else context
    if not isinstance(names, list | tuple):
        return ["list", children]
    if len(children) == len(names) + 1:  # A subclass of dict or list, whose items come last.
        if not names or not dataclasses.is_dataclass(cls):
            return children[-1]
        children = children[:-1]
    is_mapping = cls in (collections.OrderedDict, collections.defaultdict)
    return _keyed("dict" if is_mapping else "record", names, children, cls)


def _keyed(kind: str, keys: Any, children: list[Tree], cls: type) -> Tree:
    if len(keys) != len(children) or not is_plain(tuple(keys)):
        raise ArtifactError(
            f"a {cls.__name__} among the step's arguments or results has keys that a file cannot "
            "hold. Use a dict whose keys are strings or numbers."
        )
    return [kind, children, [encode_plain(key) for key in keys], cls.__name__]
