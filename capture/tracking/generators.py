"""Watches the random generators of torch, Python and NumPy, which a capture must not move."""

from __future__ import annotations

import random
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.errors import SeedingError, UncapturedRandomnessError
from .. import internals
from ..context import suspended
from ..frames import user_source
from ..recording.recorder import RandomStreams

PYTHON_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_draws_elsewhere = 0


def seeding_error() -> SeedingError:
    return SeedingError(
        "seeding is not supported during graph capture. Seed before the call: the compiled "
        "program reads the generator afresh each time.",
        user_source(),
    )


def python_randomness_error() -> UncapturedRandomnessError:
    return UncapturedRandomnessError(
        "the step draws from Python's or NumPy's random generator, and every call would repeat "
        "that one draw. Use torch.rand and torch.where, or draw outside and pass the result in.",
        user_source(),
    )


def note_draw_elsewhere() -> None:
    """Notes that another thread has moved a global generator, so no step is blamed for that."""
    global _draws_elsewhere
    _draws_elsewhere += 1


def python_state(generator: Any) -> str:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return ""
    if hasattr(generator, "getstate"):
        return repr(hash(generator.getstate()[1]))
    _, keys, *rest = generator.get_state()
    return repr((hash(keys.tobytes()), rest))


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
        self._initial_seed = torch.default_generator.initial_seed()
        self._python_states = self._global_states()
        self._draws_elsewhere = _draws_elsewhere

    @staticmethod
    def _global_states() -> list[str]:
        return [python_state(random), python_state(np.random)]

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

    def _was_seeded(self) -> bool:
        """Whether the step has called a method of torch's generator, which cannot be patched."""
        generator = torch.default_generator
        if threading.active_count() == 1:
            return not torch.equal(generator.get_state(), self._torch_state)
        return generator.initial_seed() != self._initial_seed

    def verify(self) -> None:
        """Catches what the patches cannot, such as a function imported by name before them."""
        if self._draws_elsewhere != _draws_elsewhere:
            return
        if self._was_seeded():
            raise seeding_error()
        if self._python_states != self._global_states():
            raise python_randomness_error()

    def restore(self) -> None:
        if self._draws_elsewhere == _draws_elsewhere and self._was_seeded():
            torch.default_generator.set_state(self._torch_state)
