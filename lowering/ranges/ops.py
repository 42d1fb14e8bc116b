"""The ops of a padded graph that know where its real elements end.

Their attributes hold sizes. Their last operands are the numbers that the sizes are computed from,
one for each of the attribute `leaves`, so that no pass takes such an op for a constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...ir.errors import WholestepError
from ...ir.graph import Graph, Role
from ...ir.registry import define, require
from ...ir.sizes import Formula, Size, bind
from ...ir.sizes.expressions import dims_in
from ...ir.source import origin
from ...ir.traits import KEEPS_AXES, MOVEMENT
from ...ir.types import BOOL, INT64, Array, DType, Shape, TensorType
from ...ir.value import Value

SIZED = ("mask", "trim", "unpack", "pack")
RANGE_OPS = (*SIZED, "take")


class UnservedError(WholestepError):
    """The graph needs code for each shape. The message says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} at {origin.source}" if origin.source else reason)


class Limit(NamedTuple):
    """Holds for the positions along `axis` with `position // unit % size < extent`."""

    axis: int
    unit: int
    size: int
    extent: int
    """A `Size`, unless it is known at compile time."""

    @property
    def period(self) -> int:
        return self.unit * self.size


Box: TypeAlias = tuple[Limit, ...]
"""The positions for which all of the limits hold."""


def is_leaf(atom: Formula) -> bool:
    """Whether a call passes its value. Kernels compute the other atoms of a size."""
    if atom.op in ("floordiv", "mod"):
        top, bottom = atom.args
        return not (isinstance(top, Size) and type(bottom) is int and bottom > 0)
    return atom.op not in ("min", "max")


def leaves_of(sizes: Sequence[int]) -> tuple[Formula, ...]:
    def walk(size: Any) -> Iterator[Formula]:
        for atoms in size.terms if isinstance(size, Size) else ():
            for atom in atoms:
                if is_leaf(atom):
                    yield atom
                else:
                    yield from (leaf for arg in atom.args for leaf in walk(arg))

    found = {leaf for size in sizes for leaf in walk(size)} | dims_in(tuple(sizes))
    return tuple(sorted(found, key=str))


def numbers_of(node: Value) -> dict[Formula, Value]:
    """The number input that holds each leaf of a sized op."""
    leaves = node.attrs["leaves"]
    return dict(zip(leaves, node.operands[len(node.operands) - len(leaves) :], strict=True))


def _named(leaves: Sequence[Formula], numbers: Sequence[Any]) -> dict[str, int]:
    return {x.args[0]: int(n) for x, n in zip(leaves, numbers, strict=True) if x.op == "dim"}


def _unspecified(shape: Shape, dtype: DType) -> Array:
    """Padding that spoils whatever reads it: NaN in each float type."""
    byte = 1 if dtype == BOOL else 0xFF
    return np.full(math.prod(shape) * dtype.itemsize, byte, np.uint8).view(dtype).reshape(shape)


def _mask(x: Array, fill: Array, *numbers: Array, box: Box, leaves: Sequence[Formula]) -> Array:
    for axis, unit, size, extent in bind(box, _named(leaves, numbers)):
        holds = np.arange(x.shape[axis]) // unit % size < extent
        x = np.where(holds.reshape(-1, *[1] * (x.ndim - axis - 1)), x, fill)
    return x


def _trim(x: Array, *numbers: Array, **attrs: Any) -> Array:
    return _mask(x, _unspecified((), x.dtype), *numbers, **attrs)


def _unpack(
    x: Array, *numbers: Array, extents: Shape, shape: Shape, leaves: Sequence[Formula]
) -> Array:
    real, padded = bind(extents, _named(leaves, numbers)), _unspecified(shape, x.dtype)
    padded[tuple(map(slice, real))] = x.reshape(-1)[: math.prod(real)].reshape(real)
    return padded


def _pack(
    x: Array, *numbers: Array, extents: Shape, shape: Shape, leaves: Sequence[Formula]
) -> Array:
    real = x[tuple(map(slice, bind(extents, _named(leaves, numbers))))]
    dense = _unspecified(x.shape, x.dtype)
    dense.reshape(-1)[: real.size] = real.reshape(-1)
    return dense


def _infer_take(x: TensorType, index: TensorType, *, axis: int, box: Box) -> TensorType:
    require(index.dtype == INT64 and index.ndim == 1, "the index is not a vector of int64")
    return TensorType(x.dtype, (*x.shape[:axis], index.size, *x.shape[axis + 1 :]))


def _same_type(x: TensorType, *_: TensorType, **__: object) -> TensorType:
    return x


def _no_flops(*_: object, **__: object) -> int:
    return 0


# `x` inside the box, and the 0-d fill outside it.
define("mask", _same_type, _mask, traits=[MOVEMENT, KEEPS_AXES])
# `x` inside the box, and anything outside it. Liveness takes the hint, and drops the op.
define("trim", _same_type, _trim, traits=[MOVEMENT, KEEPS_AXES])
# An argument's memory holds a dense array of `extents`, and may end there. This pads it to `shape`.
# It has no traits, so that no pass moves another op between it and the argument.
define("unpack", _same_type, _unpack, flops=_no_flops)
# The inverse, for an output. The caller gets it as an array of `shape`.
define("pack", _same_type, _pack, flops=_no_flops)
# The elements at `index` along one axis. Those outside `box` are only ever picked for padding.
define(
    "take",
    _infer_take,
    lambda x, index, *, axis, box: np.take(x, index, axis, mode="clip"),
    traits=[MOVEMENT, KEEPS_AXES],
)


def has_run_time_sizes(graph: Graph) -> bool:
    return any(node.op in SIZED for node in graph.nodes)


def output_shapes(graph: Graph) -> Callable[[Sequence[float]], list[Shape]] | None:
    """From a call's numbers to the shapes of its outputs. None if they are the graph's own."""
    packed = [x for x in graph.outputs if x.op == "pack"]
    if not packed:
        return None
    position = {x: number for number, x in enumerate(graph.inputs_of(Role.NUMBER))}
    numbers = {leaf: x for node in packed for leaf, x in numbers_of(node).items()}
    names = {leaf.args[0]: position[x] for leaf, x in numbers.items() if leaf.op == "dim"}
    shapes = [x.attrs["shape"] if x.op == "pack" else x.shape for x in graph.outputs]
    distinct = list(dict.fromkeys(shapes))
    picks = [*map(distinct.index, shapes)]

    def at(given: Sequence[float]) -> list[Shape]:
        sizes: Mapping[str, Any] = {name: given[number] for name, number in names.items()}
        bound = [bind(shape, sizes) for shape in distinct]
        return [bound[pick] for pick in picks]

    return at
