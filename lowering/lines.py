"""Collects the indented lines of a kernel's source, in any language."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class Lines:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def __call__(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
