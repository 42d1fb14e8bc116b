"""A finished capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ir.graph import Graph
from ...ir.types import Shape
from .aliasing import Overlap
from .effects import Effect
from .guards import TensorTraits
from .optimizers import Entry, OptimizerGuard
from .origins import NumberOrigin, Origin
from .results import TensorRecipe
from .slots import Slot, Unchanged


@dataclass(frozen=True, eq=False)
class TensorInput:
    """A tensor that the step reaches. The graph may not need its contents."""

    origin: Origin
    name: str
    traits: TensorTraits
    order: Shape | None
    """The permutation of its axes that the graph sees."""
    per_call: bool
    """Looked up on every call, and not state at a fixed address."""
    in_graph: bool
    written: bool
    fresh: bool = False
    """A gradient that the step makes anew, so that only its memory is an input."""


@dataclass(frozen=True, eq=False)
class ReboundSlot:
    """An attribute that the step reads and rebinds. What it holds is one more argument."""

    slot: Slot
    structure: tuple[Any, ...]


@dataclass(eq=False)
class Assumptions:
    """All that must be as it was at capture."""

    arguments: Any
    strides: list[Shape]
    modes: tuple[Any, ...]
    conditions: Graph
    """Its checks are the branches that Python took. Its inputs come from `condition_inputs`."""
    condition_inputs: list[int | Origin]
    overlaps: set[Overlap]
    optimizers: list[OptimizerGuard]
    objects: Unchanged = field(default_factory=Unchanged)
    rebound: list[ReboundSlot] = field(default_factory=list)
    rebound_entries: set[Entry] = field(default_factory=set)
    pinned: list[tuple[int, Tensor]] = field(default_factory=list)
    """Arguments that the step also reaches as state."""
    offsets: list[tuple[Origin, int]] = field(default_factory=list)
    has_grad: list[tuple[Origin, bool, str]] = field(default_factory=list)
    hookless: list[Tensor] = field(default_factory=list)
    views_arguments: bool = False
    """Whether a result or a write depends on how the arguments lie in memory."""


@dataclass(eq=False, repr=False)
class CapturedGraph:
    """A recorded program, tied to the tensors and objects that it reached. Prints as its IR."""

    ir: Graph
    tensors: Sequence[TensorInput]
    numbers: Sequence[NumberOrigin]
    """The graph's number inputs, followed by those that only the conditions read."""
    assumptions: Assumptions
    recipes: Sequence[TensorRecipe]
    write_backs: Sequence[tuple[int, int]]
    """For each written per-call tensor: its index, and that of the output with its new contents."""
    effects: Sequence[Effect]
    build: Callable[[Sequence[Tensor], Sequence[Tensor]], list[Any]]
    """From the built tensors and the outputs to the step's result and each effect's value."""
    modules: Sequence[tuple[str, torch.nn.Module]] = field(default=(), kw_only=True)
    """The outermost ones whose tensors it reaches, with the names that the step has for them."""

    @property
    def tensor_devices(self) -> set[torch.device]:
        """Where its tensors live. A 0-d host tensor goes with any device, as in eager."""
        traits = (tensor.traits for tensor in self.tensors)
        return {x.device for x in traits if x.shape or x.device.type != "cpu"}

    def __str__(self) -> str:
        return str(self.ir)

    def __repr__(self) -> str:
        graph = self.ir
        return (
            f"<CapturedGraph: {len(graph.inputs)} inputs, {len(graph.nodes)} nodes, "
            f"{len(graph.outputs)} outputs, {len(graph.updates)} updates>"
        )
