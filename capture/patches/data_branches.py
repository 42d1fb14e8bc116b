"""Turns the branches on data in PyTorch's own argument validation into checks at run time."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from .. import internals, tracing
from ..rules.operands import require_at_run_time
from ..tensors.captured import CapturedTensor
from . import tensor_values

_RAISE_IF_TRUE = {
    ("torch.nn.functional", "gaussian_nll_loss"): "var has negative entry/entries",
    ("torch.nn.utils.clip_grad", internals.TOTAL_NORM): (
        "the total norm of the gradients is non-finite"
    ),
}
"""Functions whose every branch on data has the form `if bad: raise`."""
_CONSTRAINT = ("torch.distributions.constraints", "check")
"""Its branches have the form `if not valid: return valid`."""


def truth(original: Any, flag: Tensor) -> bool:
    # The calling function is recognized and not patched, as it may have been imported by name.
    caller = None if internals.is_transformed(flag) else _caller()
    if caller == _CONSTRAINT:
        return _validate(flag)
    if caller not in _RAISE_IF_TRUE:
        return tensor_values.convert(original, flag)
    require_at_run_time(~flag, _RAISE_IF_TRUE[caller])
    return False


def is_all_true(original: Any, valid: Tensor) -> Any:
    is_validation = _caller()[0].startswith("torch.distributions.")
    return _validate(valid) if is_validation else original(valid)


def is_compiling(original: Any) -> bool:
    """To torch's own code it means that Dynamo is tracing, so that code gets the real answer."""
    return original() if _caller()[0].partition(".")[0] == "torch" else True


def _validate(valid: Tensor) -> bool:
    require_at_run_time(
        valid, "a distribution was given a parameter or a sample outside its constraint"
    )
    return True


def _caller() -> tuple[str, str]:
    """The module and the name of the function that has called a patched one."""
    frame, ours = sys._getframe(1), (__package__, CapturedTensor.__module__, tracing.__name__)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name
