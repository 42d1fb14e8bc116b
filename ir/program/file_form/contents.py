"""What a saved program consists of, but for the contents of its tensors and its compiled code."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...graph import Graph, Role
from ...sizes.dimensions import Dimensions
from ...types import Shape, TensorType

Tree: TypeAlias = list[Any]
"""An argument or a result, as it is in the file: a kind, and what that kind needs.

["tensor", index]      an argument or an output of the graph
["number", index]      a 0-d output, as a Python number
["value", plain]       a constant
["spelled", text]      any other constant, by its `spelling`
["absorbed", class]    an argument, such as a module, whose tensors became the program's state
["tuple" | "list", [tree...]]
["dict" | "record" | "namedtuple", [tree...], [key...], class]
"""

SEED = "seed"
"""The number input that is drawn afresh for each call."""

TWISTER_WORDS = 624


def spelling(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return array_spelling(value.dtype, value.shape, value.tobytes())
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    return repr(value)


def array_spelling(dtype: object, shape: Shape, data: bytes) -> str:
    return f"the {dtype} array of shape {shape} with digest {hashlib.sha256(data).hexdigest()[:32]}"


class Parameter(NamedTuple):
    name: str
    tree: Tree
    keyword_only: bool


def tensors_in(tree: Tree, path: str) -> Iterator[tuple[str, int]]:
    """A dotted name and the index for each tensor or number of the graph that the tree holds."""
    if tree[0] in ("tensor", "number"):
        yield path, tree[1]
    elif tree[0] in ("tuple", "list", "dict", "record", "namedtuple"):
        for key, child in zip(tree[2] if tree[2:] else itertools.count(), tree[1], strict=False):
            yield from tensors_in(child, f"{path}.{key}" if path else str(key))


def tensor_names(parameters: Sequence[Parameter]) -> dict[int, str]:
    """For each argument of the graph. One that was passed twice has its first name."""
    names: dict[int, str] = {}
    for parameter in parameters:
        for name, index in tensors_in(parameter.tree, parameter.name):
            names.setdefault(index, name)
    return names


class Hyperparameter(NamedTuple):
    """Where a number input is found in `param_groups`."""

    group: int
    key: str
    item: int | None


class Weight(NamedTuple):
    """An entry of `state_dict()`. The stored tensor is that entry, permuted by `order`."""

    tensor: str
    order: Shape | None


@dataclass(frozen=True, eq=False)
class Case:
    """One capture. Its state and number inputs are found by their names."""

    graph: Graph
    """Declares every tensor among the arguments, used or not."""
    conditions: Graph
    """Its checks are the branches that Python took on hyperparameters and step counters."""
    result: Tree
    written: Sequence[tuple[int, int]]
    """For each argument that the step writes: its index, and that of its new contents."""
    dimensions: Dimensions | None


def result_names(case: Case) -> dict[str, int]:
    """The outputs that the result holds, and the written arguments, by dotted name."""
    is_keyed = len(case.result) > 2
    names = dict(tensors_in(case.result, "" if is_keyed else "output"))
    arguments = [entry.name for entry in case.graph.inputs if entry.role is Role.ARGUMENT]
    return names | {f"new.{arguments[argument]}": output for argument, output in case.written}


@dataclass(frozen=True, eq=False)
class Contents:
    parameters: Sequence[Parameter]
    cases: Sequence[Case]
    """The first is the most general. Others serve named dimensions of size 1."""
    traced_sizes: Mapping[str, int]
    tensors: Mapping[str, TensorType]
    state_dict: Mapping[str, Weight]
    param_groups: Sequence[Mapping[str, Any]]
    hyperparameters: Mapping[str, Hyperparameter]
    random_state: Sequence[int] | None
    """A Mersenne Twister's words and its position, if the program draws a seed."""
    differentiated: Sequence[int] = ()
    """The arguments that required grad at capture."""
