"""Handlers for seeding, for the state of torch's generators, and for Python's and NumPy's draws."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..context import active
from ..tracking.generators import (
    PYTHON_GENERATORS,
    note_draw_elsewhere,
    python_randomness_error,
    seeding_error,
)
from ..tracking.trackers import current_trackers

_NOT_DRAWS = ("getstate", "setstate", "get_state", "set_state")


class DefaultGenerator:
    """Stands in for the generator behind `torch.manual_seed` and `torch.get_rng_state`."""

    def __getattr__(self, name: str) -> Any:
        if active.recorder is not None and name in ("seed", "manual_seed"):
            raise seeding_error()
        if active.recorder is not None and name in ("get_state", "set_state"):
            return getattr(current_trackers().generators, name)
        if name in ("seed", "manual_seed", "set_state"):
            note_draw_elsewhere()
        return getattr(torch.default_generator, name)


def default_generator(*_: Any) -> DefaultGenerator:
    return DefaultGenerator()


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


def global_draws(module: Any) -> list[str]:
    """The names of the functions that draw from the module's global generator."""
    owners = {name: getattr(x, "__self__", None) for name, x in list(vars(module).items())}
    return [x for x in owners if isinstance(owners[x], PYTHON_GENERATORS) and x not in _NOT_DRAWS]


def checked_draw(module: Any, name: str) -> Callable[..., Any]:
    original = getattr(module, name)

    @functools.wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if active.recorder is not None:
            raise python_randomness_error()
        note_draw_elsewhere()
        return original(*args, **kwargs)

    return draw
