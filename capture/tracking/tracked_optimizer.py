"""One optimizer during capture: its numbers become inputs, and its tensors are found by name."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...ir.errors import PythonWriteError
from ...ir.program.origins import Entry, OptimizerNumber, OptimizerTensor, tables_of
from ..binding.optimizers import OptimizerGuard, Seeds, entries, number_type
from ..frames import user_source
from ..scalars import numbers
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory

_SCALAR_STATE = ("step", "eta", "mu", "mu_product")
# Capture turns these off: their kernels compute the same update, but take no symbolic numbers.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


def is_host_readable(entry: Entry, tensor: Tensor) -> bool:
    """Whether it is a hyperparameter or a counter, and not state that follows the gradients."""
    return tensor.numel() == 1 and (entry.section == "group" or entry.key in _SCALAR_STATE)


class Snapshot:
    """The contents of an optimizer's own containers."""

    def __init__(self, optimizer: Optimizer) -> None:
        attributes = tables_of(optimizer)
        state, self._groups = attributes["state"], attributes["param_groups"]
        self._group_list = list(self._groups)
        tables = [attributes, state, *self._groups, *state.values()]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def restore(self) -> None:
        self._groups[:] = self._group_list
        for table, contents in self._tables:
            table.clear()
            table.update(contents)


class TrackedOptimizer:
    def __init__(
        self, optimizer: Optimizer, memory: TensorMemory, inputs: NumberInputs, shared: set[int]
    ) -> None:
        """`shared` has the ids of the containers that another optimizer is tracked with already."""
        self.optimizer, self.memory, self.inputs = optimizer, memory, inputs
        self.is_builtin = type(optimizer).step.__module__.startswith("torch.optim.")
        self.seeds: Seeds = {}
        """How a call creates each entry of the state that is still missing."""
        self.first_flag: numbers.Number | None = None
        self._shared = shared
        self.given = dict(self.entries())
        """What each entry held when the step first saw it."""
        self.guard = OptimizerGuard(optimizer, self.seeds, self.given)
        for entry, value in self.given.items():
            self.given[entry] = entry.container()[entry.key] = self._captured(entry, value)
        self._groups = self._group_values()
        self._parameters = [[*map(id, group["params"])] for group in self._groups]

    def entries(self) -> list[tuple[Entry, Any]]:
        return [x for x in entries(self.optimizer) if id(x[0].container()) not in self._shared]

    def _captured(self, entry: Entry, value: Any, item: int | None = None) -> Any:
        if entry.section == "group" and entry.key in _KERNEL_CHOICES and value in (None, True):
            return False
        if type(value) in (tuple, list) and item is None and entry.section == "group":
            return type(value)(self._captured(entry, x, index) for index, x in enumerate(value))
        if (dtype := number_type(entry, value)) is not None:
            return self.inputs.add(OptimizerNumber(entry, item, dtype), value).symbolic()
        if isinstance(value, Tensor):
            self.memory.locate(value, OptimizerTensor(entry, item), is_host_readable(entry, value))
        return value

    def _group_values(self) -> list[dict[str, Any]]:
        return [dict(group) for group in tables_of(self.optimizer)["param_groups"]]

    def require_same_form(self) -> None:
        """Refuses what no replayed write can do: taking entries away, or changing the groups."""
        groups = tables_of(self.optimizer)["param_groups"]
        parameters = [[*map(id, group.get("params", ()))] for group in groups]
        kept = {entry for entry, _ in self.entries()}
        lost = (x for x in self.given if x not in kept and x.section != "attribute")
        if parameters != self._parameters or next(lost, None) is not None:
            raise PythonWriteError(
                f"the captured code changes the parameters of {type(self.optimizer).__name__}, or "
                "removes some of its state. Do that before or after the compiled step.",
                user_source(),
            )

    def require_groups_unchanged(self) -> None:
        """For a graph: refuses a write to `param_groups` by anything but the optimizer's step."""
        now = self._group_values()
        changed = len(now) != len(self._groups) or any(
            old.keys() != new.keys() or any(old[key] is not new[key] for key in old)
            for old, new in zip(self._groups, now, strict=True)
        )
        if changed:
            raise PythonWriteError(
                "the captured code changes an optimizer's param_groups, and later calls would "
                "repeat this one change. Set them before or after the compiled step, which reads "
                "them on every call.",
                user_source(),
            )

    def note_step_of(self, stepped: TrackedOptimizer) -> None:
        """Accepts what that optimizer's own step has written to any groups that the two share."""
        ours, theirs = (tables_of(x.optimizer)["param_groups"] for x in (self, stepped))
        if stepped is self or not set(map(id, ours)).isdisjoint(map(id, theirs)):
            self._groups = self._group_values()
