"""Watches torch's random generator, which a capture must not move."""

from __future__ import annotations

import torch
from torch import Tensor

from ...ir.errors import SeedingError, UncapturedRandomnessError
from .. import internals
from ..context import suspended
from ..frames import user_source
from ..recording.recorder import RandomStreams


def seeding_error() -> SeedingError:
    return SeedingError(
        "seeding is not supported during graph capture. Seed before the call: the compiled "
        "program reads the generator afresh each time.",
        user_source(),
    )


def require_default_generator(generator: torch.Generator) -> None:
    if not internals.same_generator(generator, torch.default_generator):
        raise UncapturedRandomnessError(
            "an explicit generator= cannot be captured. Leave it out and use "
            "torch.manual_seed before the call, or draw outside and pass the tensor in.",
            user_source(),
        )


class Generators:
    def __init__(self, streams: RandomStreams) -> None:
        self._streams = streams
        self._saved: dict[int, tuple[Tensor, int]] = {}
        self._torch_state = torch.default_generator.get_state()

    def get_state(self) -> Tensor:
        with suspended():
            token = self._torch_state.clone()
        self._saved[id(token)] = token, self._streams.stream
        self._streams.may_rewind = True
        return token

    def set_state(self, token: Tensor) -> None:
        """Going back to a saved state repeats its streams, which is what recomputation needs."""
        if id(token) not in self._saved:
            raise seeding_error()
        self._streams.stream = self._saved[id(token)][1]
