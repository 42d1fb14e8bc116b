"""Handlers for seeding, and for the state of torch's generators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..tracing.calls import python_randomness_error
from ..tracking.generators import seeding_error
from ..tracking.trackers import current_trackers


def generator_method(original: Any, generator: torch.Generator, *args: Any) -> Any:
    trackers, name = current_trackers(), original.__name__
    if not internals.same_generator(generator, torch.default_generator):
        differs_by_call = id(generator) in trackers.python.known or name == "seed"
        if differs_by_call and not trackers.python.is_for_graph:
            raise seeding_error()
        return original(generator, *args)
    if name in ("seed", "manual_seed"):
        raise seeding_error()
    return getattr(trackers.generators, name)(*args)


def refuse_seeding(*_: Any, **__: Any) -> None:
    raise seeding_error()


def get_state(*_: Any, **__: Any) -> Tensor:
    return current_trackers().generators.get_state()


def set_state(_: Any, new_state: Tensor, device: Any = None) -> None:
    current_trackers().generators.set_state(new_state)


def new_generator(original: Any, seed: Any = None) -> Any:
    if seed is None:
        raise python_randomness_error()
    return original(seed)
