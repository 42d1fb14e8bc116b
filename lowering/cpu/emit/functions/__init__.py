"""Mathematical functions as vector code, since the C library takes one element at a time.

The coefficients are fits at Chebyshev nodes or minimax ones, with the constant term first. The
tests hold each function to a few units in the last place, with infinities, NaN, signed zeros and
subnormal numbers.
"""

from __future__ import annotations

from collections.abc import Callable

from ..builder import Register
from . import angles, error, exponential, logarithm
from .arithmetic import per_lane
from .exponential import exp_of_nonpositive

__all__ = ["FLOAT32_FUNCTIONS", "FLOAT64_FUNCTIONS", "exp_of_nonpositive", "per_lane"]

FLOAT64_FUNCTIONS: dict[str, Callable[..., Register]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": logarithm.log,
    "log1p": logarithm.log1p,
    "asinh": logarithm.asinh,
    "acosh": logarithm.acosh,
    "atanh": logarithm.atanh,
    "sin": angles.sin,
    "cos": angles.cos,
    "tan": angles.tan,
    "asin": angles.asin,
    "acos": angles.acos,
    "atan": angles.atan,
    "atan2": angles.atan2,
    "erf": error.erf,
    "erfc": error.erfc,
}
FLOAT32_FUNCTIONS = dict(FLOAT64_FUNCTIONS)
FLOAT32_FUNCTIONS["pow"] = exponential.float32_power
