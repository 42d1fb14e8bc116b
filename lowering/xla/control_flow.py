"""Branches and loops as `jax.lax`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax import Array, lax

from ...ir.graph import Graph
from .function import jax_function
from .pipeline import prepare
from .primitives import lowers


def _inner_function(graph: Graph) -> Callable[..., list[Any]]:
    return jax_function(prepare(graph, "xla"))


@lowers("cond")
def _cond(predicate: Array, *operands: Array, if_true: Graph, if_false: Graph) -> list[Array]:
    return lax.cond(predicate, _inner_function(if_true), _inner_function(if_false), *operands)


@lowers("while")
def _while(*operands: Array, body: Graph) -> list[Array]:
    step, count = _inner_function(body), len(body.outputs)
    return lax.while_loop(
        lambda carried: carried[0],
        lambda carried: step(*carried, *operands[count:]),
        list(operands[:count]),
    )
