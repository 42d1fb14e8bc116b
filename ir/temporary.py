"""Changes an attribute for the length of a `with` block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    outer = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, outer)
