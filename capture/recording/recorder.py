"""The graph that one capture is building.

IR values point to their operands, so only the checks and a few counters need to be kept here.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch

from ...ir import errors, ops
from ...ir.errors import CaptureError, NodeLimitError, ScopeCompletedError, WholestepError
from ...ir.graph import Check, Graph
from ...ir.interrupts import Abandonable
from ...ir.passes import simplify
from ...ir.passes.loops import prune_loops
from ...ir.passes.rewrite import Rules, rewrite
from ...ir.patterns import producer
from ...ir.source import Source, origin
from ...ir.temporary import temporarily
from ...ir.types import BOOL, INT64, Shape
from ...ir.value import Value
from ...ir.verifier import verified
from .. import internals
from ..frames import OpSources, Owner, owner_of, raised_at, user_source
from .host_values import HostValues, no_value

_STAND_IN = re.compile(r"Captured(Float|Int|Bool|Number)")
_MISUSES_OF_A_SCOPE = (
    *(errors.ScopeActiveError, errors.ScopeCompletedError, errors.UnknownValueError),
    *(errors.RepeatedValueError, errors.ComputedInputError, errors.UndeclaredInputError),
)
"""They leave the capture as it was, so the block may correct them."""
_MAX_BRANCHES = 64
_MAX_REFUSALS_CAUGHT = 200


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


class InterruptedBetweenOps(Abandonable):
    """Holds a signal until the next op, unless it lands in the user's code or comes twice.

    Elsewhere it could strike while torch's dispatch modes are half switched.
    """

    __slots__ = ("_outside",)

    def __init__(self, outside: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._outside = outside

    def deliver(self) -> None:
        if self._pending:
            with self._outside():  # A handler is no part of the step.
                super().deliver()

    def _may_run_in(self, code: CodeType) -> bool:
        return owner_of(code.co_filename) is Owner.USER


class Probe(torch.linalg.LinAlgError, IndexError, ValueError):
    """Raised where an op fails on this call's data, to see whether the step would catch that.

    It is of each class that eager raises in such a case.
    """

    def __init__(self, line: Source | None) -> None:
        super().__init__("the op fails on this data")
        self.line, self.was_raised = line, False


class Recorder:
    def __init__(
        self,
        max_nodes: int,
        sources: OpSources,
        has_named_sizes: bool,
        interrupts: InterruptedBetweenOps,
    ) -> None:
        self.ids = itertools.count()
        """Numbers the captured tensors, for error messages."""
        self.checks: list[Check] = []
        self.host_values = HostValues()
        self.randomness = RandomStreams()
        self.interrupts = interrupts
        self.symbolics: list[weakref.ref[Any]] = []
        """The symbolic numbers that user code was given. They expire when the capture ends."""
        self.completed = False
        self.evaluate: Callable[[Value], bool] | None = None
        """Computes a flag from this call's data. If it is set, a branch on data becomes a check."""
        self.probe: Probe | None = None
        self.review: Callable[[Check], Check] = lambda check: check
        """Sees each op's check before it is kept, and may change it or refuse it."""
        self.refusal: WholestepError | None = None
        """One that the step has caught. The capture is lost, whatever the handler does."""
        self.shows_values = False
        """Whether the text of a stand-in has to be that of the real value, or be refused."""
        self.has_branched = False
        """Whether what the capture does, or why it is refused, may depend on this call's data."""
        self._branches: dict[Value, bool] = {}
        self._refusals_caught = 0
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
        self.require_no_refusal()
        self.interrupts.deliver()
        self._op_count += 1
        if self._op_count > self._max_nodes:
            raise NodeLimitError(
                f"the capture passed {self._max_nodes} operations. A Python loop is unrolled, so "
                "compile its body instead, or raise ws.Options(max_nodes=...).",
                user_source(),
            )
        origin.source = self._sources.current()

    def require_no_refusal(self) -> None:
        if self.refusal is not None:
            raise self.refusal

    def note_caught(self, error: BaseException) -> None:
        """A handler is about to get `error`. If eager would not raise it, that is a refusal."""
        try:
            self.explain(error)
            if isinstance(error, TypeError | AttributeError) and _STAND_IN.search(str(error)):
                raise CaptureError(
                    f"the step needs a real value where capture has none: {error}.",
                    raised_at(error),
                )
        except CaptureError as explained:
            error = explained
        if isinstance(error, WholestepError) and not isinstance(error, _MISUSES_OF_A_SCOPE):
            self.refusal = self.refusal or error
            self._refusals_caught += 1

    def require_progress(self) -> None:
        """Ends a loop that tries a refused op again and again."""
        if self._refusals_caught > _MAX_REFUSALS_CAUGHT:
            self.require_no_refusal()

    def add_check(self, check: Check) -> None:
        probe, evaluate = self.probe, self.evaluate
        is_probed = probe is not None and probe.line is not None and check.source == probe.line
        if probe and is_probed and evaluate and not evaluate(check.passed):
            probe.was_raised = True
            raise probe
        self.checks.append(self.review(check))

    @property
    def may_branch_on_data(self) -> bool:
        return self.evaluate is not None

    def concrete(self, value: Value, capture_id: int) -> Any:
        """The 0-d `value` as a plain number, because Python is about to depend on it."""
        if value.dtype == BOOL and self.host_values.peek(value) is None:
            if self._error_if_true:
                self.add_check(Check(~value, self._error_if_true, source=user_source()))
                return False
            if self.evaluate is not None:
                return self._branch(value, self.evaluate)
        return self.host_values.decide(value, capture_id).item()

    def _branch(self, flag: Value, evaluate: Callable[[Value], bool]) -> bool:
        if flag not in self._branches:
            if len(self._branches) == _MAX_BRANCHES:
                raise CaptureError(
                    f"the step branches on tensor data over {_MAX_BRANCHES} times, as a loop that "
                    "runs until it converges does. Write that loop with torch.while_loop.",
                    user_source(),
                )
            taken = self._branches[flag] = evaluate(flag)
            self.has_branched = True
            self._assume(flag if taken else ~flag, "the data takes another branch")
        return self._branches[flag]

    def _assume(self, flag: Value, message: str) -> None:
        if any(
            producer(x.passed).op == "foreign" and not ops.is_collective(x.passed)
            for x in self.checks
        ):
            raise CaptureError(
                "the step branches on tensor data after a custom op, which would run twice if a "
                "call took the other branch. Choose with torch.where or torch.cond.",
                user_source(),
            )
        self.checks.append(Check(flag, message, source=user_source(), is_branch=True))

    def expect(self, flag: Value, message: str) -> bool:
        """Whether a flag that is nearly always true is so. One that depends on data is assumed."""
        if (known := self.host_values.peek(flag)) is not None:
            # An optimizer's own numbers stay in range, and checking them would slow every step.
            is_checked = flag in self.host_values.from_python_state or not known
            return self.host_values.decide(flag, 0, keeps_sizes=True).item() if is_checked else True
        if self.evaluate is not None:
            self._assume(flag, message)
        else:
            self.add_check(Check(flag, message, source=user_source()))
        return True

    def branches_as_checks(self, message: str) -> contextlib.AbstractContextManager[None]:
        """For code whose only branches on data are `if bad: raise`. Each becomes a check."""
        return temporarily(self, "_error_if_true", message)

    def simplified(self, graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
        """Most rewrites compare sizes, so they wait until any named dimensions have values."""
        if self._has_named_sizes:
            return verified("capture", prune_loops(rewrite(graph, Rules(), fixed)), graph)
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
