"""Where in the user's program a value came from."""

from __future__ import annotations

import contextlib
import linecache
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple


class Source(NamedTuple):
    file: str
    line: int
    backward: bool = False
    """True for the gradient of the op that this line ran."""
    module: str = ""
    """The innermost module that was running, by the name through which the step reaches it."""
    op: str = ""
    """The PyTorch op, such as `aten.addmm`. For a gradient, the forward op."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}{' (backward)' if self.backward else ''}"

    @property
    def code(self) -> str:
        """The text of the line, or "" if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    def describe_op(self, unnamed: str) -> str:
        """Names the op, as in "the gradient of aten.addmm in model.fc". `unnamed` is a fallback."""
        op = f"{'the gradient of ' if self.backward else ''}{self.op or unnamed}"
        return f"{op} in {self.module}" if self.module else op

    def quote(self) -> str:
        """The place and its line of code, for the end of an error message."""
        place = f"  {'in the gradient of' if self.backward else 'at'} {self.file}:{self.line}"
        return f"{place}\n    {self.code}" if self.code else place


class _Origin(threading.local):
    source: Source | None = None


origin = _Origin()
"""`origin.source` is stamped on each value that this thread builds."""


@contextlib.contextmanager
def built_at(source: Source | None) -> Iterator[None]:
    outer, origin.source = origin.source, source
    try:
        yield
    finally:
        origin.source = outer
