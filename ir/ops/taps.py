"""Linear maps along one axis in which each output mixes a few inputs, known from the sizes."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from .. import ops
from ..types import INT64, Array
from ..value import Value

# Up to this many, taps are added one by one, which fuses into a single loop.
_MAX_UNROLLED = 4


class Taps(NamedTuple):
    """Each field is [outputs, taps]. A source of -1 marks a tap that is not there."""

    source: Array
    weight: Array | None = None

    def transposed(self, inputs: int) -> Taps:
        """The adjoint map, as taps again, so that a gradient needs no scatter."""
        rows, columns = np.nonzero(self.source >= 0)
        order = np.argsort(self.source[rows, columns], kind="stable")
        rows, columns = rows[order], columns[order]
        sources = self.source[rows, columns]
        slots = np.arange(len(sources)) - np.searchsorted(sources, sources)
        index = np.full((inputs, slots.max(initial=0) + 1), -1)
        index[sources, slots] = rows
        if self.weight is None:
            return Taps(index)
        weight = np.zeros(index.shape)
        weight[sources, slots] = self.weight[rows, columns]
        return Taps(index, weight)

    def apply(self, x: Value, axis: int) -> Value:
        """Maps `x` along `axis`, which must be negative: it counts from the end."""
        outputs, count = self.source.shape
        before, after = x.shape[:axis], x.shape[x.ndim + axis + 1 :]
        if count > _MAX_UNROLLED or np.array_equal(self.source.ravel(), np.arange(x.shape[axis])):
            total = self._terms(x, axis, slice(None))
            total = ops.reduce_sum(total, [axis]) if count > 1 else total
        else:
            terms = (self._terms(x, axis, slice(tap, tap + 1)) for tap in range(count))
            total = functools.reduce(ops.add, terms)
        return ops.reshape(total, (*before, outputs, *after))

    def _terms(self, x: Value, axis: int, chosen: slice) -> Value:
        index = self.source[:, chosen]
        shape = (*index.shape, *[1] * (-axis - 1))
        terms = _take(x, np.maximum(index, 0).ravel(), axis)
        terms = ops.reshape(terms, (*x.shape[:axis], *index.shape, *x.shape[x.ndim + axis + 1 :]))
        if self.weight is not None:
            terms = terms * ops.constant(self.weight[:, chosen].reshape(shape), x.dtype)
        if (index < 0).any():  # A weight of 0 would let a NaN through.
            terms = ops.select(ops.constant(index.reshape(shape) >= 0), terms, 0)
        return terms


def _take(x: Value, index: Array, axis: int) -> Value:
    """Picks `index` along `axis`. The caller must reshape the result: it may have an axis more."""
    size = x.shape[axis]
    repeats = len(index) // max(size, 1)
    if np.array_equal(index, np.arange(size).repeat(repeats)):
        shape = list(ops.unsqueeze(x, axis).shape)
        shape[axis] = repeats
        return ops.broadcast(ops.unsqueeze(x, axis), shape)
    return ops.move_axis(ops.gather(x, [ops.constant(index, INT64)], [x.ndim + axis]), 0, axis)
