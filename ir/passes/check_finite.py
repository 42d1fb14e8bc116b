"""Adds the checks behind `Options(check_nan=True)`.

The unit is one PyTorch op: the nodes that share a source. An op is not blamed for intermediate
values that it discards, nor for passing on what it was given, such as a mask of -inf.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from .. import ops, traits
from ..graph import Check, Graph
from ..source import Source, built_at
from ..types import FLOAT32, INT32, INT64, kind, widened
from ..value import Value
from ..verifier import verified

_PROBLEMS = ("a NaN", "an infinity")


def check_finite(graph: Graph) -> Graph:
    """The call raises for the first op whose result is less finite than all of its operands.

    Failing that, it raises for a NaN in an input, if one also leaves the graph.
    """
    leaving = [_unmoved(x) for x in (*graph.outputs, *graph.updates.values()) if _is_inexact(x)]
    results = _op_results(graph, leaving)
    operands = _operands_of_ops(graph, results)
    read = {*leaving, *itertools.chain.from_iterable(operands)}
    inputs = [entry for entry in graph.inputs if entry.value in read]
    if not results and not inputs:
        return graph

    with built_at(None):
        groups = [*([x] for x in results), *operands, *([x.value] for x in inputs), leaving]
        found = _found_in(groups)
        count = len(results)
        made = ops.narrow(found, 0, 0, count) & ~ops.narrow(found, 0, count, count)
        nans = ops.narrow(found, 1, 0, 1)
        came_in = ops.narrow(nans, 0, 2 * count, len(inputs))
        passed_on = came_in & ops.narrow(nans, 0, len(groups) - 1, 1)
        failures = ops.concat([ops.reshape(x, (x.size,)) for x in (made, passed_on)], 0)
        first = ops.cast(ops.arg_reduce("max", failures, 0), INT32)
        first = ops.select(ops.reduce("max", failures), first, -1)
        messages = [
            *((_produced(x, problem), x.source) for x in results for problem in _PROBLEMS),
            *((f"check_nan: {x.name} held a NaN before the call", None) for x in inputs),
        ]
        has_sent = any(check.follows_sending for check in graph.checks)
        checks = [
            Check(ops.ne(first, index), message, source=source, follows_sending=has_sent)
            for index, (message, source) in enumerate(messages)
        ]
    return verified("check finite", replace(graph, checks=[*graph.checks, *checks]), graph)


def _produced(result: Value, problem: str) -> str:
    source = result.source or Source("", 0)
    return f"check_nan: {source.describe_op(result.op)} produced {problem} in its {result.type}"


def _is_inexact(value: Value) -> bool:
    return bool(value.parts) or (kind(value.dtype) in "fc" and 0 not in value.shape)


def _unmoved(value: Value) -> Value:
    """The value under any views that keep all of its elements."""
    while value.op in traits.VIEW and value.op != "slice":
        value = value.operands[0]
    return value


def _op_results(graph: Graph, leaving: Iterable[Value]) -> list[Value]:
    """The values that one op hands to another, or to the caller, in program order."""
    handed_on = set(leaving)
    for node in graph.nodes:
        for operand in map(_unmoved, node.operands):
            # Equal constants are merged, so one's source says nothing about who uses it.
            if operand.source != node.source and operand.op != "constant":
                handed_on.add(operand)
    return [x for x in graph.nodes if x in handed_on and not x.parts and _is_inexact(x)]


def _operands_of_ops(graph: Graph, results: Sequence[Value]) -> list[Collection[Value]]:
    """For each result: the inputs, other results and infinite constants that it is made from."""
    is_result = set(results)
    made_from: dict[Value, dict[Value, None]] = {}
    for node in graph.nodes:
        found = made_from[node] = {}
        if node.op == "constant" and _is_inexact(node) and _is_mask(node):
            found[node] = None
        for x in filter(_is_inexact, node.operands):
            found |= {x: None} if x in is_result else made_from.get(x, {x: None})
    return [made_from[result] for result in results]


def _is_mask(constant: Value) -> bool:
    data = constant.attrs["data"].astype(widened(constant.dtype))
    return bool(np.isinf(data).any() and not np.isnan(data).any())


def _found_in(groups: Sequence[Collection[Value]]) -> Value:
    """bool[groups, 2]: whether any value of the group holds a NaN, and anything not finite.

    There is one reduction for each value, and all the rest is a few ops on vectors.
    """
    members = [value for group in groups for value in group]
    position = {value: index for index, value in enumerate(dict.fromkeys(members))}
    peaks = ops.stack(list(map(_peak, position)), 0)
    flags = ops.stack([ops.is_nan(peaks), ~(peaks < math.inf)], 1)
    listed = _rows(ops.cast(flags, INT32), [position[value] for value in members])
    running = ops.pad(ops.scan("sum", listed, 0), [(1, 0, 0), (0, 0, 0)])
    bounds = [0, *itertools.accumulate(map(len, groups))]
    return _rows(running, bounds[:-1]) < _rows(running, bounds[1:])


def _rows(table: Value, indices: Sequence[int]) -> Value:
    return ops.gather(table, [ops.constant(indices, INT64)], [0])


def _peak(value: Value) -> Value:
    """f32[]: NaN if `value` holds one, or else infinite if it holds an infinity."""
    with built_at(value.source):
        peak = ops.reduce("max", ops.absolute(value))
        if peak.dtype.itemsize > FLOAT32.itemsize:  # The cast must not overflow.
            peak = ops.select(peak < math.inf, ops.full_like(peak, 0), peak)
        return ops.cast(peak, FLOAT32)
