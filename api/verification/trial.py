"""One step, run in any of several ways from a saved state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.binding.optimizers import optimizer_guards
from ..capture.binding.trees import split
from ..capture.function import capture_call
from ..capture.session import Adaptation
from ..capture.tracing.history import History
from ..ir import ops
from ..ir.errors import CaptureError, UnsupportedOpError, WholestepError
from ..ir.program.origins import Fixed, Seed
from ..pieces.draws import GraphDraws
from ..pieces.running import running_originals
from ..runtime.backends.torch.tch import interpret
from ..whole import Whole
from .compare import BLUR_SHARES, Mismatch, Values, mismatches
from .eager_modes import OtherRounding, blur
from .snapshot import Snapshot


class Outcome(NamedTuple):
    after: Snapshot
    values: Values
    """The results, and then the state."""


class Trial:
    """A function and its arguments. Making one changes nothing."""

    def __init__(self, whole: Whole, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.settings = whole.function, whole.settings
        self._args, self._kwargs = args, kwargs
        self._roots = {f"argument {key!r}": x for key, x in (*enumerate(args), *kwargs.items())}
        start = self.snapshot()
        try:
            reached = self._reached_by_capture()
        finally:
            start.restore()
        self._roots |= {name: x for name, x in reached.items() if id(x) not in start.labels}
        self._draws = False
        self._differentiable: list[str] | None = None
        """The results to differentiate. The first, compiled call decides: it detaches a loss that
        the step has already called `backward()` on, and eager does not."""
        self.start = self.snapshot(start)

    def _reached_by_capture(self) -> dict[str, Any]:
        """Capture also finds what none of the user's references leads to, as in a library."""
        limit = self.settings.options.max_nodes
        call = self.function, self._args, self._kwargs, limit
        try:  # The capture of a graph would let the step's effects through.
            program = capture_call(*call, adaptation=Adaptation(History(), interpret)).program
        except (CaptureError, UnsupportedOpError):
            return {}
        if any(map(ops.is_collective, program.graph.nodes)):
            raise WholestepError(
                "ws.verify cannot take a step with collectives: it runs parts of the step again "
                "on a rank that finds a fault, and the other ranks would not follow. Verify the "
                "same step over the plain module, in one process."
            )
        reached: dict[str, Any]
        reached = {x.name: x.origin.tensor for x in program.tensors if isinstance(x.origin, Fixed)}
        optimizers = [guard.optimizer for guard in optimizer_guards(program)]
        return reached | {f"optimizer {index}": x for index, x in enumerate(optimizers)}

    def snapshot(self, earlier: Snapshot | None = None) -> Snapshot:
        return Snapshot(self.function, self._roots, earlier)

    def call(
        self,
        function: Callable[..., Any],
        before: Snapshot,
        step: int,
        context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> Outcome:
        """Runs `function` on the live objects, which `before` describes."""
        torch.default_generator.manual_seed(step)
        with context():
            results = dict(_result_leaves("result", function(*self._args, **self._kwargs)))
            if self._differentiable is None:
                self._differentiable = [name for name, x in results.items() if _needs_grad(x)]
            results |= self._gradients([results.get(name) for name in self._differentiable])
        # A result may be a view of the state.
        results |= {k: x.detach().clone() for k, x in results.items() if isinstance(x, Tensor)}
        after = self.snapshot(before)
        return Outcome(after, results | after.contents())

    def _gradients(self, results: list[Any]) -> dict[str, Tensor | None]:
        """For a forward pass: what a later `backward()` would get from it."""
        results = list(filter(_needs_grad, results))
        names = {id(x): name for name, x in reversed(self.start.values.items())}
        inputs = [x for x in self.start.tensors() if x.requires_grad and id(x) in names]
        if not results or not inputs:
            return {}
        # Not ones: the gradient of a normalized sum is zero, whether it is computed well or not.
        weights = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in results]
        found = torch.autograd.grad(results, inputs, weights, retain_graph=True, allow_unused=True)
        return {f"the gradient of {names[id(x)]}": y for x, y in zip(inputs, found, strict=True)}

    def as_one_graph(self, whole: Whole, before: Snapshot, step: int) -> Outcome:
        """Raises NotWhole if it cannot be."""
        outcome = self.call(lambda *args, **kwargs: whole.call(args, kwargs), before, step)
        self._draws |= any(isinstance(x, Seed) for x in whole.variants.callers[0].program.numbers)
        return outcome

    def compiled(self, whole: Whole, before: Snapshot, step: int) -> Outcome:
        before.restore()
        return self.as_one_graph(whole, before, step)

    def eager(self, before: Snapshot, step: int) -> Outcome:
        before.restore()
        # PyTorch picks other kernels under a dispatch mode, so only a random step gets one.
        return self.under(GraphDraws if self._draws else contextlib.nullcontext, before, step)

    def under(self, mode: Callable[[], Any], before: Snapshot, step: int) -> Outcome:
        with running_originals():
            return self.call(self.function, before, step, mode)

    def mismatches(
        self, before: Snapshot, step: int, expected: Outcome, actual: Outcome
    ) -> list[Mismatch]:
        def rerun(share: float) -> Values:
            before.restore()
            for tensor in before.tensors():
                blur(tensor, share)
            return self.under(lambda: OtherRounding(share), before, step).values

        def reruns() -> Iterator[Values]:
            # If two eager runs differ, as when they read a clock, reruns would excuse that as
            # rounding. On a GPU they may differ anyway, since its sums have no fixed order.
            is_on_host = all(tensor.is_cpu for tensor in before.tensors())
            if not (is_on_host and mismatches(expected.values, self.eager(before, step).values)):
                yield from map(rerun, BLUR_SHARES)

        return mismatches(expected.values, actual.values, reruns(), before.contents())


def _result_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield name, value
    elif (branch := split(value)) is not None:
        keys = list(value) if isinstance(value, dict) else []
        for index, child in enumerate(branch.children):
            key = keys[index] if len(keys) == len(branch.children) else index
            yield from _result_leaves(f"{name}[{key!r}]", child)
    elif type(value).__eq__ is not object.__eq__ or not hasattr(value, "__dict__"):
        yield name, value
    else:  # Two runs make two objects, which would never be equal.
        attributes = vars(value).items()
        yield from _result_leaves(name, {key: x for key, x in attributes if _is_data(x)})


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor | int | float | str)
