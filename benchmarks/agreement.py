"""Decides whether a side's results match eager's within rounding.

Rounding is measured, not guessed. The workload also runs eagerly in float64 from the same weights
and batches, and eager float32's own distance from that run is the yardstick. A side passes if it is
no further from the float64 run than SLACK yardsticks, plus SLACK float32 epsilons of the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workloads import Workload

TRAINING_STEPS, INFERENCE_CALLS = 20, 3
SLACK = 8


@dataclass
class Reference:
    batches: list[tuple[Tensor, ...]]
    exact: Tensor
    eager: Tensor

    @staticmethod
    def of(build: Callable[[], Workload], eager: Workload) -> Reference:
        count = INFERENCE_CALLS if eager.optimizer is None else TRAINING_STEPS
        batches = [eager.batch() for _ in range(eager.checked_calls or count)]
        wide = build()
        wide.model.double()
        for cache in wide.caches:
            cache.data = cache.double()
        widened = [[x.double() if x.is_floating_point() else x for x in batch] for batch in batches]
        return Reference(batches, results(wide.step, widened), results(eager.step, batches))

    def distance(self, found: Tensor) -> float:
        """The largest error against the float64 run, as a share of its largest result."""
        return ((found - self.exact).abs().max() / self.exact.abs().max()).item()

    @property
    def bound(self) -> float:
        return SLACK * (self.distance(self.eager) + torch.finfo(torch.float32).eps)


def results(step: Callable[..., Tensor], batches: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.stack([step(*batch).detach().double() for batch in batches])
