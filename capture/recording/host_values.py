"""Values that Python may look at during capture, because the host can compute them before a call.

The host is the Python process, as opposed to the compiled program. It knows the values that depend
only on constants, hyperparameters and step counters. Looking at one that can change adds a guard,
called a condition, which is checked before every call.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from ...ir import ops
from ...ir.errors import UninitializedValueError
from ...ir.graph import Check
from ...ir.interpreter import kernel_for
from ...ir.sizes.expressions import Formula, as_size, assuming, dims_in, example_of, substitute
from ...ir.source import Source
from ...ir.types import BOOL, INT64, Array
from ...ir.value import Value, apply
from ..frames import user_source


def no_value(
    capture_id: int, made_at: Source | None = None, read_at: Source | None = None
) -> UninitializedValueError:
    made = f" (made at {made_at.file}:{made_at.line})" if made_at else ""
    return UninitializedValueError(
        f"capture tensor {capture_id} has no initialized value{made}. Its contents exist only "
        "when the compiled program runs, so Python cannot read them, move them out or branch on "
        "them now. Return the tensor, or its .item(), and use it after the call; to choose by "
        "data inside the step, use torch.where.",
        read_at or user_source(),
    )


class HostValues:
    def __init__(self) -> None:
        self.conditions: list[Check] = []
        self.answers: dict[Hashable, bool] = {}
        """Comparisons that are guarded already. An optimizer repeats them for each parameter."""
        self._arrays: dict[Value, Array | None] = {}
        self._varying: set[Value] = set()
        self.from_python_state: dict[Value, str] = {}
        """Each peeked value that depends on a number that is no optimizer's, with its name."""
        self.left_to_graph: set[Value] = set()
        """Positions that the host knows, but that change too often to be guarded."""
        self.has_decided_by_state = False
        """Whether any of the conditions is on one of those."""
        self.fixed_ints: list[Value] = []
        """The varying ints that Python has used as it uses sizes: by their exact values."""
        self.indices: set[Value] = set()
        """Not counted among those: a later capture looks up any such index with no name for it."""
        self._sized: dict[Value, set[Formula]] = {}
        """The named dimensions that a value depends on."""

    def offer(self, placeholder: Value, current: Array) -> None:
        """Says that the host can read this input before each call, and what it holds now."""
        self._arrays[placeholder] = current
        self._varying.add(placeholder)

    def peek(self, value: Value) -> Array | None:
        """The contents that `value` would have in a call made now, if the host can tell."""
        arrays, stack = self._arrays, [value]
        while stack:
            node = stack[-1]
            if node in arrays:
                stack.pop()
            elif node.op in ("input", "foreign") or any(
                x in arrays and arrays[x] is None for x in node.operands
            ):
                arrays[node] = None
            elif waiting := [x for x in node.operands if x not in arrays]:
                stack += waiting
            else:
                static = node if assuming.facts is None else self._at_example(node)
                with np.errstate(all="ignore"):
                    arrays[node] = kernel_for(static)(*(arrays[x] for x in node.operands))
                if not self._varying.isdisjoint(node.operands):
                    self._varying.add(node)
                    for operand in self.from_python_state.keys() & node.operands:
                        self.from_python_state[node] = self.from_python_state[operand]
        return arrays[value]

    def _at_example(self, node: Value) -> Value:
        attrs = substitute(tuple(node.attrs.values()), example_of)
        found = {dim for x in node.attrs.values() for dim in dims_in(x)}
        found.update(*(self._sized.get(x, ()) for x in node.operands))
        if not found:
            return node
        self._sized[node] = found
        if node.op == "result":
            return node
        operands = [ops.placeholder(*substitute(x.type, example_of)) for x in node.operands]
        return apply(node.op, *operands, **dict(zip(node.attrs, attrs, strict=True)))

    def constant(self, value: Value) -> Array | None:
        """The contents of `value`, if they are the same on every call."""
        array = self.peek(value)
        return None if value in self._varying or value in self._sized else array

    def decide(self, value: Value, capture_id: int, keeps_sizes: bool = False) -> Array:
        """The contents of `value`, for Python to depend on. Guards them; raises for data.

        With `keeps_sizes`, the guard takes the named sizes of each call, and does not fix them.
        """
        array = self.peek(value)
        if array is None:
            raise no_value(capture_id)
        dims = () if keeps_sizes and value in self._varying else self._sized.get(value, ())
        for dim in sorted(dims, key=str):
            as_size(dim).fixed()
        if value in self._varying:
            # Comparing an int with a named size has just fixed that size.
            used = value.operands if dims and value.dtype == BOOL else [value]
            self.fixed_ints += (x for x in used if x.dtype == INT64 and x not in self.indices)
            expected = ops.constant(array, value.dtype)
            is_equal = ops.eq(value, expected)
            if value.dtype.kind == "f" and not array.all():  # Zero has a sign.
                is_equal &= ops.eq(1 / value, 1 / expected)
            same = ops.reduce("min", is_equal)
            self.has_decided_by_state |= value in self.from_python_state
            name = self.from_python_state.get(value, "a hyperparameter or step counter")
            message = f"{name} now takes another branch"
            if value.dtype != BOOL and value in self.from_python_state:
                message = f"{name} has changed, and is needed as a plain number, as an index is"
            self.conditions.append(Check(same, message, source=user_source()))
        return array
