"""The graph that one capture is building.

IR values point to their operands, so only the checks and a few counters need to be kept here.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from ...ir import ops
from ...ir.errors import CaptureError, NodeLimitError, ScopeCompletedError
from ...ir.graph import Check, Graph
from ...ir.interrupts import Uninterrupted
from ...ir.passes import simplify
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.source import origin
from ...ir.temporary import temporarily
from ...ir.types import BOOL, INT64, Shape
from ...ir.value import Value
from ...ir.verifier import verified
from .. import internals
from ..frames import OpSources, Owner, owner_of, raised_at, user_source
from .host_values import HostValues, no_value


class RandomStreams:
    """Each call takes one seed from torch's generator, and each random op is a stream of it."""

    def __init__(self) -> None:
        self.seed: Value | None = None
        """The graph's input for the seed, once an op has drawn."""
        self.stream = 0
        """The number of the next stream. Setting it back repeats earlier draws."""
        self.may_rewind = False
        """Whether the step has saved the generator's state, as checkpointing does."""

    def bits(self, shape: Shape) -> Value:
        if self.seed is None:
            self.seed = ops.placeholder(INT64)
        self.stream += 1
        return ops.random_bits(self.seed, self.stream - 1, shape)


class InterruptedBetweenOps(Uninterrupted):
    """Holds a signal until the next op, unless it lands in the user's code or comes twice.

    Elsewhere it could strike while torch's dispatch modes are half switched.
    """

    __slots__ = ()

    def _hold(self, number: int, frame: Any) -> None:
        is_repeated = number in self._pending
        super()._hold(number, frame)
        if is_repeated or frame is None or owner_of(frame.f_code.co_filename) is Owner.USER:
            self.deliver()


class Recorder:
    def __init__(self, max_nodes: int, sources: OpSources, has_named_sizes: bool) -> None:
        self.ids = itertools.count()
        """Numbers the captured tensors, for error messages."""
        self.checks: list[Check] = []
        self.host_values = HostValues()
        self.randomness = RandomStreams()
        self.interrupts = InterruptedBetweenOps()
        self.symbolics: list[weakref.ref[Any]] = []
        """The symbolic numbers that user code was given. They expire when the capture ends."""
        self.completed = False
        self._max_nodes, self._op_count = max_nodes, 0
        self._sources, self._has_named_sizes = sources, has_named_sizes
        self._error_if_true: str | None = None

    def require_open(self) -> None:
        if self.completed:
            raise ScopeCompletedError(
                "this scope is complete, and records nothing more. "
                "Move the line before scope.complete, or after the with block.",
                user_source(),
            )

    def begin_op(self) -> None:
        self.require_open()
        self.interrupts.deliver()
        self._op_count += 1
        if self._op_count > self._max_nodes:
            raise NodeLimitError(
                f"the capture passed {self._max_nodes} operations. A Python loop is unrolled, so "
                "compile its body instead, or raise ws.Options(max_nodes=...).",
                user_source(),
            )
        origin.source = self._sources.current()

    def concrete(self, value: Value, capture_id: int) -> Any:
        """The 0-d `value` as a plain number, because Python is about to depend on it."""
        if self._error_if_true and value.dtype == BOOL and self.host_values.peek(value) is None:
            self.checks.append(Check(~value, self._error_if_true, source=user_source()))
            return False
        return self.host_values.decide(value, capture_id).item()

    def branches_as_checks(self, message: str) -> contextlib.AbstractContextManager[None]:
        """For code whose only branches on data are `if bad: raise`. Each becomes a check."""
        return temporarily(self, "_error_if_true", message)

    def simplified(self, graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
        """Most rewrites compare sizes, so they wait until any named dimensions have values."""
        if self._has_named_sizes:
            return verified("capture", rewrite(graph, Rules(), fixed), graph)
        return simplify(graph, fixed)

    def explain(self, error: BaseException | None) -> None:
        """Raises our own error in place of one that torch words in terms of its internals."""
        if error is not None and internals.is_data_access(error):
            raise no_value(next(self.ids), read_at=raised_at(error)) from error
        if isinstance(error, IndexError) and "(got CapturedInt)" in str(error):
            raise CaptureError(
                "the step indexes a tensor with a number from .item(), which exists only when the "
                "compiled program runs. Leave out the .item(): a 0-d tensor works as an index.",
                raised_at(error),
            ) from error
