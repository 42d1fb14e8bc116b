"""Counter-based random numbers: a pure function of a seed, a stream and each element's index."""

from __future__ import annotations

import math

import ml_dtypes

from ..registry import define, require
from ..types import INT32, INT64, UINT64, DType, Shape, TensorType
from ..value import Value, apply
from .creation import iota
from .elementwise import bitcast, cast, shift_right
from .movement import reshape

# SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's "Mix13" constants.
GAMMA = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def _infer_random_bits(seed: TensorType, *, stream: int, shape: Shape) -> TensorType:
    require(seed == TensorType(INT64, ()), "the seed is not an i64[]")
    return TensorType(UINT64, shape)


def _mix(bits: Value) -> Value:
    for shift, multiplier in ROUNDS:
        bits = (bits ^ shift_right(bits, shift)) * multiplier
    return bits ^ shift_right(bits, 31)


def _random_bits(seed: Value, *, stream: int, shape: Shape) -> Value:
    key = _mix(bitcast(seed, UINT64) + (stream + 1) * GAMMA % 2**64)
    return reshape(_mix(key + bitcast(iota(math.prod(shape)), UINT64) * GAMMA), shape)


define("random_bits", _infer_random_bits, expand=_random_bits)


def random_bits(seed: Value, stream: int, shape: Shape) -> Value:
    return apply("random_bits", seed, stream=stream, shape=shape)


def unit_interval(bits: Value, dtype: DType) -> Value:
    """Random bits as floats in [0, 1), with no more digits than `dtype` holds exactly."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    whole = bitcast(shift_right(bits, 64 - digits), INT64)
    return cast(whole if digits > 31 else cast(whole, INT32), dtype) * 2.0**-digits
