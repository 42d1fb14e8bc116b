"""Counts the writes that torch's version counters miss, for the back ends that keep frozen weights.

A fused optimizer moves no counter. A write to a quantized weight moves that of the wrapper, and
none of the tensors inside it. Moving those counters here could make a backward pass raise.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

counts: weakref.WeakKeyDictionary[Any, dict[Hashable, int]] = weakref.WeakKeyDictionary()
"""For each storage that is watched, how often each writer has written it."""
latest = object()
"""Replaced after any count has changed."""


def counts_of(storage: Any) -> dict[Hashable, int]:
    """Watches the storage from now on."""
    return counts.setdefault(storage, {})


def set_count(storage: Any, writer: Hashable, count: int) -> None:
    global latest
    if (own := counts_of(storage)).get(writer, 0) != count:
        own[writer] = count
        latest = object()


def note_write(storage: Any) -> None:
    if (own := counts.get(storage)) is not None:
        set_count(storage, None, own.get(None, 0) + 1)
