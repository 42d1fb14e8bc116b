"""Indexing by a named size, as in `x[:, length - 1]`, which PyTorch would fix to one value."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..scalars.sizes import size_of


def _axes_taken(item: Any) -> int | None:
    """How many axes an item of an index consumes, or None if it is a list or the like."""
    if item is None or item is Ellipsis or type(item) is bool:
        return 0
    if isinstance(item, Tensor):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if isinstance(item, int | slice) or size_of(item) is not None else None


def _items(index: Any) -> list[Any]:
    return [*tuple.__iter__(index)] if isinstance(index, tuple) else [index]


def has_named_item(index: Any) -> bool:
    return any(size_of(item) is not None for item in _items(index))


def _selected(x: Tensor, index: Any) -> tuple[Tensor, Any]:
    """Applies the named sizes in `index` first, as PyTorch does ints. Returns the rest too."""
    items = _items(index)
    if not has_named_item(index):
        return x, index
    taken: list[Any] = list(map(_axes_taken, items))
    if None in taken or sum(taken) > x.ndim or sum(item is Ellipsis for item in items) > 1:
        return x, index
    axis, skipped, rest = 0, x.ndim - sum(taken), []
    for item, count in zip(items, taken, strict=True):
        if size_of(item) is None:
            axis += skipped if item is Ellipsis else count
            rest.append(item)
        else:
            x = x.select(axis, item)
    return x, tuple(rest)


def _get_item(x: Tensor, index: Any) -> Tensor:
    return Tensor.__getitem__(*_selected(x, index))


def _set_item(x: Tensor, index: Any, value: Any) -> None:
    Tensor.__setitem__(*_selected(x, index), value)


SUBSCRIPTS = (_get_item.__code__, _set_item.__code__)
"""A frame that runs one of these stands for the user's own brackets."""


class NamedIndexing:
    """Indexes a tensor from outside the step, whose class has PyTorch's own subscripts."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Tensor:
        return _get_item(self._tensor, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        _set_item(self._tensor, index, value)


@functools.cache
def take_named_indices(cls: Any) -> None:
    cls.__getitem__, cls.__setitem__ = _get_item, _set_item
