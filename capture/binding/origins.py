"""Where a call finds each input of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from torch import Tensor

from ...ir.types import INT64, DType

if TYPE_CHECKING:
    from .optimizers import Entry, OptimizerGuard


@dataclass(frozen=True, eq=False)
class Fixed:
    """Always this very tensor, such as a parameter."""

    tensor: Tensor

    def fetch(self, leaves: Sequence[Tensor]) -> Tensor:
        return self.tensor


@dataclass(eq=False)
class Leaf:
    """A tensor among the call's arguments, or in an attribute that the step rebinds."""

    index: int

    def fetch(self, leaves: Sequence[Tensor]) -> Tensor:
        return leaves[self.index]


@dataclass(frozen=True, eq=False)
class GradOf:
    owner: Origin

    def fetch(self, leaves: Sequence[Tensor]) -> Any:
        return self.owner.fetch(leaves).grad


@dataclass(frozen=True, eq=False)
class OptimizerTensor:
    """Found by name, since `load_state_dict` replaces an optimizer's tensors."""

    entry: Entry
    item: int | None

    def fetch(self, leaves: Sequence[Tensor]) -> Tensor:
        value = self.entry.container()[self.entry.key]
        return value if self.item is None else value[self.item]


Origin: TypeAlias = Fixed | Leaf | GradOf | OptimizerTensor


@dataclass(frozen=True, eq=False)
class OptimizerNumber:
    entry: Entry
    item: int | None
    dtype: DType


@dataclass(frozen=True, eq=False)
class IsFirstStep:
    """1 in the call that creates the optimizer's state, and 0 after it."""

    guard: OptimizerGuard
    dtype: ClassVar[DType] = INT64


@dataclass(frozen=True, eq=False)
class Seed:
    """Drawn from torch's default generator."""

    dtype: ClassVar[DType] = INT64


NumberOrigin: TypeAlias = OptimizerNumber | IsFirstStep | Seed
