"""Softmax and the norms, as composites."""

from __future__ import annotations

from collections.abc import Iterable

from ..registry import define
from ..types import Shape, TensorType
from ..value import Value, apply, results
from .elementwise import exp, log
from .reduction import mean, reduce, reduce_sum


def _softmax(x: Value, *, axis: int) -> Value:
    weights = exp(x - reduce("max", x, [axis], keep=True))
    return weights * (1 / reduce_sum(weights, [axis], keep=True))


def _log_softmax(x: Value, *, axis: int) -> Value:
    shifted = x - reduce("max", x, [axis], keep=True)
    return shifted - log(reduce_sum(exp(shifted), [axis], keep=True))


def _infer_moments(x: TensorType, *, axes: Shape) -> list[TensorType]:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return [TensorType(x.dtype, shape)] * 2


def _moments(x: Value, *, axes: Shape) -> tuple[Value, Value]:
    # Two passes: the mean of squares less the squared mean cancels when the mean is large.
    centre = mean(x, axes, keep=True)
    deviation = x - centre
    return centre, mean(deviation * deviation, axes, keep=True)


def _normalize_grad(grad: Value, normalized: Value, *, axes: Shape) -> Value:
    projection = mean(grad * normalized, axes, keep=True)
    return grad - mean(grad, axes, keep=True) - normalized * projection


define("softmax", lambda x, *, axis: x, expand=_softmax)
define("log_softmax", lambda x, *, axis: x, expand=_log_softmax)
define("moments", _infer_moments, expand=_moments)
define("normalize_grad", lambda grad, normalized, *, axes: grad, expand=_normalize_grad)


def softmax(x: Value, axis: int) -> Value:
    return apply("softmax", x, axis=axis % x.ndim)


def log_softmax(x: Value, axis: int) -> Value:
    return apply("log_softmax", x, axis=axis % x.ndim)


def moments(x: Value, axes: Iterable[int]) -> tuple[Value, ...]:
    """The mean and the biased variance over `axes`, which keep size 1."""
    return results(apply("moments", x, axes=tuple(axes)))


def normalize_grad(grad: Value, normalized: Value, axes: Iterable[int]) -> Value:
    """The gradient through `normalized = (x - mean) / deviation`, times that deviation."""
    return apply("normalize_grad", grad, normalized, axes=tuple(axes))
