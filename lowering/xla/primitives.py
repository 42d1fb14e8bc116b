"""Each IR primitive as `jax.lax`. A function takes operands by position and attributes by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array, lax

from ...ir import ops, types
from ...ir.registry import define
from ...ir.types import DType, Shape
from ...ir.value import Value, apply, results

_SAME_NAME = (
    "neg floor ceil exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan tanh "
    "asinh acosh atanh erf erfc lgamma real imag add sub mul div rem pow atan2 nextafter "
    "shift_left complex eq ne lt le select"
)
LOWERINGS: dict[str, Callable[..., Any]] = {name: getattr(lax, name) for name in _SAME_NAME.split()}


def lowers(name: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: LOWERINGS.update({name: function})


def _is_unsigned(x: Array) -> bool:
    return x.dtype.kind == "u"


LOWERINGS |= {
    "constant": lambda *, data: data,
    "iota": lambda *, shape: lax.iota(np.int64, shape[0]),
    "result": lambda whole, *, index: whole[index],
    "abs": lambda x: x if _is_unsigned(x) else lax.abs(x),
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    # XLA's float32 form loses digits near 1 and -1, which the gradient then magnifies.
    "erfinv": lambda x: lax.erf_inv(x.astype(np.float64)).astype(x.dtype),
    "sinh": lambda x: _hyperbolic(x, is_odd=True),
    "cosh": lambda x: _hyperbolic(x, is_odd=False),
    "not": lax.bitwise_not,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "maximum": lax.max,
    "minimum": lax.min,
    "shift_right": lambda x, by: (
        lax.shift_right_logical(x, by) if _is_unsigned(x) else lax.shift_right_arithmetic(x, by)
    ),
    "bitcast": lambda x, *, dtype: lax.bitcast_convert_type(x, dtype),
    "reshape": lambda x, *, shape: lax.reshape(x, shape),
    "transpose": lambda x, *, order: lax.transpose(x, order),
    "broadcast": lambda x, *, shape: lax.broadcast_in_dim(x, shape, tuple(range(x.ndim))),
    "concat": lambda *parts, axis: lax.concatenate(parts, axis),
    "pad": lambda x, fill, *, padding: lax.pad(x, fill, padding),
    "reverse": lambda x, *, axes: lax.rev(x, axes),
    "scan": lambda x, *, kind, axis: getattr(lax, f"cum{kind}")(x, axis),
    "arg_reduce": lambda x, *, kind, axis: getattr(lax, f"arg{kind}")(x, axis, np.int64),
    "fft": lambda x, *, kind, length: lax.fft(x, lax.FftType[kind.upper()], (length,)),
}


def _hyperbolic(x: Array, is_odd: bool) -> Array:
    """`sinh` or `cosh`. XLA's own add log(1/2) to a large argument, and lose its last digits."""
    function = lax.sinh if is_odd else lax.cosh
    if not types.is_float(x.dtype):
        return function(x)
    half = lax.full_like(x, 0.5)
    root = lax.exp(lax.abs(x) * half)
    large = (lax.sign(x) * half if is_odd else half) * root * root
    return lax.select(lax.abs(x) > 20, large, function(x))


@lowers("cast")
def _cast(x: Array, *, dtype: DType) -> Array:
    if types.is_float(x.dtype) and types.is_integer(dtype) and dtype.itemsize < 4:
        x = lax.convert_element_type(x, np.int64)  # XLA would saturate where PyTorch wraps.
    return lax.convert_element_type(x, dtype)


@lowers("slice")
def _slice(x: Array, *, region: ops.Region) -> Array:
    starts, _, steps = zip(*region, strict=True)
    limits = [start + max((count - 1) * step + 1, 0) for start, count, step in region]
    return lax.slice(x, starts, limits, steps)


@lowers("update_slice")
def _update_slice(x: Array, update: Array, *, region: ops.Region) -> Array:
    starts = [np.int64(start) for start, _, _ in region]
    if any(step > 1 for _, _, step in region):
        gaps = [(0, 0, step - 1) for _, _, step in region]
        chosen = lax.pad(lax.full(update.shape, True), np.False_, gaps)
        spread = lax.pad(update, np.zeros((), x.dtype), gaps)
        update = lax.select(chosen, spread, lax.dynamic_slice(x, starts, spread.shape))
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


def _index_vectors(indices: tuple[Array, ...]) -> Array:
    last = indices[0].ndim
    return lax.concatenate([lax.expand_dims(index, [last]) for index in indices], last)


def _kept_axes(x: Array, indices: tuple[Array, ...]) -> Shape:
    return tuple(range(indices[0].ndim, indices[0].ndim + x.ndim - len(indices)))


@lowers("gather")
def _gather(x: Array, *indices: Array, axes: Shape) -> Array:
    if x.size == 0:
        rest = (size for axis, size in enumerate(x.shape) if axis not in axes)
        return lax.full((*indices[0].shape, *rest), 0, x.dtype)
    numbers = lax.GatherDimensionNumbers(_kept_axes(x, indices), tuple(sorted(axes)), axes)
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return lax.gather(x, _index_vectors(indices), numbers, sizes, mode="clip")


@lowers("scatter")
def _scatter(x: Array, updates: Array, *indices: Array, axes: Shape, combine: str) -> Array:
    numbers = lax.ScatterDimensionNumbers(_kept_axes(x, indices), tuple(sorted(axes)), axes)
    if x.size == 0:
        return x
    # XLA's partitioner aborts on 64-bit indices, and JAX's mode="clip" would widen them to that.
    dtype = np.int32 if x.size < 2**31 else np.int64
    inside = tuple(
        lax.clamp(np.int64(0), index, np.int64(x.shape[axis] - 1)).astype(dtype)
        for index, axis in zip(indices, axes, strict=True)
    )
    scatter = lax.scatter if combine == "set" else getattr(lax, f"scatter_{combine}")
    return scatter(x, _index_vectors(inside), updates, numbers, mode="promise_in_bounds")


@lowers("in_range")
def _in_range(index: Array, *, low: int, high: int) -> Array:
    inside = lax.bitwise_and(lax.ge(index, np.int64(low)), lax.lt(index, np.int64(high)))
    return lax.reduce_and(inside, tuple(range(index.ndim)))


@lowers("reduce")
def _reduce(x: Array, *, kind: str, axes: Shape) -> Array:
    if x.dtype == types.BOOL:
        kind = "or" if kind == "max" else "and"
    return getattr(lax, f"reduce_{kind}")(x, axes)


@lowers("argsort")
def _argsort(x: Array, *, axis: int) -> Array:
    return lax.sort_key_val(x, lax.broadcasted_iota(np.int64, x.shape, axis), axis, True)[1]


@lowers("dot")
def _dot(a: Array, b: Array, *, contract: ops.AxisPairs, batch: ops.AxisPairs) -> Array:
    # HIGHEST keeps a GPU from multiplying float32 as TF32.
    return lax.dot_general(a, b, (contract, batch), lax.Precision.HIGHEST, types.widened(a.dtype))


define("barrier", lambda *operands: list(operands), lambda *operands: operands)
LOWERINGS["barrier"] = lambda *operands: lax.optimization_barrier(operands)


def barrier(*values: Value) -> tuple[Value, ...]:
    """An identity that XLA does not rewrite or fuse across. Its results wait for all operands."""
    return results(apply("barrier", *values))
