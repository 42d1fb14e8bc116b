"""Says what is being captured and compiled: in the log, and on a terminal if it takes long."""

from __future__ import annotations

import _thread
import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from ..ir.graph import Graph
from ..ir.passes.watch import watching

logger = logging.getLogger("wholestep")
QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
# Only one activity draws a status line: the first, and so the outermost of nested ones.
_one_line = threading.Lock()


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Reports work that may be long. `activity` reads like "compiling step for cpu"."""
    started = time.perf_counter()
    with contextlib.ExitStack() as stack:
        if _wants_status_line() and _one_line.acquire(blocking=False):
            stack.callback(_one_line.release)
            line = _StatusLine(activity, sys.stderr)
            stack.callback(line.erase)
            stack.enter_context(watching(line.note_pass))
        yield
    logger.info("%s took %.2f s", activity, time.perf_counter() - started)


def _wants_status_line() -> bool:
    """True on a terminal, unless the log shows the same or has been limited to errors."""
    is_terminal = getattr(sys.stderr, "isatty", bool)()
    return is_terminal and logger.getEffectiveLevel() == logging.WARNING


class _StatusLine:
    def __init__(self, activity: str, terminal: TextIO) -> None:
        self._activity, self._terminal = activity, terminal
        self._detail, self._width = "", 0
        self._finished, self._drawing = threading.Event(), threading.Lock()
        # Hidden from `threading`: capture blames a step for random draws only if no other thread
        # is running.
        _thread.start_new_thread(self._redraw, (time.perf_counter(),))

    def note_pass(self, name: str, graph: Graph) -> None:
        self._detail = f" ({len(graph.nodes):,} nodes after {name})"

    def _redraw(self, started: float) -> None:
        self._finished.wait(QUIET_SECONDS)
        while not self._finished.is_set():
            seconds = time.perf_counter() - started
            with self._drawing:
                if not self._finished.is_set():
                    self._draw(f"wholestep: {self._activity}, {seconds:.0f} s{self._detail}")
            self._finished.wait(_REDRAW_SECONDS)

    def _draw(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        self._terminal.write(f"\r{text:<{self._width}}\r")
        self._terminal.flush()
        self._width = len(text)

    def erase(self) -> None:
        self._finished.set()
        with self._drawing:
            if self._width:
                self._draw("")
