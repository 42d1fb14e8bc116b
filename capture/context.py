"""Which capture, if any, this thread is in."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

from torch import Tensor

from ..ir.errors import OutsideScopeError
from ..ir.source import Source
from ..ir.temporary import temporarily
from . import internals
from .frames import user_source
from .recording.recorder import Recorder

T = TypeVar("T")


class StandIn(Tensor):
    """A tensor that a capture has made. It has no data, and is of no use outside that capture."""

    made_at: Source | None


class _Active(threading.local):
    """`recorder` is None outside a capture, and while one is suspended."""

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


class CurrentPart(threading.local, Generic[T]):
    """Like `current`, for a part of the capture that a higher layer defines.

    PyTorch calls our rules and patches with its own arguments only, so they look up what they need.
    """

    part: T = None  # type: ignore[assignment]

    def __call__(self) -> T:
        if active.recorder is None:
            raise outside_scope()
        return self.part


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Lets our own code touch real tensors and objects in the middle of a capture."""
    with temporarily(active, "recorder", None), internals.outside_dispatch():
        yield
