"""Mathematical functions as vector code, since the C library takes one element at a time.

The coefficients are fits at Chebyshev nodes or minimax ones, with the constant term first. The
tests hold each function to a few units in the last place, with infinities, NaN, signed zeros and
subnormal numbers.
"""

from __future__ import annotations

from collections.abc import Callable

from ..builder import Register
from .angles import acos, asin, atan, atan2, cos, sin, tan
from .error import erf, erfc
from .exponential import cosh, exp, expm1, power, sinh, tanh
from .logarithm import acosh, asinh, atanh, log, log1p

_NAMED_AS_OPS: tuple[Callable[..., Register], ...] = (
    *(exp, expm1, sinh, cosh, tanh, log, log1p, asinh, acosh, atanh),
    *(sin, cos, tan, asin, acos, atan, atan2, erf, erfc),
)
VECTOR_FUNCTIONS = {function.__name__: function for function in _NAMED_AS_OPS} | {"pow": power}
