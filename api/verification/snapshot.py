"""A copy of all that a step can change, which can be compared and put back."""

from __future__ import annotations

import collections
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..capture import internals
from ..capture.binding.optimizers import entries
from ..capture.binding.slots import contents
from ..capture.tracing.outer import stored_items
from ..ir.program.origins import MISSING
from .reachable import ATOMS, GENERATORS, Reachable, Table


class SavedTensor:
    def __init__(self, tensor: Tensor, earlier: SavedTensor | None) -> None:
        self.tensor, self._memory = tensor, tensor.detach()
        # Snapshots share what has not changed, so frozen weights are copied only once.
        is_unchanged = earlier is not None and _same_bits(tensor, earlier.contents)
        self.contents: Tensor = (
            earlier.contents if earlier and is_unchanged else tensor.detach().clone()
        )
        self._version, self._requires_grad = internals.version(tensor), tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None

    def restore(self) -> None:
        tensor, memory = self.tensor, self._memory
        if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
            tensor.data = memory
        overwrite(tensor, self.contents)
        if self._version is not None:  # So that a pending backward pass still runs.
            internals.set_version(tensor, self._version)
        if tensor.is_leaf:
            if tensor.requires_grad != self._requires_grad:
                tensor.requires_grad_(self._requires_grad)
            tensor.grad = self.grad


def overwrite(tensor: Tensor, new: Tensor) -> None:
    """Memory that already holds `new` is left alone, since it may be read-only."""
    if not _same_bits(tensor, new):
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach()[distinct].copy_(new[distinct])


def _same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)

    same_type = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return same_type and torch.equal(bits(a), bits(b))


def _has_contents(value: Any) -> bool:
    if not isinstance(value, Tensor) or is_lazy(value):
        return False
    if internals.is_wrapper(type(value)) and not value.requires_grad:
        return False  # The tensors inside it have them, and are reached as its attributes.
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


class Snapshot:
    """Everything that `function` and `roots` lead to, and the global random generators."""

    def __init__(
        self,
        function: Callable[..., Any],
        roots: Mapping[str, Any],
        earlier: Snapshot | None = None,
    ) -> None:
        found = Reachable(function, roots.items())
        self.labels, reached = found.labels, list(found.objects.values())
        optimizers = [x for x in reached if isinstance(x, Optimizer)]
        self._tables = [*found.tables, *(x for y in optimizers for x in _optimizer_tables(y))]
        arrays = (x for x in reached if isinstance(x, np.ndarray) and x.flags.writeable)
        self._arrays = [(x, x.copy()) for x in arrays]
        generators = [torch.default_generator, random, np.random]
        generators += [x for x in reached if isinstance(x, GENERATORS)]
        self._rewinders = list(map(_rewinder, generators))

        held = ((x.label_of(key), value) for x in found.tables for key, value in x.before.items())
        named = [*held, *self._in_optimizers(optimizers), *roots.items()]
        self.values = _by_unique_name(x for name, value in named for x in _leaves(name, value))
        """The tensors, arrays and plain values, by names that another snapshot also uses."""
        self._saved: dict[int, SavedTensor] = {}
        pending = [*reached, *self.values.values()]
        for tensor in pending:
            if _has_contents(tensor) and id(tensor) not in self._saved:
                before = earlier._saved.get(id(tensor)) if earlier else None
                saved = self._saved[id(tensor)] = SavedTensor(tensor, before)
                pending.append(saved.grad)

    def _in_optimizers(self, optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, Any]]:
        for optimizer in optimizers:
            name = self.labels[id(optimizer)]
            groups = optimizer.param_groups
            parameters = [p for group in groups for p in group["params"]]
            yield f"{name}.params", tuple(parameters)
            for entry, value in entries(optimizer):
                if entry.section == "group":
                    yield f"{name}.param_groups[{entry.where}][{entry.key!r}]", value
                elif entry.section == "state":
                    owner = self.labels.get(id(entry.where), "")
                    yield f"{name}.state[{owner}][{entry.key!r}]", value

    def contents(self) -> dict[str, Any]:
        """`values` and their gradients as they were then. An alias has the same copy."""
        arrays = {id(array): copy for array, copy in self._arrays}
        found = {}
        for name, value in self.values.items():
            saved = self._saved.get(id(value))
            found[name] = arrays.get(id(value), value) if saved is None else saved.contents
            if saved is not None and id(saved.grad) in self._saved:
                found[f"{name}.grad"] = self._saved[id(saved.grad)].contents
        return found

    def tensors(self) -> list[Tensor]:
        return [saved.tensor for saved in self._saved.values()]

    def restore(self) -> None:
        for table in self._tables:
            table.restore()
        for saved in self._saved.values():
            saved.restore()
        for array, copy in self._arrays:
            array[...] = copy
        for rewind in self._rewinders:
            rewind()

    def load_tensors(self, other: Snapshot) -> None:
        """Gives each live tensor the contents that its namesake has in `other`."""
        theirs = other.contents()
        for name, tensor in self.values.items():
            if (saved := self._saved.get(id(tensor))) is not None:
                for key, ours in ((name, tensor), (f"{name}.grad", saved.grad)):
                    new = theirs.get(key)
                    if ours is None or not _has_contents(ours):
                        continue
                    if isinstance(new, Tensor) and new.shape == ours.shape:
                        overwrite(ours, new)


def _optimizer_tables(optimizer: Optimizer) -> list[Table]:
    held = [vars(optimizer), optimizer.param_groups, optimizer.state]
    held += [*optimizer.param_groups, *optimizer.state.values()]
    return [Table(x, contents(x)) for x in held if isinstance(x, dict | list)]


def _rewinder(generator: Any) -> Callable[[], None]:
    if isinstance(generator, random.SystemRandom):
        return lambda: None
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
        return lambda: setattr(generator.bit_generator, "state", state)
    get, put = (
        ("getstate", "setstate") if hasattr(generator, "getstate") else ("get_state", "set_state")
    )
    state = getattr(generator, get)()
    return lambda: getattr(generator, put)(state)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple):
        for index, item in enumerate(stored_items(value)):
            yield from _leaves(f"{name}[{index}]", item)
    elif value is not MISSING and (isinstance(value, (*ATOMS, np.ndarray)) or _has_contents(value)):
        yield name, value


def _by_unique_name(named: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    counts: collections.Counter[str] = collections.Counter()
    unique = {}
    for name, value in named:
        counts[name] += 1
        unique[name if counts[name] == 1 else f"{name} ({counts[name]})"] = value
    return unique
