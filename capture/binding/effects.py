"""The Python writes that a step makes, and that each call makes again."""

from __future__ import annotations

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from .optimizers import Entry
from .origins import Origin
from .slots import Slot
from .trees import Flattened


@dataclass(frozen=True, eq=False)
class SetSlot:
    slot: Slot

    def apply(self, call: Flattened, value: Any) -> None:
        self.slot.set(value)


@dataclass(frozen=True, eq=False)
class SetTensorAttribute:
    owner: Origin
    name: str

    def apply(self, call: Flattened, value: Any) -> None:
        setattr(self.owner.fetch(call.tensors), self.name, value)


@dataclass(frozen=True, eq=False)
class SetOptimizerEntry:
    entry: Entry

    def apply(self, call: Flattened, value: Any) -> None:
        self.entry.container()[self.entry.key] = value


def refillable(container: Any) -> MutableMapping[Any, Any] | None:
    """The items of a mapping, or the attributes of a record."""
    if isinstance(container, MutableMapping):
        return container
    return None if isinstance(container, list) else getattr(container, "__dict__", None)


@dataclass(frozen=True, eq=False)
class RefillArgument:
    """For a dict or a record among the arguments, as after `labels = batch.pop("labels")`."""

    position: int

    def apply(self, call: Flattened, value: Any) -> None:
        table = refillable(call.containers[self.position])
        assert table is not None
        table.clear()
        table.update(value)


Effect: TypeAlias = SetSlot | SetTensorAttribute | SetOptimizerEntry | RefillArgument
