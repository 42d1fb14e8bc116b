"""The tensors and hyperparameters that a saved program takes with it, each under one name."""

from __future__ import annotations

import numbers
import re
from collections.abc import Container, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.errors import ArtifactError
from ...ir.ops.strided import Geometry
from ...ir.program.file_form.contents import SEED, TWISTER_WORDS, Hyperparameter, Weight
from ...ir.program.file_form.text import is_plain
from ...ir.program.origins import Entry
from ...ir.types import Order, TensorType
from ..binding.aliasing import Located, SpanIndex, overlaps, span_of
from ..dtypes import ir_dtype

_TWISTER_START = 3  # In 64-bit words of `torch.get_rng_state()`: after the seed, `left` and `next`.


class SavedTensor(NamedTuple):
    name: str
    tensor: Tensor
    order: Order
    """The file and the graph have `tensor.permute(order)`, which is how it lies in memory."""

    @property
    def stored(self) -> Tensor:
        tensor = self.tensor.detach()
        return tensor if self.order is None else tensor.permute(self.order)

    @property
    def type(self) -> TensorType:
        return TensorType(ir_dtype(self.tensor.dtype), tuple(self.stored.shape))


class NamedState:
    """Collects them for all cases of one program, so that the cases share their state."""

    def __init__(
        self,
        checkpoint: dict[str, Tensor],
        optimizers: Sequence[Optimizer],
        rebound: Container[int],
    ) -> None:
        """`rebound` has the ids of tensors that the step replaces, which no longer share memory."""
        self._rebound = rebound
        self.tensors: dict[Hashable, SavedTensor] = {}
        self._names = {SEED}
        self.state_dict = {key: self.weight(tensor, key) for key, tensor in checkpoint.items()}
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._groups = list({id(group): group for group in groups}.values())
        self.hyperparameters: dict[Hyperparameter, str] = {}
        self._own_entries: set[tuple[int, str]] = set()

    def key_of(self, tensor: Tensor) -> Hashable:
        """Equal for tied weights, also where they are two objects."""
        if id(tensor) in self._rebound:
            return id(tensor)
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def add(self, tensor: Tensor, name: str, key: Hashable = None) -> SavedTensor:
        key = self.key_of(tensor) if key is None else key
        if key not in self.tensors:
            order = Geometry.of(tensor).memory_order()
            self.tensors[key] = SavedTensor(self._unique(name), tensor, order)
        return self.tensors[key]

    def weight(self, tensor: Tensor, name: str) -> Weight:
        saved = self.add(tensor, name)
        return Weight(saved.name, saved.order)

    def _unique(self, wanted: str) -> str:
        name = stem = re.sub(r"[^\w.]+", ".", wanted).strip("._") or "tensor"
        count = 1
        while name in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        return name

    def _group_index(self, entry: Entry) -> int:
        return next(i for i, group in enumerate(self._groups) if group is entry.container())

    def hyperparameter(self, entry: Entry, item: int | None) -> str:
        place = Hyperparameter(self._group_index(entry), entry.key, item)
        if place not in self.hyperparameters:
            suffix = "" if item is None else f".{item}"
            self.hyperparameters[place] = self._unique(f"group{place.group}.{entry.key}{suffix}")
        return self.hyperparameters[place]

    def note_written(self, entry: Entry) -> None:
        """An entry that the step itself writes is state, and not for the user to set."""
        if entry.section == "group":
            self._own_entries.add((self._group_index(entry), entry.key))

    def param_groups(self) -> list[dict[str, Any]]:
        """The optimizers' groups as plain values, with names in place of their parameters."""
        groups = []
        for index, group in enumerate(self._groups):
            values = {key: _plain(x) for key, x in group.items() if key != "params"}
            kept = {
                key: value
                for key, value in values.items()
                if is_plain(value) and (index, key) not in self._own_entries
            }
            found = (self.tensors.get(self.key_of(parameter)) for parameter in group["params"])
            groups.append({"params": [saved.name for saved in found if saved], **kept})
        return groups

    def require_separate(self, written: Container[str]) -> None:
        saved = [x for x in self.tensors.values() if id(x.tensor) not in self._rebound]
        located = (Located(i, span_of(x.tensor), x.name in written) for i, x in enumerate(saved))
        for first, second, _ in sorted(overlaps(located, SpanIndex())):
            raise shared_memory(saved[first].name, saved[second].name)


def shared_memory(first: str, second: str) -> ArtifactError:
    return ArtifactError(
        f"{first} and {second} share part of their memory, and the step writes to it, which a file "
        "cannot express. Give one of them memory of its own with .clone(), and trace again."
    )


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def random_state() -> list[int]:
    """The default generator's, so that a loaded step draws the seeds that a compiled one would."""
    state = torch.get_rng_state()
    left = int(state[8:12].view(torch.int32))
    words = state.view(torch.int64)[_TWISTER_START : _TWISTER_START + TWISTER_WORDS]
    return [*words.tolist(), TWISTER_WORDS + 1 - left]
