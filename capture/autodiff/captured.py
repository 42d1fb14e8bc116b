"""A capture together with the backward pass of its results."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.errors import DeviceError
from ..binding.captured import CapturedGraph
from ..frames import user_source
from .backward_pass import BackwardPass


def no_gradient_error(problem: str) -> DeviceError:
    return DeviceError(
        f"an enabled float tensor must use an autodiff primitive: {problem}", user_source()
    )


@dataclass(eq=False, repr=False, kw_only=True)
class DifferentiableGraph(CapturedGraph):
    backward: BackwardPass
