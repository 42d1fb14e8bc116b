"""The graph that one capture is building.

IR values point to their operands, so only the checks and a few counters need to be kept here.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from ...ir.errors import CaptureError, NodeLimitError, ScopeCompletedError
from ...ir.graph import Check, Graph
from ...ir.passes import simplify
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.source import origin
from ...ir.types import BOOL
from ...ir.value import Value
from .. import internals
from ..frames import OpSources, raised_at, user_source
from .host_values import HostValues, no_value
from .interrupts import InterruptedBetweenOps
from .random_streams import RandomStreams


class Recorder:
    def __init__(
        self,
        max_nodes: int,
        sources: OpSources,
        interrupts: InterruptedBetweenOps,
        has_named_sizes: bool,
    ) -> None:
        self.ids = itertools.count()
        """Numbers the captured tensors, for error messages."""
        self.checks: list[Check] = []
        self.host_values = HostValues()
        self.randomness = RandomStreams()
        self.symbolics: list[weakref.ref[Any]] = []
        """The symbolic numbers that user code was given. They expire when the capture ends."""
        self.completed = False
        self._max_nodes, self._op_count = max_nodes, 0
        self._sources, self._interrupts = sources, interrupts
        self._has_named_sizes = has_named_sizes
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
        self._interrupts.deliver()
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

    @contextlib.contextmanager
    def branches_as_checks(self, message: str) -> Iterator[None]:
        """For code whose only branches on data are `if bad: raise`. Each becomes a check."""
        outer, self._error_if_true = self._error_if_true, message
        try:
            yield
        finally:
            self._error_if_true = outer

    def simplified(self, graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
        """Most rewrites compare sizes, so they wait until any named dimensions have values."""
        return rewrite(graph, Rules(), fixed) if self._has_named_sizes else simplify(graph, fixed)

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
