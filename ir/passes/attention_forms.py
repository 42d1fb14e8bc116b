"""Finds the causal mask and the grouped keys that a model has spelled out as tensors.

Transformers does both whenever it is being compiled. With the mask as a flag the kernels skip half
the scores, and keys that are not repeated are stored and read once.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import ml_dtypes
import numpy as np

from .. import ops, traits
from ..graph import Graph
from ..interpreter import Interpreter
from ..ops.attention import operand_names
from ..patterns import under_broadcast
from ..source import built_at
from ..types import is_float
from ..value import Value, ancestors, apply
from .substitute import substitute

_MAX_EVALUATED = 1 << 26
CausalTest = Callable[[Value, tuple[int, int]], bool]


def simplify_attention(graph: Graph, test: CausalTest | None = None) -> Graph:
    """A graph with named sizes needs a `test` of its own, since `is_causal` evaluates the bias."""
    nodes = [node for node in graph.nodes if node.op in traits.ATTENTION]
    if not nodes:
        return graph
    users: defaultdict[Value, list[Value | None]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            users[operand].append(node)
    for root in graph.roots:
        users[root].append(None)
    hides_future = functools.cache(test or is_causal)
    replacements: dict[Value, Value] = {}
    for node in nodes:
        operands, attrs = dict(zip(operand_names(node), node.operands, strict=True)), node.attrs
        scores = operands["query"].shape[2], operands["key"].shape[2]
        if "bias" in operands and hides_future(operands["bias"], scores):
            del operands["bias"]
            attrs = attrs | {"causal": True}
        with built_at(node.source):
            sums = _share_keys(node, operands, users)
            new = apply(node.op, *operands.values(), **attrs)
            results = ops.results(new)
            for old in users[node]:
                assert old is not None
                number = old.attrs["index"]
                old = sums.get(number, old)
                replacements[old] = ops.reshape(ops.cast(results[number], old.dtype), old.shape)
    return substitute(graph, replacements)


def is_causal(bias: Value, scores: tuple[int, int]) -> bool:
    bias = under_broadcast(bias)
    if bias.shape[-2:] != scores or not is_float(bias.dtype):
        return False
    if any(x.op == "input" or x.parts or x.size > _MAX_EVALUATED for x in ancestors([bias])):
        return False  # It cannot be worked out at compile time, or not cheaply.
    (array,) = Interpreter([], [bias])([])
    hidden = array <= ml_dtypes.finfo(bias.dtype).min
    # float16's lowest number is not so low that a score could not outweigh it.
    hidden = np.isneginf(array) if bias.dtype == np.float16 else hidden
    return bool(np.where(np.tri(*scores, dtype=bool), array == 0, hidden).all())


def _unrepeated(x: Value) -> Value | None:
    """The value whose heads `x` repeats, each several times in a row."""
    if x.op == "cast":
        found = _unrepeated(x.operands[0])
        return None if found is None else ops.cast(found, x.dtype)
    if x.op != "reshape" or x.operands[0].op != "broadcast":
        return None
    (small,), (batch, _, *rest) = x.operands[0].operands, x.shape
    if small.ndim != 5 or small.shape != (batch, small.shape[1], 1, *rest):
        return None
    return ops.reshape(small, (batch, small.shape[1], *rest))


def _share_keys(
    node: Value, operands: dict[str, Value], users: Mapping[Value, Sequence[Value | None]]
) -> dict[int, Value]:
    """Replaces repeated keys and values in `operands` by the heads that they repeat.

    The gradient of such a head is summed over its repeats already. So this returns, by the number
    of the result, each explicit sum over the repeats that the new result replaces.
    """
    key, value = _unrepeated(operands["key"]), _unrepeated(operands["value"])
    if key is None or value is None or key.shape[1] != value.shape[1]:
        return {}
    sums = {}
    for result in users[node] if "grad" in operands else ():
        assert result is not None
        if (number := result.attrs["index"]) == 0:
            continue
        last: Value | None = result
        while last is not None and last.op in ("result", "cast", "reshape"):
            last = users[last][0] if len(users[last]) == 1 else None
        batch, heads, *rest = (key, value)[number - 1].shape
        grouped = batch, heads, result.shape[1] // heads, *rest
        if last is None or last.op != "reduce" or last.operands[0].shape != grouped:
            return {}
        if last.attrs != {"kind": "sum", "axes": (2,)} or not _only_widens(last, result):
            return {}
        sums[number] = last
    operands |= {"key": key, "value": value}
    return sums


def _only_widens(total: Value, result: Value) -> bool:
    x = total
    while x is not result and is_float(x.dtype) and x.dtype.itemsize >= result.dtype.itemsize:
        x = x.operands[0]
    return x is result
