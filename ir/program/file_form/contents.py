"""What a saved program consists of, but for the contents of its tensors and its compiled code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...graph import Graph, Input, Role
from ...sizes.dimensions import Dimensions
from ...types import Order, TensorType
from ..effects import WriteBack
from ..guards import Conditions
from ..origins import Leaf, NumberOrigin, Saved, Seed
from ..program import Program
from ..signature import Signature
from ..tensors import Metadata, TensorInput, TensorRecipe
from ..trees import Container, Tree
from .trees import tensors_in

SEED = "seed"
"""The number input that is drawn afresh for each call."""

TWISTER_WORDS = 624


def tensor_names(signature: Signature) -> dict[int, str]:
    """For each argument of the graph. One that was passed twice has its first name."""
    names: dict[int, str] = {}
    for parameter, tree in signature.parameters.items():
        for name, position in tensors_in(tree, parameter):
            names.setdefault(position, name)
    return names


class Hyperparameter(NamedTuple):
    """Where a number input is found in `param_groups`."""

    group: int
    key: str
    item: int | None


class Weight(NamedTuple):
    """An entry of `state_dict()`. The stored tensor is that entry, permuted by `order`."""

    tensor: str
    order: Order
    has_nibbles: bool = False
    """Whether the entry is int8, and the stored tensor has eight of its elements in each int32."""


def saved_program(
    signature: Signature,
    graph: Graph,
    conditions: Graph,
    result: Tree,
    write_backs: Sequence[WriteBack],
    dimensions: Dimensions | None,
) -> Program:
    """A program that finds its state and its numbers by the names of the graphs' inputs.

    `graph` declares every tensor of the signature, used or not. They are its first `tensors`.
    """
    written = {write.tensor for write in write_backs}

    def tensor(position: int, entry: Input) -> TensorInput:
        is_argument, (dtype, shape) = entry.role is Role.ARGUMENT, entry.value.type
        return TensorInput(
            Leaf(position) if is_argument else Saved(entry.name, dtype),
            entry.name,
            Metadata(shape, dtype),
            order=None,
            per_call=is_argument,
            in_graph=True,
            written=position in written or entry.value in graph.updates,
        )

    def origin(entry: Input) -> NumberOrigin:
        is_seed = entry.role is Role.NUMBER and entry.name == SEED
        return Seed() if is_seed else Saved(entry.name, entry.value.dtype)

    tensors = [x for role in (Role.ARGUMENT, Role.STATE) for x in graph.inputs if x.role is role]
    numbers = [origin(x) for x in (*graph.inputs, *conditions.inputs) if x.role is Role.NUMBER]
    return Program(
        graph=graph,
        signature=signature,
        tensors=[tensor(*pair) for pair in enumerate(tensors)],
        numbers=list(dict.fromkeys(numbers)),
        conditions=Conditions(conditions, [*map(origin, conditions.inputs)]),
        dimensions=dimensions,
        recipes=[*map(TensorRecipe, range(len(graph.outputs)))],
        write_backs=write_backs,
        result=result,
    )


def result_names(program: Program) -> dict[str, int]:
    """The outputs that the result holds, and the written arguments, by dotted name."""
    is_keyed = isinstance(program.result, Container) and program.result.kind.keys is not None
    names = dict(tensors_in(program.result, "" if is_keyed else "output"))
    return names | {f"new.{program.tensors[i].name}": output for i, output in program.write_backs}


@dataclass(frozen=True, eq=False)
class Contents:
    cases: Sequence[Program]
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

    @property
    def signature(self) -> Signature:
        """All cases have the same."""
        return self.cases[0].signature
