"""The data that the page draws: ops, the edges between them, and a tree of groups over them."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..ir import cost
from ..ir.graph import Graph
from ..ir.source import Source
from ..ir.value import Value
from ..runtime.backend import Launch
from .profile import Profile
from .text import printable
from .timing import Timing, totals

_Path = tuple[tuple[str, str], ...]
"""The kind and the label of each group around an op, from the outside in."""


class _Placed(NamedTuple):
    node: Value
    path: _Path
    seconds: float


def picture(profiles: Sequence[Profile]) -> dict[str, Any]:
    placed = [
        op._replace(path=(("module", label), *op.path)) if label else op
        for profile, label in zip(profiles, _piece_labels(profiles), strict=True)
        for op in _placed(profile)
    ]
    groups: dict[_Path, int] = {(): 0}
    sources: dict[Source | None, int] = {}
    edges = _Edges([profile.graph for profile in profiles])
    ops = []
    for index, (node, path, seconds) in enumerate(placed):
        for depth in range(len(path) + 1):
            groups.setdefault(path[:depth], len(groups))
        producers, inputs = edges.into(node, index)
        ops.append(
            {
                "op": str(node.attrs.get("target") or node.attrs.get("kind") or node.op),
                "type": ", ".join(map(str, node.parts or [node.type])),
                "group": groups[path],
                "from": producers,
                "inputs": inputs,
                "source": sources.setdefault(node.source, len(sources)),
                "seconds": float(f"{seconds:.3g}"),
                "flops": cost.flops(node),
            }
        )
    return {
        "ops": ops,
        "groups": [
            {"parent": groups[path[:-1]], "kind": path[-1][0], "label": printable(path[-1][1])}
            if path
            else {"parent": None, "kind": "graph", "label": "graph"}
            for path in groups
        ],
        "sources": list(map(_described, sources)),
    }


def _piece_labels(profiles: Sequence[Profile]) -> Iterator[str]:
    """Numbered, since two pieces may have one name. A backward pass has its forward pass's."""
    number = 0
    for profile in profiles:
        number += not profile.is_backward
        yield profile.piece and f"piece {number}: {profile.piece}"


def _described(source: Source | None) -> dict[str, str]:
    if source is None:
        return {}
    fields = {
        "line": str(source),
        "code": source.code,
        "module": source.module,
        "torch op": source.op,
    }
    return {name: printable(text) for name, text in fields.items() if text}


def _is_drawn(node: Value) -> bool:
    return not cost.is_alias(node) and node.op not in ("constant", "input", "stored")


def _path_of(source: Source | None) -> _Path:
    if source is None:
        return (("line", "added by the compiler"),)
    phase = "backward" if source.backward else "forward"
    if source.module:
        return (("phase", phase), *(("module", name) for name in source.module.split(".")))
    line = "line", f"{source.code}  # {os.path.basename(source.file)}:{source.line}".lstrip(" #")
    return (("phase", phase), line) if source.backward else (line,)


def _placed(profile: Profile) -> Iterator[_Placed]:
    """The ops of the kernels if the back end lists them, and otherwise the graph's own."""
    launches = profile.executable.launches
    if any(launch.nodes for launch in launches):
        return _in_kernels(launches, profile.timing)
    return _unfused(profile.graph, profile.timing)


def _unfused(graph: Graph, timing: Timing) -> Iterator[_Placed]:
    times = (
        _estimated([[x] for x in graph.nodes], timing) if timing.is_by_launch else timing.seconds
    )
    for node, seconds in zip(graph.nodes, times, strict=True):
        if _is_drawn(node):
            yield _Placed(node, _path_of(node.source), seconds)


def _in_kernels(launches: Sequence[Launch], timing: Timing) -> Iterator[_Placed]:
    """A kernel lies in the module, or at the line, that most of its arithmetic comes from."""
    times = (
        timing.seconds if timing.is_by_launch else _estimated([x.nodes for x in launches], timing)
    )
    for index, (launch, seconds) in enumerate(zip(launches, times, strict=True)):
        nodes = list(filter(_is_drawn, launch.nodes)) or launch.nodes[-1:]  # A copy has only views.
        weights = [cost.flops(node) + 1 for node in nodes]
        work: collections.Counter[_Path] = collections.Counter()
        for node, weight in zip(nodes, weights, strict=True):
            work[_path_of(node.source)] += weight
        kernel = "library" if launch.library else "kernel", f"#{index + 1} {launch.name}"
        path = (*max(work, key=work.__getitem__, default=()), kernel)
        for node, weight in sorted(zip(nodes, weights, strict=True), key=lambda x: x[0].serial):
            yield _Placed(node, path, seconds * weight / sum(weights))


def _estimated(groups: Sequence[Sequence[Value]], timing: Timing) -> list[float]:
    """Groups of ops that were not timed as such share each source's time by their arithmetic."""
    seconds = totals([timing], lambda source: source)
    work: collections.Counter[Source | None] = collections.Counter()
    for node in (node for group in groups for node in group):
        work[node.source] += cost.flops(node) + 1
    return [
        sum(seconds.get(x.source, 0) * (cost.flops(x) + 1) / work[x.source] for x in group)
        for group in groups
    ]


class _Edges:
    """Follows each operand, through the views that are not drawn, to an op or an input."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        self._names = {entry.value: entry.name for graph in graphs for entry in graph.inputs}
        self._latest: dict[Value, int] = {}  # Several kernels may each compute one op.

    def into(self, node: Value, index: int) -> tuple[list[int], list[str]]:
        producers, inputs = dict[int, None](), dict[str, None]()
        pending, seen = list(node.operands), set()
        while pending:
            if (value := pending.pop()) in self._latest:
                producers[self._latest[value]] = None
            elif value in self._names:
                inputs[self._names[value]] = None
            elif value not in seen:
                seen.add(value)
                pending += value.operands
        self._latest[node] = index
        return list(producers), list(inputs)
