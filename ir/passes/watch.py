"""Lets tools see the graph between passes. A pipeline calls `after_pass` after each of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from ..graph import Graph

logger = logging.getLogger("wholestep")
Watcher = Callable[[str, Graph], None]


class _Watchers(threading.local):
    current: tuple[Watcher, ...] = ()


_watchers = _Watchers()


def after_pass(name: str, graph: Graph) -> Graph:
    """Shows `graph` to whoever is watching this thread, and returns it.

    It must have the inputs, outputs and updates that the pipeline was given, and ops that the
    interpreter can run: `ws.verify` runs it to find the pass that changed a result.
    """
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("after %s: %d nodes", name, len(graph.nodes))
    for watcher in _watchers.current:
        watcher(name, graph)
    return graph


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    outer = _watchers.current
    _watchers.current = (*outer, watcher)
    try:
        yield
    finally:
        _watchers.current = outer


def stages_of(pipeline: Callable[[Graph], object], graph: Graph) -> list[tuple[str, Graph]]:
    """Runs `pipeline`, and gives the graph after each of its passes."""
    stages: list[tuple[str, Graph]] = []
    with watching(lambda name, result: stages.append((name, result))):
        pipeline(graph)
    return stages
