"""Compiles a program's units on all cores, while the later ones are still being written.

`concurrent.futures` takes no work once the main thread has ended, and its lock for forks would be
taken in the opposite order to that of `llvm.py`.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from ...cores import core_count, unpinned


class Workers:
    """No thread outlives the `with` block. A program of one unit starts none."""

    def __init__(self, compile: Callable[[str], bytes]) -> None:
        self._compile, self._count = compile, 0
        self._waiting: queue.SimpleQueue[tuple[int, str] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._objects: dict[int, bytes] = {}
        self._errors: list[BaseException] = []

    def add(self, unit: str) -> None:
        self._waiting.put((self._count, unit))
        self._count += 1
        if len(self._threads) + 1 < min(self._count, core_count()):
            thread = threading.Thread(target=self._work, name="wholestep-llvm")
            with contextlib.suppress(RuntimeError), unpinned():  # With no thread, we do its share.
                thread.start()
                self._threads.append(thread)

    def objects(self) -> list[bytes]:
        """Each unit's code, after the block."""
        return [self._objects[number] for number in range(self._count)]

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._errors += [error] if error else []
        self._waiting.put(None)
        self._work()
        for thread in self._threads:
            thread.join()
        if self._errors and error is None:
            raise self._errors[0]

    def _work(self) -> None:
        try:
            while (job := self._waiting.get()) and not self._errors:
                self._objects[job[0]] = self._compile(job[1])
        except BaseException as error:  # Ctrl-C too: the other threads stop after their unit.
            self._errors.append(error)
        finally:
            self._waiting.put(None)
