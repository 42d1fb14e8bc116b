"""The kernels that XLA made of a graph: read from its HLO, and timed by its profiler."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import numpy as np

from ....ir import cost
from ....ir.graph import Graph, Role
from ....ir.value import Value
from ....lowering.xla.function import NODE_SCOPE
from ...backend import Executable, Launch
from . import internals

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = .*? ([a-z-]+)\((.*)")
_NODE = re.compile(rf'op_name="[^"]*?/{NODE_SCOPE}(\d+)/')
_NOT_KERNELS = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier")
_TIMED_CALLS = 3


def launches_in(hlo: str, graph: Graph) -> list[Launch]:
    """`hlo` was compiled from `graph`, whose nodes it names by position."""
    computations = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in computations}
    entry = next(body for is_entry, _, body in computations if is_entry)
    launches, wanted_by = [], dict[str, list[Value]]()
    for name, opcode, rest in reversed(_INSTRUCTION.findall(entry)):
        fused = "".join(bodies[called] for called in re.findall(r"calls=%([^\s,]+)", rest))
        nodes = [graph.nodes[x] for x in sorted(set(map(int, _NODE.findall(rest + fused))))]
        # XLA's own copies and partial sums count towards the op that they are made for.
        nodes = nodes or wanted_by.get(name, [])
        wanted_by |= dict.fromkeys(re.findall(r"%([^\s,)]+)", rest), nodes[:1])
        if opcode not in _NOT_KERNELS:
            launches.append(_launch(name, nodes, library=opcode == "custom-call"))
    return launches[::-1]


def _launch(name: str, nodes: Sequence[Value], library: bool) -> Launch:
    costliest = sorted(nodes, key=cost.flops, reverse=True)
    sources = tuple(dict.fromkeys(node.source for node in costliest if node.source))
    ops, flops = tuple(node.op for node in nodes), sum(map(cost.flops, nodes))
    return Launch(name, ops, sources, flops, cost.fused_bytes(nodes), library, tuple(nodes))


def profile(executable: Executable, graph: Graph) -> list[float] | None:
    """The seconds of each launch, or None if the profiler is in use."""
    arguments, state, numbers = (
        [np.ones(x.shape, x.dtype) for x in graph.inputs_of(role)] for role in Role
    )
    call, runs = executable.bind_arrays(state), []
    for _ in range(_TIMED_CALLS):
        events = internals.traced(lambda: call(arguments, [x.item() for x in numbers]))
        if not events:
            return None
        # A kernel that hands its work to other threads ends with a second event.
        spent: collections.defaultdict[str, float] = collections.defaultdict(float)
        for name, start in events:
            spent[name.removeprefix("end: ")] += start if name.startswith("end: ") else -start
        runs.append([max(spent[launch.name], 0) / 1e9 for launch in executable.launches])
    return np.min(runs, 0).tolist()
