"""Records a step over the rows of sequences as one loop, and its gradient as a loop backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...ir import ops, traits
from ...ir.errors import CaptureError
from ...ir.ops import LoopInputs
from ...ir.ops.strided import Geometry
from ...ir.value import Value
from ..frames import user_source
from ..tensors.memory import TensorMemory
from ..tracking.trackers import current_trackers
from .gradient_sums import GradientSums, empty_sum
from .gradients import attached, gradients
from .regions import Enclosure, Region, as_graphs, have_same_types, refusing_draws, require_checks

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors, Tensors], Tensors]
"""From the carried tensors, the rows and the shared ones, to the next carried and the new rows."""


def scan(
    memory: TensorMemory,
    step: Step,
    given: LoopInputs[Tensor],
    reverse: bool = False,
    is_closed: bool = False,
) -> Tensors:
    """The last carried tensors, and then the stacked rows.

    A step that `is_closed` reads only its arguments, so it can run again for a second derivative.
    """
    enclosure = Enclosure(memory, None if is_closed else current_trackers().python, "scan")
    loop = _Loop(memory, enclosure, step, given, reverse)
    sources = [outer for outer, _ in loop.sources]
    twice = functools.partial(_differentiable, step, given, reverse, sources) if is_closed else None
    needs_grad = [x.requires_grad for x in loop.returned]
    return attached(loop.results, needs_grad, sources, loop.backward, twice)


def unrolled(step: Step, given: LoopInputs[Tensor], reverse: bool) -> Tensors:
    """What `scan` returns, from a copy of the step for each row."""
    state, count, rows, way = given.carried, len(given.carried), [], -1 if reverse else 1
    for row in [*zip(*(x.unbind(0) for x in given.scanned), strict=True)][::way]:
        found = step(state, row, given.shared)
        state = [*found[:count]]
        rows.append(found[count:])
    return [*state, *map(torch.stack, zip(*rows[::way], strict=True))]


def _differentiable(
    step: Step,
    given: LoopInputs[Tensor],
    reverse: bool,
    sources: Tensors,
    grads: Sequence[Tensor | None],
) -> Tensors:
    # Each source gets a node of its own, so that no gradient is counted through another source.
    views = [x.view_as(x) for x in sources]
    view_of = dict(zip(map(id, sources), views, strict=True))
    inputs = LoopInputs(*([view_of.get(id(x), x) for x in own] for own in given))
    return gradients(unrolled(step, inputs, reverse), views, grads, create_graph=True)


def _key(value: Value) -> Hashable:
    return (value.operands[0], value.attrs["index"]) if value.op == "result" else value


def _varying(nodes: Sequence[Value], starts: Sequence[Value]) -> dict[Value, None]:
    found = dict.fromkeys(starts)
    for node in nodes:
        if any(x in found for x in node.operands):
            found[node] = None
    return found


class _Loop:
    def __init__(
        self,
        memory: TensorMemory,
        enclosure: Enclosure,
        step: Step,
        given: LoopInputs[Tensor],
        reverse: bool,
    ) -> None:
        self._memory, self._reverse, recorder = memory, reverse, memory.recorder
        first, sequences = ([*map(memory.read, own)] for own in given[:2])
        self._length, count = sequences[0].shape[0], len(first)
        carried = [ops.placeholder(x.dtype, x.shape) for x in first]
        rows = [ops.placeholder(x.dtype, x.shape[1:]) for x in sequences]
        self._region = region = Region()
        with region.recording(recorder), refusing_draws(recorder, "scan"), _no_outer_hooks():
            self._state = [*map(self._tensor, carried, given.carried)]
            row_tensors = [*map(self._tensor, rows, given.scanned)]
            for x in self._state if torch.is_grad_enabled() else ():
                x.requires_grad_(x.is_floating_point() or x.is_complex())
            for x, whole in zip(row_tensors, given.scanned, strict=True):
                x.requires_grad_(whole.requires_grad and torch.is_grad_enabled())
            shared = enclosure.stand_in(given.shared)
            self.returned = enclosure.run(step, (self._state, row_tensors, shared))
            region.outputs = [*map(memory.read, self.returned)]
        if not have_same_types(first, region.outputs[:count]):
            before, after = ([str(x.type) for x in own] for own in (first, region.outputs[:count]))
            raise CaptureError(
                f"the function given to scan takes the carry {before} and returns {after}. "
                "Make them agree in number, shape and dtype.",
                user_source(),
            )
        pairs = zip((*given.carried, *given.scanned), (*self._state, *row_tensors), strict=True)
        self.sources = [(outer, leaf) for outer, leaf in pairs if outer.requires_grad]
        self.sources = self.sources if torch.is_grad_enabled() else []
        self.sources += enclosure.sources_of(self.returned)
        self._rows = row_tensors
        with region.recording(recorder):
            saved = self._saved([*carried, *rows]) if self.sources else []
        finals, stacks = self._emit(
            region,
            [*zip(carried, first, region.outputs, strict=False)],
            dict(zip(rows, sequences, strict=True)),
            [*region.outputs[count:], *saved],
            reverse,
        )
        self._stacks = {_key(x): stacks[x] for x in saved}
        values = [*finals, *(stacks[x] for x in region.outputs[count:])]
        self.results = [*map(self._tensor, values, self.returned)]

    def _tensor(self, value: Value, like: Tensor) -> Tensor:
        return self._memory.new_tensor(value, Geometry.contiguous(value.shape), like.device)

    def _saved(self, inputs: Sequence[Value]) -> list[Value]:
        """All that a gradient might read, other than views. `prune_loops` drops what none does."""
        saved: list[Value] = []
        for x in _varying(self._region.walk()[0], inputs):
            if x.op not in traits.VIEW and x.op not in ("strided_read", "result"):
                saved += ops.results(x) if x.parts else [x]
        return saved

    def _emit(
        self,
        region: Region,
        carried: Sequence[tuple[Value, Value, Value]],
        rows: Mapping[Value, Value],
        stacked: Sequence[Value],
        reverse: bool,
    ) -> tuple[Sequence[Value], dict[Value, Value]]:
        """Builds a loop. Each of `carried` is a placeholder, its first value and its next one."""
        recorder, count, carried = self._memory.recorder, len(carried), [*carried]
        with region.recording(recorder):
            for check in region.checks:
                so_far = ops.placeholder(check.passed.dtype)
                carried.append((so_far, ops.constant(True), so_far & check.passed))
        inputs, first, following = ([x[column] for x in carried] for column in range(3))
        whole = replace(region, outputs=[*following, *stacked])
        shared, (body,) = as_graphs([whole], [*inputs, *rows])
        found = ops.loop(LoopInputs(first, [*rows.values()], shared), body, self._length, reverse)
        require_checks(recorder, region.checks, found[count : len(carried)])
        return found[:count], dict(zip(stacked, found[len(carried) :], strict=True))

    def backward(self, grads: Sequence[Tensor | None]) -> Tensors:
        memory, count = self._memory, len(self._state)
        flowing = [n for n, x in enumerate(self._state) if x.requires_grad]
        arriving = {n: memory.read(x) for n, x in enumerate(grads) if x is not None}
        seeds = {n: ops.placeholder(*memory.read(self._state[n]).type) for n in flowing}
        seeds |= {
            n: ops.placeholder(x.dtype, x.shape[1:]) for n, x in arriving.items() if n >= count
        }
        state = [self._state[n] for n in flowing]
        others = [leaf for _, leaf in self.sources if not any(leaf is x for x in state)]
        region = Region([*self._region.spans])
        with region.recording(memory.recorder):
            given = [
                self._tensor(seeds[n], x) if n in seeds else None
                for n, x in enumerate(self.returned)
            ]
            found = gradients(self.returned, [*state, *others], given)
            region.outputs = [*map(memory.read, found)]
        grad_of = dict(zip(map(id, (*state, *others)), region.outputs, strict=True))

        # What the forward loop has stacked is read from there, and the rest is computed again.
        flags = [check.passed for check in region.checks]
        nodes, outer = replace(region, outputs=[*region.outputs, *flags]).walk(self._is_stacked)
        rows = {x: self._stacks[_key(x)] for x in outer if self._is_stacked(x)}
        rows |= {seed: arriving[n] for n, seed in seeds.items() if n >= count}
        sums = GradientSums(_varying(nodes, [*rows, *seeds.values()]))
        own_rows = [grad_of[id(x)] for x in self._rows if x.requires_grad]
        is_shared = (x for x in others if not any(x is row for row in self._rows))
        totals = {id(x): sums.total(grad_of[id(x)]) for x in is_shared}
        carried = [
            (seeds[n], arriving[n] if n in arriving else ops.full_like(seeds[n], 0), grad_of[id(x)])
            for n, x in zip(flowing, state, strict=True)
        ]
        for term in sums.summed:
            zero = empty_sum(term)
            with region.recording(memory.recorder):
                total = ops.placeholder(*zero.type)
                carried.append((total, zero, total + ops.cast(term, zero.dtype)))
        stacked = [*own_rows, *sums.stacked]
        finals, stacks = self._emit(region, carried, rows, stacked, not self._reverse)

        summed = dict(zip(sums.summed, finals[len(state) :], strict=True))
        values = dict(zip(map(id, state), finals, strict=False))
        values |= {id(x): stacks[grad_of[id(x)]] for x in self._rows if x.requires_grad}
        values |= {key: total(summed, stacks) for key, total in totals.items()}
        return [self._tensor(values[id(leaf)], leaf) for _, leaf in self.sources]

    def _is_stacked(self, value: Value) -> bool:
        return _key(value) in self._stacks


def _no_outer_hooks() -> Any:
    """Checkpointing would hand the gradient the tensors of another recording of the body."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
