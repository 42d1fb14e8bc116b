"""Lets tools see the graph between passes. A pipeline calls `after_pass` after each of its own."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping

from ..graph import Graph
from ..temporary import temporarily
from ..verifier import verified

logger = logging.getLogger("wholestep")
Pass = Callable[[Graph], Graph]
Watcher = Callable[[str, Graph], None]


class _Watchers(threading.local):
    current: tuple[Watcher, ...] = ()


_watchers = _Watchers()


def after_pass(name: str, graph: Graph, given: Graph | None = None) -> Graph:
    """Shows `graph` to whoever is watching this thread, and returns it.

    It must have the inputs, outputs and updates that the pipeline was given, and ops that the
    interpreter can run: `ws.verify` runs it to find the pass that changed a result. Under
    `WHOLESTEP_VERIFY=1` it is verified, and compared with `given`, the graph before the pass.
    """
    verified(name, graph, given)
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("after %s: %d nodes", name, len(graph.nodes))
    for watcher in _watchers.current:
        watcher(name, graph)
    return graph


def run_passes(graph: Graph, passes: Mapping[str, Pass]) -> Graph:
    """Runs `passes` in order, each followed by `after_pass` under its name."""
    for name, run in passes.items():
        graph = after_pass(name, run(graph), graph)
    return graph


def watching(watcher: Watcher) -> contextlib.AbstractContextManager[None]:
    return temporarily(_watchers, "current", (*_watchers.current, watcher))


def stages_of(pipeline: Callable[[Graph], object], graph: Graph) -> list[tuple[str, Graph]]:
    """Runs `pipeline`, and gives the graph after each of its passes."""
    stages: list[tuple[str, Graph]] = []
    with watching(lambda name, result: stages.append((name, result))):
        pipeline(graph)
    return stages
