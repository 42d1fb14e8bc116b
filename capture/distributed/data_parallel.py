"""DistributedDataParallel in a whole step. Each call hands its gradients to DDP's own reducer.

So the reducer keeps its buckets, rebuilds them after the first step, and sends what eager would.
During capture it must see nothing: its C++ hooks would take the stand-ins for real gradients.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.ops import Held, Phase
from ...ir.program.guards import Reads
from ...ir.types import TensorType
from ...ir.value import Value
from ..context import suspended
from ..internals import TensorBase, is_view
from ..tracing.events import Unobserved
from ..tracing.tracer import Tracer
from . import internals
from .order import Collectives, held, refuse

_get_grad = TensorBase.grad.__get__


class Reducer:
    """Follows one DDP's reducer through a capture."""

    def __init__(self, ddp: Any, parameters: list[Tensor], collectives: Collectives) -> None:
        self.ddp, self.parameters = ddp, parameters
        self._collectives, self._memory = collectives, collectives.memory
        self._held = held(ddp.reducer).label
        self._limits = internals.bucket_bytes(ddp)
        self.is_armed = False
        """Whether the next backward pass is to average the gradients."""
        self.ready: set[int] = set()
        self._calls: list[str] = []
        self._gradients: dict[int, Value] = {}
        self._buckets = 0

    def _hold_back(self) -> None:
        if self._collectives.held_back != self._feed:
            self._collectives.flush()
            self._collectives.held_back = self._feed

    def note_call(self, name: str) -> None:
        """Puts a call off, so that the forward pass's checks can still precede all collectives."""
        if self._gradients:  # A step makes its calls first, and these came before this one.
            self._collectives.flush()
        self._hold_back()
        self._calls.append(name)
        if name == internals.BEFORE_BACKWARD:
            self.is_armed, self._buckets = True, 0

    def note_gradient(self, index: int) -> None:
        # Under no_sync, find_unused_parameters still has to learn which parameters were used.
        if not (self.is_armed or (self.ddp.find_unused_parameters and not self.ddp.static_graph)):
            return
        parameter = self.parameters[index]
        gradient = _get_grad(parameter)
        if gradient is None or gradient.requires_grad or index in self.ready:
            refuse(
                "a parameter of DistributedDataParallel gets its gradient twice in one backward "
                "pass, with create_graph=True, or loses it to a hook. Use it in one plain pass."
            )
        self._hold_back()
        order = self._memory.external(parameter).order
        self._gradients[index] = ops.in_order(self._memory.read(gradient), order)
        if self.is_armed:
            self.ready.add(index)
        limit = self._limits[min(self._buckets, len(self._limits) - 1)]
        if len(self.ready) == len(self.parameters):
            self._finish()
        elif sum(x.type.nbytes for x in self._gradients.values()) >= limit:
            self._buckets += 1
            self._collectives.flush()

    def _feed(self, phase: Phase = Phase.FEED, types: Sequence[TensorType] = ()) -> list[Value]:
        gradients, calls = self._gradients, tuple(self._calls)
        self._gradients, self._calls = {}, []
        target = Held((self.ddp, self.parameters), self._held)
        arguments = target, calls, tuple(gradients)
        return self._collectives.add(f"ddp.{phase}", phase, [*gradients.values()], arguments, types)

    def _finish(self) -> None:
        externals = [*map(self._memory.external, self.parameters)]
        self._collectives.held_back = None
        averages = self._feed(Phase.FINISH, [x.placeholder.type for x in externals])
        self.is_armed, self.ready = False, set()

        def store() -> None:
            for parameter, external, value in zip(
                self.parameters, externals, averages, strict=True
            ):
                self._memory.write(_get_grad(parameter), ops.from_order(value, external.order))

        internals.at_end_of_backward(store)


class Reducers:
    def __init__(self, collectives: Collectives, tracer: Tracer) -> None:
        self._collectives, self._tracer = collectives, tracer
        self._all: list[Reducer] = []
        self._aliased: list[Tensor] = []
        """The gradients that lie in a bucket, which the reducer writes in the middle of a call."""
        self._passes: list[bool] = []
        """For each backward pass that is running, whether it goes to all leaves."""

    def __bool__(self) -> bool:
        return bool(self._all)

    @property
    def is_in_full_backward(self) -> bool:
        return bool(self._passes) and self._passes[-1]

    def track(self, ddp: Any) -> None:
        if not internals.uses_reducer(ddp):
            return
        if internals.has_optimizer_in_backward(ddp):
            refuse("DistributedDataParallel is used with optimizers in the backward pass.")
        internals.skip_setup(ddp)
        if (feature := internals.unproved_feature(ddp)) is not None:
            refuse(f"DistributedDataParallel is used with {feature}.")
        if any(x.ddp.reducer is ddp.reducer for x in self._all):
            return
        with Unobserved(), suspended():
            parameters = internals.reduced_parameters(ddp)
        if parameters is None:
            refuse("DistributedDataParallel reduces parameters that its module does not list.")
        if ddp.gradient_as_bucket_view:
            self._aliased += (found := _views(parameters))
            label = "whether a gradient lies in DDP's bucket"
            self._tracer.guards.append(Reads(label, lambda: bool(_views(parameters)), bool(found)))
        self._all.append(Reducer(ddp, parameters, self._collectives))

    def note_call(self, owner: Any, name: str) -> None:
        """`owner` is a DDP's reducer or its logger."""
        found = (x for x in self._all if owner is x.ddp.reducer or owner is x.ddp.logger)
        if (reducer := next(found, None)) is None:
            refuse(f"the step calls {name} on DDP's reducer itself. Move that out of the step.")
        reducer.note_call(name)

    def run_backward(
        self, engine: Callable[..., Any], arguments: Sequence[Any], leaves: Sequence[Tensor]
    ) -> None:
        """Has the engine only compute the gradients, and accumulates each one as it arrives.

        Calling an accumulator directly runs none of the hooks that the reducer has put on it.
        """
        roots, tangents, keeps_graph, creates_graph, inputs = arguments
        if not all(isinstance(x, Tensor) and x.is_leaf for x in inputs):
            refuse("backward(inputs=...) under DistributedDataParallel names a computed tensor.")
        leaves = [*{id(x): x for x in inputs or leaves}.values()]
        places = {id(p): (x, i) for x in self._all for i, p in enumerate(x.parameters)}
        with contextlib.ExitStack() as undo:
            self._passes.append(not inputs)
            undo.callback(self._passes.pop)
            for leaf in leaves:
                accumulator = internals.accumulator_of(leaf)
                with Unobserved():
                    if internals.has_python_hooks(accumulator):
                        refuse(
                            "a parameter's AccumulateGrad node has a hook. Put it on the "
                            "parameter, with register_post_accumulate_grad_hook."
                        )
                    hook = functools.partial(_accumulate, accumulator, places.get(id(leaf)))
                    undo.callback(leaf.register_hook(hook).remove)
            targets = tuple(leaves) or roots  # With no leaves, the engine raises eager's error.
            engine(roots, tangents, keeps_graph, creates_graph, targets, True, False)
        if not self._passes and any(x.ready for x in self._all):
            refuse(
                "some parameters of DistributedDataParallel get no gradient, and only the other "
                "ranks could tell whether they are to have one. Freeze them before wrapping the "
                "model, or use them in every step."
            )

    def settle(self) -> None:
        """Call it once the step has returned."""
        if any(x.is_armed for x in self._all):
            refuse(
                "DistributedDataParallel expects a backward pass that is not in the step. Compile "
                "the step with its backward(), or use torch.no_grad() if there is none."
            )
        if any(map(self._collectives.memory.externals.find, self._aliased)):
            refuse(
                "the step uses gradients that an eager step has left in DDP's buckets, under "
                "gradient_as_bucket_view=True. Set them to None first, with zero_grad()."
            )


def _views(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in map(_get_grad, parameters) if x is not None and is_view(x)]


def _accumulate(accumulator: Any, place: tuple[Reducer, int] | None, grad: Tensor | None) -> None:
    if grad is not None:
        accumulator(grad)
        if place is not None:
            place[0].note_gradient(place[1])
