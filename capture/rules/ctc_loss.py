"""Connectionist temporal classification, unrolled over time. Lengths may be tensor data.

A state is a place in the target with a blank before, between and after its labels. `alpha` and
`beta` are the log probabilities of reaching a state from the start and from the end, and both
include the state's own emission.
"""

from __future__ import annotations

import math
from typing import Any

from ...ir import ops
from ...ir.types import FLOAT32, FLOAT64, INT64
from ...ir.value import Value
from .operands import checked_index, require_at_run_time
from .table import aten, equivalent, self_typed

Lengths = Value | list[int]


def _log_sum(terms: Value) -> Value:
    """logsumexp over the first axis."""
    peak = ops.reduce("max", terms, [0])
    peak = ops.select(ops.eq(peak, -math.inf), 0, peak)
    return ops.log(ops.reduce_sum(ops.exp(terms - peak), [0])) + peak


def _column(lengths: Lengths, batch: int) -> Value:
    column = lengths if isinstance(lengths, Value) else ops.constant(lengths, INT64)
    if column.size != batch:
        raise RuntimeError("ctc_loss needs one input length and one target length for each sample")
    return ops.reshape(ops.cast(column, INT64), (batch, 1))


class _Lattice:
    def __init__(
        self, scores: Value, targets: Value, inputs: Lengths, outputs: Lengths, blank: int
    ) -> None:
        if scores.ndim != 3 or not scores.size or scores.dtype not in (FLOAT32, FLOAT64):
            raise RuntimeError(f"ctc_loss cannot take log_probs of type {scores.type}")
        self.steps, batch, classes = scores.shape
        if not 0 <= blank < classes:
            raise RuntimeError("blank must be in label range")
        self.input_lengths, lengths = _column(inputs, batch), _column(outputs, batch)
        labels = checked_index(self._labels(targets, lengths, blank), classes, "a ctc_loss target")
        self.labels = ops.pad(labels, [(0, 0, 0), (1, int(labels.shape[1] > 0), 1)], blank)
        self.state = ops.positions(self.labels.shape, 1)
        self.last = 2 * lengths
        emitted = ops.gather(scores, [ops.positions(self.labels.shape, 0), self.labels], [1, 2])
        self.emitted = ops.select(self.state <= self.last, ops.move_axis(emitted, -1, 0), -math.inf)

    def _labels(self, targets: Value, lengths: Value, blank: int) -> Value:
        """The targets as [batch, longest]. They may be given padded or concatenated."""
        # A target with more labels than there are steps has no path anyway.
        longest = min(targets.shape[-1], self.steps)
        place = ops.positions((lengths.shape[0], longest), 1)
        if targets.ndim == 1:
            fits = ops.eq(ops.reduce_sum(lengths), targets.size)
            labels = ops.gather(targets, [ops.scan("sum", lengths, 0) - lengths + place], [0])
        else:
            fits, labels = lengths <= targets.shape[1], ops.narrow(targets, 1, 0, longest)
        require_at_run_time(
            fits & (lengths >= 0) & (self.input_lengths >= 0) & (self.input_lengths <= self.steps),
            "ctc_loss's lengths must fit log_probs and targets",
        )
        return ops.select(place < lengths, ops.cast(labels, INT64), blank)

    def _advance(self, paths: Value, direction: int, time: int) -> Value:
        def shifted(x: Value, states: int, fill: float = -math.inf) -> Value:
            return ops.pad_axis(x, 1, states * direction, -states * direction, fill)

        may_skip = ops.ne(self.labels, shifted(self.labels, 2, 0))
        skipped = ops.select(may_skip, shifted(paths, 2), -math.inf)
        ways = ops.stack([paths, shifted(paths, 1), skipped], 0)
        return _log_sum(ways) + ops.slice_at(self.emitted, 0, time)

    def _walk(self, start: Value | int, direction: int) -> list[Value]:
        """The log probabilities of the paths from the state `start`, at each time step."""
        is_start = ops.eq(self.state, start)
        paths = ops.select(is_start, 0, ops.full(self.labels.shape, -math.inf, self.emitted.dtype))
        history = []
        for time in range(self.steps)[::direction]:
            is_running = time < self.input_lengths
            paths = ops.select(is_running, self._advance(paths, direction, time), paths)
            history.append(paths)
        return history[::direction]

    def alpha(self) -> tuple[Value, Value]:
        """Returns alpha at every time step, and the negative log likelihood."""
        history = self._walk(0, 1)
        ends = ops.select(self.state >= self.last - 1, history[-1], -math.inf)
        return ops.stack(history, 1), -_log_sum(ops.transpose(ends, (1, 0)))

    def beta(self) -> Value:
        return ops.stack(self._walk(self.last, -1), 1)


@self_typed(aten._ctc_loss.default, aten._ctc_loss.Tensor)
def ctc_loss(*arguments: Any) -> tuple[Value, Value]:
    alpha, loss = _Lattice(*arguments[:5]).alpha()
    return loss, alpha


@self_typed(aten._ctc_loss_backward.default, aten._ctc_loss_backward.Tensor)
def ctc_loss_backward(grad: Value, scores: Value, *arguments: Any) -> Value:
    targets, inputs, outputs, loss, alpha, blank, zero_infinity = arguments
    lattice, loss = _Lattice(scores, targets, inputs, outputs, blank), ops.along(loss, 1, 3)
    through = ops.transpose(alpha + lattice.beta(), (1, 0, 2))
    labels = ops.broadcast(lattice.labels, through.shape)
    share = ops.exp(through + loss - ops.take_along(scores, labels, 2))
    share = ops.select(lattice.state <= lattice.last, share, 0)
    # Eager gives the gradient for the logits, which a log_softmax before it leaves unchanged.
    result = ops.exp(scores) - ops.put_along(ops.full_like(scores, 0), share, labels, 2, "add")
    impossible = ops.eq(loss, math.inf)
    result = ops.select(
        impossible, 0 if zero_infinity else math.nan, result * ops.along(grad, 1, 3)
    )
    return ops.select(ops.positions(scores.shape, 0) < lattice.input_lengths, result, 0)


_VENDOR_CHOICES = [f"_use_{library}_ctc_loss" for library in ("cudnn", "miopen")]


@equivalent(*(getattr(aten, name) for name in _VENDOR_CHOICES if hasattr(aten, name)))
def uses_vendors_kernel(*_: Any) -> bool:
    """The answer depends on the lengths' contents, and either kernel gives the same loss."""
    return False
