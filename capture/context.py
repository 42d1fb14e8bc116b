"""Which capture, if any, this thread is in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from ..ir.errors import OutsideScopeError
from ..ir.source import Source
from . import internals
from .frames import user_source

if TYPE_CHECKING:
    from .recorder import Recorder


class StandIn(Tensor):
    """A tensor that a capture has made. It has no data, and is of no use outside that capture."""

    made_at: Source | None


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


def outside_scope(made_at: Source | None = None) -> OutsideScopeError:
    made = f" It was made at {made_at.file}:{made_at.line}." if made_at else ""
    return OutsideScopeError(
        "capture tensor operations must run inside CaptureDevice::capture_scope. "
        f"This value belongs to a capture that has ended, or that runs on another thread.{made} "
        "To use it here, return it from the step or list it among the scope's outputs.",
        user_source(),
    )


def current() -> Recorder:
    if active.recorder is None:
        raise outside_scope()
    return active.recorder


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Lets our own code touch real tensors and objects in the middle of a capture."""
    recorder, active.recorder = active.recorder, None
    try:
        with internals.outside_dispatch():
            yield
    finally:
        active.recorder = recorder
