"""Keeps Python's cycle collector from running while a graph is being built.

Values form no cycles, yet each full collection walks all of them, and all of torch and jax.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Also works as a decorator. If uses overlap, the earliest turns the collector back on."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
