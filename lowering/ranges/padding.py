"""Turns a graph with named dimensions into a static one that takes their sizes as numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...ir import ops, traits
from ...ir.errors import InvalidGraphError
from ...ir.graph import Graph, Input, Role
from ...ir.passes import simplify
from ...ir.passes.attention_forms import is_causal, simplify_attention
from ...ir.passes.bind_dims import rebuilt
from ...ir.registry import OPS
from ...ir.sizes import Formula, Size, Symbolic, is_symbolic, names_in
from ...ir.sizes.arithmetic import partly_bound
from ...ir.sizes.dimensions import Ranges
from ...ir.sizes.expressions import UndecidedError, assuming
from ...ir.sizes.facts import Facts
from ...ir.source import built_at
from ...ir.temporary import temporarily
from ...ir.types import Shape
from ...ir.value import Value
from ...ir.verifier import verified
from .arrays import Arrays, Padded, plain
from .control_flow import pad_control_flow
from .ops import UnservedError
from .rules import RULES


@dataclass(frozen=True, eq=False)
class PaddedGraph:
    graph: Graph
    """It has the inputs of the original, and then one number for each of `numbers`."""
    numbers: Sequence[Symbolic]
    capacities: Mapping[Size, int]
    conditions: Sequence[Formula]

    def numbers_at(self, sizes: Mapping[str, int]) -> list[Any]:
        """What a call passes. Raises UnservedError for the odd size that the graph is wrong for."""
        try:
            for size, capacity in self.capacities.items():
                if not 1 <= (found := size.evaluate(sizes)) <= capacity:
                    raise UnservedError(f"an axis of the size {size} has {found} elements")
            for condition in self.conditions:
                if not condition.evaluate(sizes):
                    raise UnservedError(f"the code for its range needs {condition}")
            numbers = [number.evaluate(sizes) for number in self.numbers]
            if any(isinstance(x, int) and x.bit_length() > 63 for x in numbers):
                raise UnservedError("a number that follows from them needs over 64 bits")
            return numbers
        except (ArithmeticError, ValueError) as error:
            raise UnservedError(f"a size cannot be computed: {error}") from None


def pad_graph(graph: Graph, ranges: Ranges, is_claimed: Callable[[Value], bool]) -> PaddedGraph:
    """The result depends on no call, so stored code fits it. Raises UnservedError if it has none.

    `is_claimed` tells the composites that the back end has kernels for.
    """
    padder = _Padder(graph, ranges, is_claimed)
    try:
        return padder.pad(simplify_attention(graph, padder.is_causal))
    except UndecidedError as error:
        raise UnservedError(f"an op depends on a named size: {error}") from None
    except InvalidGraphError as error:
        raise UnservedError(f"the graph is not valid at the end of the range: {error}") from None


class _Padder:
    """It is also the `Site` that each rule is given."""

    op: str
    shape: Shape

    def __init__(self, graph: Graph, ranges: Ranges, is_claimed: Callable[[Value], bool]) -> None:
        self.arrays, self._is_claimed = Arrays(ranges), is_claimed
        self._fixed = {name: low for name, (low, high) in ranges.items() if low == high}
        self._conditions: dict[Formula, None] = {}
        self._done: dict[Value, Any] = {}
        self._inputs = []
        for entry in graph.inputs:
            shape = self._resolved(entry.value.shape)
            value = ops.placeholder(entry.value.dtype, self.arrays.capacities_of(shape))
            self._inputs.append(replace(entry, value=value))
            is_padded = is_symbolic(shape) and value.size
            self._done[entry.value] = (
                self.arrays.unpack(value, shape) if is_padded else Padded(value, plain(shape))
            )

    def pad(self, graph: Graph) -> PaddedGraph:
        for node in graph.nodes:
            self._padded(node)
        outputs = [self._output(x) for x in graph.outputs]
        updates = {
            self._done[state].value: self._static(new) for state, new in graph.updates.items()
        }
        checks = [replace(check, passed=self._static(check.passed)) for check in graph.checks]
        numbers = self.arrays.numbers
        inputs = [*self._inputs, *(Input(x, Role.NUMBER, str(n)) for n, x in numbers.items())]
        padded = simplify(verified("pad", Graph(inputs, outputs, updates, checks)))
        return PaddedGraph(padded, [*numbers], self.arrays.capacities, [*self._conditions])

    def _output(self, node: Value) -> Value:
        shape, x = self._resolved(node.shape), self._padded(node)
        if is_symbolic(shape) and not x.value.size:
            raise UnservedError("a result is empty")
        return self.arrays.pack(x, shape) if is_symbolic(shape) else self._static(node)

    def _static(self, node: Value) -> Value:
        """A value of a static shape may still be held in a size that capture assumed equal."""
        axes = plain(self._resolved(node.shape))
        return self.arrays.conformed(self._padded(node), dict(enumerate(axes))).value

    def require(self, conditions: Sequence[Any]) -> None:
        for condition in conditions:
            if condition is False:
                raise UnservedError(f"{self.op} reaches outside its operand")
            if condition is not True:
                self._conditions[condition] = None

    def is_claimed(self, node: Value) -> bool:
        return self._is_claimed(node)

    def is_causal(self, bias: Value, scores: tuple[int, int]) -> bool:
        """A bias that is causal when padded, and reads no size, is causal at every size."""
        x, sizes = self._padded(bias), self._resolved(scores)
        rows, columns = self.arrays.capacities_of(sizes)
        return x.axes[-2:] == plain(sizes) and is_causal(x.value, (rows, columns))

    def _resolved(self, x: Any) -> Any:
        return partly_bound(x, self._fixed) if self._fixed else x

    def _padded(self, root: Value) -> Any:
        stack = [root]
        while stack:
            if (node := stack[-1]) in self._done:
                stack.pop()
            elif waiting := [x for x in node.operands if x not in self._done]:
                stack += reversed(waiting)
            else:
                with built_at(node.source):
                    self._done[node] = self._build(node)
        return self._done[root]

    def _inside(self, outputs: Sequence[Value], inputs: Mapping[Value, Padded]) -> list[Padded]:
        with temporarily(self, "_done", dict(inputs)):
            return [*map(self._padded, outputs)]

    def _build(self, node: Value) -> Padded | Sequence[Padded]:
        operands = [self._done[x] for x in node.operands]
        if node.op == "result":
            return operands[0][node.attrs["index"]]
        attrs = {name: self._resolved(attr) for name, attr in node.attrs.items()}
        self.op, self.shape = node.op, self._resolved(node.shape)
        if node.op in traits.CONTROL_FLOW:
            return pad_control_flow(node, operands, self.arrays, self._resolved, self._inside)
        if not names_in((*(x.axes for x in operands), *attrs.values())):
            new = rebuilt(node.op, [x.value for x in operands], attrs)
            found = [Padded(x, plain(x.shape)) for x in (ops.results(new) if node.parts else [new])]
            return found if node.parts else found[0]
        if 0 in self.shape and not node.parts:
            empty = ops.full(self.arrays.capacities_of(self.shape), 0, node.dtype)
            return Padded(empty, plain(self.shape))
        rule = RULES.get(node.op)
        if rule is not None and (result := rule(self, *operands, **attrs)) is not None:
            return result
        return self._expanded(node, operands, attrs)

    def _expanded(self, node: Value, operands: list[Padded], attrs: dict[str, Any]) -> Any:
        if (expand := OPS[node.op].expand) is None:
            raise UnservedError(f"{attrs.get('target', node.op)} has no kernel that takes sizes")
        stand_ins = [ops.placeholder(x.value.dtype, x.shape) for x in operands]
        self._done.update(zip(stand_ins, operands, strict=True))
        with temporarily(assuming, "facts", facts := Facts()):
            expansion = expand(*stand_ins, **attrs)
        self.require([*facts.constraints])
        return [*map(self._padded, expansion)] if node.parts else self._padded(expansion)
