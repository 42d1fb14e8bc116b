"""The geometry of views with named sizes.

The meta kernel has accepted the arguments at the example's sizes. Each comparison here adds a
constraint, which other sizes must meet to use the same graph.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ...ir.ops.strided import Geometry
from ...ir.sizes import Size, example_of, maximum
from ...ir.sizes.expressions import assuming, compute, decide
from ..internals import OpPacket

aten = torch.ops.aten
F = TypeVar("F", bound=Callable[..., Any])
VIEWS: dict[OpPacket, Callable[..., Any]] = {}


def _view(*packets: OpPacket) -> Callable[[F], F]:
    def register(function: F) -> F:
        VIEWS.update(dict.fromkeys(packets, function))
        return function

    return register


def same(a: int, b: int) -> bool:
    """Whether they are equal in the example, adding a constraint if that depends on the sizes."""
    return decide(compute("eq", a, b))


def _axes(x: Geometry) -> list[tuple[int, int]]:
    return list(zip(x.shape, x.strides, strict=True))


def _of(axes: Sequence[tuple[int, int]], offset: int) -> Geometry:
    return Geometry(tuple(n for n, _ in axes), tuple(stride for _, stride in axes), offset)


@_view(aten.alias, aten.detach, aten.lift_fresh)
def _alias(x: Geometry) -> Geometry:
    return x


@_view(aten.permute)
def _permute(x: Geometry, order: Sequence[int]) -> Geometry:
    return _of([_axes(x)[axis] for axis in order], x.offset)


@_view(aten.transpose, aten.transpose_)
def _transpose(x: Geometry, a: int, b: int) -> Geometry:
    axes = _axes(x)
    if axes:
        axes[a], axes[b] = axes[b], axes[a]
    return _of(axes, x.offset)


@_view(aten.t, aten.t_)
def _matrix_transpose(x: Geometry) -> Geometry:
    return _transpose(x, 0, -1)


@_view(aten.unsqueeze, aten.unsqueeze_)
def _unsqueeze(x: Geometry, axis: int) -> Geometry:
    axes, axis = _axes(x), axis % (len(x.shape) + 1)
    axes.insert(axis, (1, math.prod(axes[axis]) if axis < len(axes) else 1))
    return _of(axes, x.offset)


@_view(aten.squeeze, aten.squeeze_)
def _squeeze(x: Geometry, dims: int | Sequence[int] | None = None) -> Geometry:
    count = len(x.shape)
    dims = range(count) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {axis % count for axis in dims if count and same(x.shape[axis], 1)}
    return _of([pair for axis, pair in enumerate(_axes(x)) if axis not in dropped], x.offset)


@_view(aten.expand)
def _expand(x: Geometry, shape: Sequence[int], implicit: bool = False) -> Geometry:
    axes = [(1, 0)] * (len(shape) - len(x.shape)) + _axes(x)
    for axis, (wanted, (size, _)) in enumerate(zip(shape, axes, strict=True)):
        if wanted < 0 or wanted == size:
            continue
        if size == 1 or example_of(size) != example_of(wanted):
            same(size, 1)
            axes[axis] = wanted, 0
        else:
            same(size, wanted)
    return _of(axes, x.offset)


@_view(aten.select)
def _select(x: Geometry, axis: int, index: int) -> Geometry:
    axes = _axes(x)
    size, stride = axes.pop(axis)
    index = index + size if index < 0 else index
    decide(compute("and", compute("le", 0, index), compute("lt", index, size)))
    return _of(axes, x.offset + index * stride)


def _narrow(x: Geometry, axis: int, start: int, count: int, step: int = 1) -> Geometry:
    axes = _axes(x)
    axes[axis] = count, x.strides[axis] * step
    return _of(axes, x.offset + start * x.strides[axis])


def _lesser(a: int, b: int) -> int:
    assert assuming.facts is not None
    return assuming.facts.extreme("min", a, b)


_WHOLE_AXIS = 1 << 62


@_view(aten.slice)
def _slice(x: Geometry, axis: int, start: int | None, end: int | None, step: int) -> Geometry:
    size = x.shape[axis]

    def clamped(index: int, is_start: bool) -> int:
        if isinstance(index, int) and abs(index) >= _WHOLE_AXIS:
            return size if index > 0 else 0
        # For `table[:n]`, constrain n <= 512: a size of min(n, 512) would not match any other n.
        limits = not isinstance(size, Size) or isinstance(index, Size)
        if index < 0:
            return index + size if limits and index + size >= 0 else size - _lesser(-index, size)
        return index if (limits or is_start) and index <= size else _lesser(index, size)

    first = 0 if start is None else clamped(start, True)
    last = size if end is None else clamped(end, False)
    return _narrow(x, axis, first, (last - first + step - 1) // step if first < last else 0, step)


@_view(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(x: Geometry, counts: Sequence[int], axis: int) -> list[Geometry]:
    same(sum(counts), x.shape[axis])
    return [_narrow(x, axis, sum(counts[:index]), count) for index, count in enumerate(counts)]


@_view(aten.split, aten.unsafe_split)
def _split(x: Geometry, count: int, axis: int) -> list[Geometry]:
    size = x.shape[axis]
    full = max(example_of(size) - 1, 0) // max(example_of(count), 1)
    decide(
        compute("and", compute("lt", full * count, size), compute("le", size, full * count + count))
    )
    return _split_with_sizes(x, [*[count] * full, size - full * count], axis)


@_view(aten.unbind)
def _unbind(x: Geometry, axis: int) -> list[Geometry]:
    return [_select(x, axis, index) for index in range(x.shape[axis])]


@_view(aten.diagonal)
def _diagonal(x: Geometry, above: int, a: int, b: int) -> Geometry:
    a, b = a % len(x.shape), b % len(x.shape)
    down, right = (0, above) if above >= 0 else (-above, 0)
    count = maximum(_lesser(x.shape[a] - down, x.shape[b] - right), 0)
    rest = [pair for axis, pair in enumerate(_axes(x)) if axis not in (a, b)]
    offset = x.offset + down * x.strides[a] + right * x.strides[b]
    return _of([*rest, (count, x.strides[a] + x.strides[b])], offset)


@_view(aten.unfold)
def _unfold(x: Geometry, axis: int, width: int, step: int) -> Geometry:
    windows = _narrow(x, axis, 0, (x.shape[axis] - width) // step + 1, step)
    return _of([*_axes(windows), (width, x.strides[axis])], x.offset)


@_view(aten.as_strided, aten.as_strided_, aten._reshape_alias)
def _as_strided(
    x: Geometry, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Geometry:
    return Geometry(tuple(shape), tuple(strides), x.offset if offset is None else offset)


@_view(aten.view, aten._unsafe_view)
def _reshape(x: Geometry, wanted: Any) -> Any:
    if isinstance(wanted, torch.dtype):
        return NotImplemented
    shape, total = list(wanted), math.prod(x.shape)
    for axis, size in enumerate(shape):
        if size < 0:
            others = math.prod(shape[:axis] + shape[axis + 1 :])
            same(total % others, 0)
            shape[axis] = total // others
    same(math.prod(shape), total)
    if 0 in x.shape:
        return Geometry.contiguous(tuple(shape))._replace(offset=x.offset)
    for equal in (lambda a, b: a == b, same):
        if (strides := _strides_for(x, shape, equal)) is not None:
            return Geometry(tuple(shape), strides, x.offset)
    raise RuntimeError(f"a view of {x.shape} as {tuple(shape)} needs a copy at other sizes")


def _strides_for(
    x: Geometry, shape: Sequence[int], equal: Callable[[int, int], bool]
) -> tuple[int, ...] | None:
    runs: list[tuple[int, int]] = []  # Stretches of contiguous axes, outermost first.
    for count, stride in _axes(x):
        if not equal(count, 1):
            joins = runs and equal(runs[-1][1], count * stride)
            runs.append((count * runs.pop()[0] if joins else count, stride))
    strides, taken = [], 1
    count, stride = runs.pop() if runs else (1, 1)
    for size in reversed(shape):
        if runs and size != 1 and equal(taken, count):
            (count, stride), taken = runs.pop(), 1
        strides.append(taken * stride)
        taken *= size
    return None if runs or not equal(taken, count) else tuple(reversed(strides))
