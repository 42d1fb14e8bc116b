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
"""Each gives one rerun with perturbed rounding: `blur` sets the last bits to this share."""
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float64": 1e-9, "complex128": 1e-9}
_FLOAT32_TOLERANCE = 1e-4
_SPREAD_FACTOR = 3
_MEDIAN_SAMPLE_SIZE = 10_000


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
    """The values of `actual` that differ from `expected` by more than rounding explains.

    No fixed tolerance is enough: Adam turns a gradient that is only rounding noise into a full
    step. So a value may also differ by a few times as much as it does in `reruns`, which repeat
    `expected` with perturbed rounding and are consumed only while some value still fails. For a
    value that is in `before`, the error is relative to its change, so a wrong small update shows.
    """
    pairs: dict[tuple[int, int, str], _Pair] = {}
    for name in {**expected, **actual}:
        wanted, got = expected.get(name), actual.get(name)
        key = id(wanted), id(got), "" if isinstance(wanted, Tensor) else name
        if key not in pairs:  # One tensor may have several names.
            # Each step computes a gradient afresh, so its change means nothing.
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
        self._tolerance = _tolerance(expected)
        self.error = self._distance(actual)

    def agrees(self, rerun: Any = None) -> bool:
        spread = 0.0 if rerun is None else self._distance(rerun)
        allowed = self._tolerance + _SPREAD_FACTOR * spread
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
            scale = np.abs(expected)
            if _type_of(self._before) == _type_of(self._expected):
                last_digits = 4 * float(ml_dtypes.finfo(dtype).eps) / self._tolerance
                change = np.abs(expected - _wide(_elements(self._before)))
                scale = np.fmin(scale, change + last_digits * scale)
            # Some back ends flush denormal numbers to zero.
            floor = float(ml_dtypes.finfo(dtype).tiny) / self._tolerance
            errors = np.abs(actual - expected) / (scale + _typical(scale) + floor)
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
        count = np.count_nonzero(errors > self._tolerance)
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
    """The relative error allowed. A Python float gets float32's, as it likely came from one."""
    dtype: DType | None = FLOAT32 if isinstance(value, float | complex) else None
    if isinstance(value, Tensor):
        dtype = numpy_dtype(value.dtype)
    elif isinstance(value, np.ndarray):
        dtype = value.dtype
    if dtype is None or kind(dtype) not in "fc":
        return 0
    return _TOLERANCES.get(dtype.name, _FLOAT32_TOLERANCE)


def _wide(array: Array) -> Array:
    return array.astype(np.result_type(widened(array.dtype), np.float64))


def _typical(magnitudes: Array) -> float:
    """The median of the nonzero magnitudes. A mask of -1e38 would swamp a mean or a maximum."""
    usable = magnitudes[(magnitudes > 0) & (magnitudes < math.inf)]
    return float(np.median(usable[:: 1 + usable.size // _MEDIAN_SAMPLE_SIZE])) if usable.size else 0
