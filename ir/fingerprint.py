"""Identity by structure, for merging equal nodes and for reusing compiled code."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from .graph import Graph
from .value import Value


def attr_key(node: Value) -> Hashable:
    """Equal for two nodes exactly when their attributes are."""
    return tuple([(name, _hashable(attr)) for name, attr in node.attrs.items()])


def _hashable(attr: Any) -> Hashable:
    if isinstance(attr, np.ndarray):
        # By bytes, so that -0.0 differs from 0.0 and NaN equals itself.
        return attr.dtype.name, attr.shape, attr.tobytes()
    return fingerprint(attr) if isinstance(attr, Graph) else attr


def fingerprint(graph: Graph) -> str:
    """A digest of all that decides what the graph computes. Names and lines do not count."""
    digest = hashlib.sha256()
    number = {entry.value: index for index, entry in enumerate(graph.inputs)}
    digest.update(repr([(entry.role, str(entry.value.type)) for entry in graph.inputs]).encode())
    for node in graph.nodes:
        number[node] = len(number)
        operands = [number[operand] for operand in node.operands]
        digest.update(repr((node.op, operands, attr_key(node))).encode())
    roots = [number[root] for root in graph.roots]
    digest.update(repr((len(graph.outputs), [number[x] for x in graph.updates], roots)).encode())
    return digest.hexdigest()
