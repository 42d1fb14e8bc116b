"""Hands the calls that end in torch.distributed's C++ to `capture/distributed`."""

from __future__ import annotations

from typing import Any

from ..distributed import groups
from ..tracing.code_kinds import relay
from ..tracking.trackers import current_trackers


def group_method(original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    python = current_trackers().python
    return groups.record_method(python, original.__name__, group, args, kwargs)


def broadcast_coalesced(_: Any, *args: Any, **kwargs: Any) -> None:
    groups.record_broadcast(*args, **kwargs)


@relay
def before_forward(original: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    current_trackers().reducers.track(ddp)
    return original(ddp, *args, **kwargs)


def reducer_method(original: Any, owner: Any, *_: Any) -> None:
    current_trackers().reducers.note_call(owner, original.__name__)


def allows_reentrant_checkpoint(original: Any) -> bool:
    return current_trackers().reducers.is_in_full_backward or original()
