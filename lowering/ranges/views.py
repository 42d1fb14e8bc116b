"""Reads and writes through a view with named sizes.

Most views keep to whole runs of the padded memory, and so are static views of it. The others
compute each row's address.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ...ir import ops
from ...ir.ops import strided
from ...ir.ops.strided import Geometry
from ...ir.patterns import under_broadcast
from ...ir.sizes import Size, example_of
from ...ir.sizes.arithmetic import compute, content, exact_quotient
from ...ir.types import BOOL, Shape, strides_of
from ...ir.value import Value
from .arrays import Arrays, Factors, Padded, fitted, plain, runs, runs_of


class _Step(NamedTuple):
    """One factor of a view's axis, which moves along one run of the memory."""

    length: int
    run: int
    stride: int


class _Static(NamedTuple):
    """A view as a static view of the padded memory."""

    memory: Value
    """One axis for each run, long enough for the view's padding too."""
    view: Geometry
    """One axis for each step."""
    steps: list[_Step]
    axes: tuple[Factors, ...]
    conditions: list[Any]


def region_view(shape: Shape, region: ops.Region) -> Geometry:
    starts, counts, steps = zip(*region, strict=True)
    strides = strides_of(shape)
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return Geometry(counts, tuple(a * b for a, b in zip(steps, strides, strict=True)), offset)


def _multiple(a: int, b: int) -> int | None:
    """`a / b`, if that is the same whole number at all sizes."""
    quotient = exact_quotient(a, b)
    return None if isinstance(quotient, Size) else quotient


def _steps(count: int, stride: int, held: Factors) -> list[_Step] | None:
    if count == 1 or stride == 0:
        return [_Step(count, 0, 0)]
    for run, unit in enumerate(strides_of(held)):
        if (step := _multiple(stride, unit)) is not None and step > 0:
            across = exact_quotient(held[run], step) if run else None
            rest = None if across is None else exact_quotient(count, across)
            if across is None or rest is None or rest == 1:
                return [_Step(count, run, step)]
            outer = _steps(rest, unit * held[run], held)
            return outer and [*outer, _Step(across, run, step)]
    return None


def _starts(offset: int, held: Factors) -> list[int] | None:
    """The offset as a static position along each run."""
    starts = []
    for unit in strides_of(held):
        if isinstance(unit, Size):
            (atoms, factor), *_ = unit.terms.items()
            start = offset.terms.get(atoms, 0) // factor if isinstance(offset, Size) else 0
        else:
            start = offset
        if isinstance(start, Size) or start < 0:
            return None
        starts.append(start)
        offset -= start * unit
    return starts


def _as_static(arrays: Arrays, memory: Padded, view: Geometry) -> _Static | None:
    held = runs_of(memory.axes)
    by_axis = [_steps(*pair, held) for pair in zip(view.shape, view.strides, strict=True)]
    starts = _starts(view.offset, held)
    if starts is None or None in by_axis:
        return None
    steps = [step for own in by_axis for step in own or ()]
    conditions, lengths = [], []
    for run, (start, length) in enumerate(zip(starts, held, strict=True)):
        own = [step for step in steps if step.run == run]
        conditions.append(compute("lt", start + sum((n - 1) * x for n, _, x in own), length))
        reach = start + sum((arrays.capacity(n) - 1) * x for n, _, x in own) + 1
        lengths.append(max(arrays.capacity(length), reach + -reach % content(length)))
    if not all(map(example_of, conditions)):
        return None
    units = strides_of(tuple(lengths))
    padded = Geometry(
        arrays.capacities_of(step.length for step in steps),
        tuple(step.stride * units[step.run] for step in steps),
        sum(start * unit for start, unit in zip(starts, units, strict=True)),
    )
    grid = fitted(ops.reshape(memory.value, arrays.capacities_of(held)), tuple(lengths))
    axes = tuple(runs(step.length for step in own or ()) for own in by_axis)
    return _Static(grid, padded, steps, axes, conditions)


def _addresses(arrays: Arrays, memory: Padded, view: Geometry) -> tuple[Padded, Value]:
    """The memory as rows, and the real row for each of the view's, with the view's axes.

    The padding repeats the last real row of each axis.
    """
    shape, strides, offset = view
    width = 1
    if shape and strides[-1] == 1 and not isinstance(shape[-1], Size):
        spans = shape[-1], *strides[:-1], offset, runs_of(memory.axes)[-1]
        width = math.gcd(*map(content, spans))
        shape, strides = (*shape[:-1], shape[-1] // width), (*strides[:-1], width)
    terms = []
    for axis, (count, stride) in enumerate(zip(shape, strides, strict=True)):
        index = ops.minimum(ops.iota(arrays.capacity(count)), arrays.number(count - 1))
        terms.append(ops.along(index * arrays.number(stride // width), axis, len(shape)))
    rows = functools.reduce(ops.add, terms, arrays.number(offset // width))
    return arrays.as_rows(memory, width), rows


def _is_inside(memory: Padded, view: Geometry) -> list[Any]:
    lowest = [compute("le", 0, x) for x in (view.offset, *view.strides)]
    return [*lowest, compute("le", view.offset + view.span, math.prod(memory.shape))]


def read(arrays: Arrays, memory: Padded, view: Geometry) -> tuple[Padded, list[Any]]:
    """The view's elements, and the conditions on the sizes under which these are right."""
    if (found := _as_static(arrays, memory, view)) is not None:
        value = ops.reshape(strided.read(found.memory, found.view), arrays.padded_shape(found.axes))
        return Padded(value, found.axes), found.conditions
    rows, index = _addresses(arrays, memory, view)
    picked = arrays.take(rows, 0, ops.flatten(index), (index.size,)).value
    value = ops.reshape(picked, arrays.capacities_of(view.shape))
    return Padded(value, plain(view.shape)), _is_inside(memory, view)


def write(arrays: Arrays, memory: Padded, view: Geometry, new: Padded) -> tuple[Padded, list[Any]]:
    """The memory after the write, and the conditions as for `read`."""
    found = _as_static(arrays, memory, view)
    if found is None or found.view.interleaves() or found.view.repeats_elements():
        return _scattered(arrays, memory, view, new), _is_inside(memory, view)
    held = runs_of(memory.axes)
    counts = plain(tuple(step.length for step in found.steps))
    value = arrays.conformed(new, dict(enumerate(found.axes))).value
    update = Padded(ops.reshape(value, found.view.shape), counts)
    # Unless an axis fills its run, its padding would land on real elements, which have to stay.
    short = [a for a, (n, run, stride) in enumerate(found.steps) if n * stride != held[run]]
    if (fill := under_broadcast(memory.value)).ndim == 0:
        value = arrays.masked(update, short, fill)
    elif arrays.box(update, short):
        is_real = arrays.masked(Padded(ops.full(found.view.shape, True, BOOL), counts), short)
        old = strided.read(found.memory, found.view)
        value = ops.select(is_real, arrays.masked(update, short), old)
    else:
        value = update.value
    grid = ops.reshape(strided.write(found.memory, found.view, value), found.memory.shape)
    value = ops.reshape(fitted(grid, arrays.capacities_of(held)), memory.value.shape)
    return memory._replace(value=value), found.conditions


def _scattered(arrays: Arrays, memory: Padded, view: Geometry, new: Padded) -> Padded:
    rows, index = _addresses(arrays, memory, view)
    new = arrays.conformed(new, dict(enumerate(plain(view.shape))))
    updates = repeating_last(arrays, new, range(len(view.shape))).value
    updates = ops.reshape(updates, (*index.shape, rows.value.shape[1]))
    value = ops.scatter(rows.value, updates, [arrays.positions(index, rows.axes[0])], [0])
    return memory._replace(value=ops.reshape(value, memory.value.shape))


def repeating_last(arrays: Arrays, x: Padded, axes: range) -> Padded:
    """Fills the padding of `axes` with the last real element, which a scatter may write twice."""
    for axis in axes:
        if isinstance(size := x.shape[axis], Size):
            x = arrays.take(x, axis, ops.iota(arrays.capacity(size)), (size,))
    return x
