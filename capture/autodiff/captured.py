"""A capture together with the backward pass of its results, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ...ir.errors import DeviceError
from ...ir.graph import Graph
from ...ir.types import Order
from ..binding.captured import CapturedGraph
from ..frames import user_source


def no_gradient_error(problem: str) -> DeviceError:
    return DeviceError(
        f"an enabled float tensor must use an autodiff primitive: {problem}", user_source()
    )


class Kind(Enum):
    RESULT = auto()
    ALIAS = auto()
    """A result that shares memory with an input, or with another differentiable result."""
    WRITTEN_ARGUMENT = auto()


class Root(NamedTuple):
    """A tensor that leaves the call with a `grad_fn`. A set of roots is an int, a bit for each."""

    recipe: int
    kind: Kind
    order: Order
    """The permutation of its gradient that the graph sees."""
    feeds: int = 0
    """The roots that are computed from this one, by a path through no other root."""


class View(NamedTuple):
    """A result that is made a view of a root after the call, so that autograd knows it as one."""

    recipe: int
    base: int
    """The root's recipe."""


class Target(NamedTuple):
    """A tensor that the backward pass gives a gradient."""

    recipe: int
    order: Order
    """The permutation that turns the graph's output into a gradient laid out like the tensor."""
    reach: int
    """The roots from which a gradient comes. Without any of them, it is None."""


class Refusal(NamedTuple):
    """Why the backward pass of some roots could not be recorded. Raised if one gets a gradient."""

    roots: int
    error: Exception


@dataclass(frozen=True, eq=False)
class BackwardPass:
    ir: Graph
    """Takes a tangent for each root, then the gates, then values of the forward pass.

    Returns a gradient for each target, and then each inflow.

    In the gates and in a target's reach, each root has two bits. The low one stands for its whole
    gradient. The high one stands for a gradient that stops at the other roots, as their inflow.
    """
    roots: Sequence[Root]
    views: Sequence[View]
    groups: Sequence[int]
    """Sets of roots whose backward passes have no op in common."""
    gates: Sequence[int]
    """A gate is a bool[] that is true when one of these roots has a gradient."""
    targets: Sequence[Target]
    inflows: Sequence[Target]
    """The gradient that each root gets from its uses inside the call."""
    rereadable: Sequence[int]
    """The tensor inputs that have to stay unchanged until the backward pass, as in eager."""
    refusals: Sequence[Refusal]
    written_state: Sequence[int]
    """The recipes of buffers that an in-place op gives a `grad_fn`, which raises if it is run."""
    behind_refusals: Sequence[int]
    """The recipes of all that a refused gradient might have reached."""

    def stopping(self, roots: int) -> int:
        """The high bits of these roots."""
        return roots << len(self.roots)

    def roots_in(self, bits: int) -> int:
        """The roots of which it has either bit."""
        count = len(self.roots)
        return (bits | bits >> count) & ~(-1 << count)

    @property
    def shared(self) -> int:
        """How many of its last inputs are the last outputs of the forward pass."""
        return len(self.ir.inputs) - len(self.roots) - len(self.gates)


@dataclass(eq=False, repr=False, kw_only=True)
class DifferentiableGraph(CapturedGraph):
    backward: BackwardPass
