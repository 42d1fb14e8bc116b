"""Parts of a graph that are graphs themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .graph import Graph, Input, Role
from .ops import placeholder
from .patterns import is_constant
from .value import Value, results


class Cut:
    """Copies of `nodes`, which come in order. Any other value becomes an argument, or `stays`."""

    def __init__(
        self, nodes: Iterable[Value], stays: Callable[[Value], bool] = lambda _: False
    ) -> None:
        self.arguments: list[Value] = []
        self._copies: dict[Value, Value] = {}
        self._stays = stays
        for node in nodes:
            self._copies[node] = node.with_operands(tuple(map(self.copy_of, node.operands)))

    def copy_of(self, value: Value) -> Value:
        if value not in self._copies:
            if self._stays(value):
                return value
            self.arguments.append(value)
            self._copies[value] = placeholder(value.dtype, value.shape)
        return self._copies[value]

    def inputs(self, name: str) -> list[Input]:
        numbered = enumerate(self.arguments)
        return [Input(self._copies[x], Role.ARGUMENT, f"{name}{n}") for n, x in numbered]


def _whole(node: Value) -> tuple[Value, ...]:
    return results(node) if node.parts else (node,)


def prefix(graph: Graph, count: int) -> Graph:
    """The first `count` nodes. It returns those that the rest would need, and updates nothing."""
    needed = {*graph.roots, *(x for node in graph.nodes[count:] for x in node.operands)}
    outputs = [x for node in graph.nodes[:count] if node in needed for x in _whole(node)]
    return Graph(graph.inputs, outputs)


def neighbourhood(node: Value, depth: int) -> tuple[Graph, list[Value]]:
    """`node` and what it is computed from, `depth` ops back; and the values of its arguments."""
    inside: set[Value] = set()
    level = [node]
    while level:
        inside.update(level)
        depth -= 1
        operands = dict.fromkeys(x for user in level for x in user.operands)
        level = [x for x in operands if x not in inside and _belongs(x, depth)]
    cut = Cut(sorted(inside, key=lambda value: value.serial))
    return Graph(cut.inputs("x"), _whole(cut.copy_of(node))), cut.arguments


def _belongs(value: Value, depth_left: int) -> bool:
    """Constants stay constants, since passes look at them. Several results cannot be an input."""
    return value.op != "input" and (depth_left > 0 or is_constant(value) or bool(value.parts))
