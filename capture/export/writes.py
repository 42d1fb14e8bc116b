"""A step's writes to Python objects, for a program that has none.

A write that the next call would read becomes an update of state. No one could see the others.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.types import FLOAT64, INT64
from ..binding import effects
from ..binding.optimizers import Entry
from ..binding.origins import Fixed, GradOf, Origin
from ..binding.slots import MISSING, MismatchError, Slot
from ..binding.trees import split
from .wiring import Wiring, entry_key, first_call_differs


class ComputedNumber(int):
    """Stands for `.item()` of the output at this position. No container tries to open an int."""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Writes:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._captured, self._holdings = wiring, wiring.captured, wiring.holdings
        self._carried: dict[str, Tensor] = {}

    def fold(self, values: list[Any]) -> None:
        """`values` has one for each of the capture's effects."""
        for effect, value in zip(self._captured.effects, values, strict=True):
            if isinstance(effect, effects.SetSlot):
                self._slot_write(effect.slot, value)
            elif isinstance(effect, effects.SetOptimizerEntry):
                self._entry_write(effect.entry, value)
            elif isinstance(effect, effects.SetTensorAttribute):
                self._attribute_write(effect.owner, effect.name, value)
        self._require_same_gradients()

    def _attribute_write(self, owner: Origin, name: str, value: Any) -> None:
        wiring = self._wiring
        if name != "grad":
            if isinstance(owner, Fixed) and getattr(owner.tensor, name) != value:
                raise first_call_differs(f"a tensor's {name}")
            return
        for index, held in wiring.state.items():
            origin = self._captured.tensors[index].origin
            if isinstance(origin, GradOf) and origin.owner is owner:
                zeros = ops.full_like(wiring.final[index], 0)
                wiring.write(held, zeros if value is None else wiring.value(value))

    def _slot_write(self, slot: Slot, value: Any) -> None:
        assumptions, old = self._captured.assumptions, slot.get()
        read = [x.slot for x in assumptions.rebound]
        if any(x.container is slot.container and x.key == slot.key for x in read):
            self._carry(old, value, slot.label)
            return
        slot.set(value)
        try:
            assumptions.objects.require()
        except MismatchError:
            raise first_call_differs(slot.label) from None
        finally:
            slot.set(old)
        if isinstance(old, Tensor) and self._holdings.holds(self._holdings.key_of(old)):
            self._carry(old, value, slot.label)

    def _entry_write(self, entry: Entry, value: Any) -> None:
        old, key = entry.container().get(entry.key, MISSING), entry_key(entry, None)
        self._holdings.note_written(entry)
        if not (_is_number(old) and _is_number(value)):
            self._carry(old, value, str(entry))
        elif self._holdings.holds(key):
            held = self._holdings.hold(old, entry.key, key)
            is_computed = isinstance(value, ComputedNumber)
            new = self._captured.ir.outputs[value] if is_computed else ops.constant(value)
            if new.dtype == FLOAT64 and held.type.dtype == INT64:
                raise first_call_differs(f"{entry} from an int to a float")
            self._wiring.write(held, ops.cast(ops.reshape(new, ()), held.type.dtype))

    def _carry(self, old: Any, new: Any, label: str) -> None:
        """Makes the tensors in `old` state, which the call leaves holding those in `new`."""
        if isinstance(old, Tensor) and id(new) in self._wiring.recipes:
            held = self._holdings.hold(old, label)
            if self._carried.setdefault(held.name, new) is not new:
                raise first_call_differs(f"which tensors in {label} are the same")
            self._wiring.write(held, self._wiring.value(new))
            return
        before, after = split(old), split(new)
        if before and after and before.kind == after.kind:
            if len(before.children) != len(after.children):
                raise first_call_differs(f"the length of {label}")
            for old_child, new_child in zip(before.children, after.children, strict=True):
                self._carry(old_child, new_child, label)
        elif isinstance(new, Tensor | ComputedNumber) or repr(old) != repr(new):
            raise first_call_differs(label)

    def _require_same_gradients(self) -> None:
        """Where the step asks whether a gradient is None, the answer has to stay the same."""
        written = (tensor.origin for tensor in self._captured.tensors if tensor.written)
        made = {origin.owner for origin in written if isinstance(origin, GradOf)}
        for origin, present, name in self._captured.assumptions.has_grad:
            if not present and isinstance(origin, Fixed) and origin in made:
                raise first_call_differs(f"whether {name}.grad is None")
