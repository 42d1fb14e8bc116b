"""A program's arguments and results without the user's classes and objects."""

from __future__ import annotations

import collections
import dataclasses
import enum
from collections.abc import Set
from typing import Any

import numpy as np
import torch

from ...ir import ops
from ...ir.errors import ArtifactError
from ...ir.program.file_form.text import is_plain
from ...ir.program.file_form.trees import SavedKind, array_spelling, spelling
from ...ir.program.trees import (
    Absorbed,
    ArrayArgument,
    Constant,
    Container,
    Copy,
    Identical,
    NumberAt,
    Spelled,
    TensorArgument,
    TensorAt,
    Tree,
)
from ..binding.trees import split, split_object
from .saved_graph import SavedGraph

_SPELLED_RESULTS = (torch.dtype, torch.device, type, enum.Enum)


def saved_argument(tree: Tree) -> Tree:
    match tree:
        case TensorArgument(position=position):
            return TensorAt(position)
        case ArrayArgument(data, dtype, shape):
            return Spelled(None, array_spelling(dtype, shape, data))
        case Container(kind, children):
            return _container(kind, [*map(saved_argument, children)])
        case Identical(value=value):
            return Absorbed(type(value).__name__)
        case Constant(cls, value) if callable(value):
            return Absorbed(cls.__name__)
        case Spelled(number, text) if number is float or number is complex:
            return Constant(number, number(text))
        case Constant(_, value) if not is_plain(value):
            return Spelled(None, spelling(value))
    return tree


def saved_result(tree: Tree, graph: SavedGraph) -> Tree:
    """Each tensor and number in it becomes an output of `graph`."""
    match tree:
        case TensorAt():
            return TensorAt(graph.output(graph.value(tree)))
        case NumberAt(position):
            return NumberAt(graph.output(graph.program.graph.outputs[position]))
        case Container((type() as cls, tuple()), _) if _is_more_than_attributes(cls):
            raise _cannot_hold(cls)
        case Container(kind, children):
            return _container(kind, [saved_result(child, graph) for child in children])
    assert isinstance(tree, Constant | Copy)
    return _saved_constant(tree.value, graph)


def _saved_constant(value: Any, graph: SavedGraph) -> Tree:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return TensorAt(graph.output(ops.constant(value)))
    value = value.item() if isinstance(value, np.generic) else value
    if is_plain(value) and (type(value) is torch.Size or not isinstance(value, tuple | list)):
        return Constant.of(value)
    if isinstance(value, _SPELLED_RESULTS):
        return Constant.of(str(value))
    if isinstance(value, torch.Tensor):
        raise ArtifactError(
            "the step returns one of your own containers of tensors, which a file cannot refer "
            "to. Return a new one, such as list(tensors) or dict(tensors)."
        )
    if (branch := split(value)) is None:
        if _is_more_than_attributes(type(value)) or not hasattr(value, "__dict__"):
            raise _cannot_hold(type(value))
        branch = split_object(value)
    return _container(branch.kind, [_saved_constant(x, graph) for x in branch.children])


def _is_more_than_attributes(cls: type) -> bool:
    """True of a module, a function or a set, and false of mere data such as a key-value cache."""
    return ("__call__" in dir(cls) or issubclass(cls, Set)) and not dataclasses.is_dataclass(cls)


def _cannot_hold(cls: type) -> ArtifactError:
    return ArtifactError(
        f"the step returns a {cls.__name__}, which a file cannot hold. Return only "
        "tensors, numbers and strings, in tuples, lists, dicts or dataclasses."
    )


def _container(kind: Any, children: list[Tree]) -> Tree:
    """The nearest container that a file can describe, for a live `Container.kind`."""
    if kind in (tuple, list):
        return SavedKind(kind.__name__).of(children)
    if len(kind) != 2 or (not isinstance(kind[0], type) and kind[0] is not collections.namedtuple):
        return _keyed("dict", kind, children, dict)
    cls, context = kind
    cls = context if cls is collections.namedtuple else cls
    if issubclass(cls, tuple):
        fields = getattr(cls, "_fields", None) or getattr(cls, "__match_args__", ())
        if len(fields) != len(children):
            return SavedKind("tuple").of(children)
        return _keyed("namedtuple", fields, children, cls)
    if issubclass(cls, collections.UserDict) and "data" in context:
        return children[context.index("data")]
    names = context[1] if cls is collections.defaultdict else context
    if not isinstance(names, list | tuple):
        return SavedKind("list").of(children)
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
    return SavedKind(kind, tuple(keys), cls.__name__).of(children)
