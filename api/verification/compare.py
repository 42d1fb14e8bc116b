"""Whether two sets of named values differ by more than rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from torch import Tensor

from ..ir.types import FLOAT32, Array, DType, TensorType, kind, widened
from ..runtime.arrays import as_array, numpy_dtype

Values = Mapping[str, Any]
BLUR_SHARES = (0.0, 1.0, 0.5)
"""One run with other rounding for each."""
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float64": 1e-9, "complex128": 1e-9}
_SINGLE_TOLERANCE = 1e-4
_TIMES_THE_SPREAD = 3
_SAMPLED = 10_000


class Mismatch(NamedTuple):
    name: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.detail}"


def mismatches(
    expected: Values,
    actual: Values,
    reruns: Iterable[Values] = (),
    before: Values | None = None,
) -> list[Mismatch]:
    """`reruns` give `expected` again with other rounding, and are drawn only while needed.

    No fixed tolerance can do: Adam turns a gradient that is all rounding into a full step. So a
    value may differ by a few times what the reruns do. With `before`, its change is what counts.
    """
    pairs: dict[tuple[int, int, str], _Pair] = {}
    for name in {**expected, **actual}:
        wanted, got = expected.get(name), actual.get(name)
        key = id(wanted), id(got), "" if isinstance(wanted, Tensor) else name
        if key not in pairs:  # One tensor may have several names.
            # A gradient is made anew, and is no change from the last one.
            old = None if name.endswith(".grad") else (before or {}).get(name)
            pairs[key] = _Pair(name, wanted, got, old)
    failing = [pair for pair in pairs.values() if not pair.agrees()]
    reruns = iter(reruns)
    while any(pair.error < math.inf for pair in failing) and (again := next(reruns, None)):
        failing = [pair for pair in failing if not pair.agrees(again.get(pair.name))]
    return [Mismatch(pair.name, pair.detail()) for pair in failing]


class _Pair:
    def __init__(self, name: str, expected: Any, actual: Any, before: Any) -> None:
        self.name, self._expected, self._actual, self._before = name, expected, actual, before
        self.error = self._distance(actual)

    def agrees(self, rerun: Any = None) -> bool:
        spread = 0.0 if rerun is None else self._distance(rerun)
        allowed = _tolerance(self._expected) + _TIMES_THE_SPREAD * spread
        return self.error <= allowed < math.inf

    def _distance(self, other: Any) -> float:
        """The largest relative error of floats, or how many integers differ."""
        if _type_of(other) != _type_of(self._expected):
            return math.inf
        if _array(other) is None:
            return 0 if other == self._expected else math.inf
        errors = self._errors(other)
        return float(errors.sum() if errors.dtype == bool else errors.max(initial=0))

    def _errors(self, other: Any) -> Array:
        expected, actual = (_elements(x) for x in (self._expected, other))
        dtype = expected.dtype
        if kind(dtype) not in "fc":
            return expected != actual
        expected, actual = _wide(expected), _wide(actual)
        with np.errstate(all="ignore"):
            size = np.abs(expected)
            if _type_of(self._before) == _type_of(self._expected):
                last_digits = 4 * float(ml_dtypes.finfo(dtype).eps) / _tolerance(self._expected)
                change = np.abs(expected - _wide(_elements(self._before)))
                size = np.fmin(size, change + last_digits * size)
            # Some back ends flush denormal numbers to zero.
            floor = float(ml_dtypes.finfo(dtype).tiny) / _tolerance(self._expected)
            errors = np.abs(actual - expected) / (size + _typical(size) + floor)
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(same, 0, np.nan_to_num(errors, nan=math.inf, posinf=math.inf))

    def detail(self) -> str:
        expected, actual = self._expected, self._actual
        if not isinstance(expected, Tensor | np.ndarray) or _type_of(expected) != _type_of(actual):
            return f"{_shown(actual)}, where {_shown(expected)} is expected"
        errors = self._errors(actual)
        worst = np.unravel_index(errors.argmax(), errors.shape)
        got, wanted = (_elements(x)[worst] for x in (actual, expected))
        values = f"{got!s}, where {wanted!s} is expected"
        if not expected.ndim:
            return values
        count = np.count_nonzero(errors > _tolerance(expected))
        return f"{count} of {errors.size} elements differ; {list(map(int, worst))} is {values}"


def _array(value: Any) -> Array | None:
    if isinstance(value, Tensor):
        return as_array(value.detach().resolve_conj().resolve_neg().cpu())
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return np.asarray(value) if is_numeric or isinstance(value, float | complex) else None


def _elements(value: Any) -> Array:
    array = _array(value)
    assert array is not None
    return np.atleast_1d(array)


def _type_of(value: Any) -> object:
    if isinstance(value, Tensor | np.ndarray):
        return value.dtype, tuple(value.shape)
    return type(value)


def _shown(value: Any) -> str:
    if isinstance(value, Tensor) and (array := _array(value)) is not None:
        return f"a tensor of {TensorType(array.dtype, array.shape)}"
    return repr(value)


def _tolerance(value: Any) -> float:
    """A Python float is likely to have come from a float32 tensor."""
    dtype: DType | None = FLOAT32 if isinstance(value, float | complex) else None
    if isinstance(value, Tensor):
        dtype = numpy_dtype(value.dtype)
    elif isinstance(value, np.ndarray):
        dtype = value.dtype
    if dtype is None or kind(dtype) not in "fc":
        return 0
    return _TOLERANCES.get(dtype.name, _SINGLE_TOLERANCE)


def _wide(array: Array) -> Array:
    return array.astype(np.result_type(widened(array.dtype), np.float64))


def _typical(sizes: Array) -> float:
    """The median, since a mask of -1e38 would swamp a mean or a maximum."""
    sizes = sizes[(sizes > 0) & (sizes < math.inf)]
    return float(np.median(sizes[:: 1 + sizes.size // _SAMPLED])) if sizes.size else 0
