"""Stretches of a capture that become graphs of their own: a branch, or the body of a loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ir import ops
from ...ir.errors import CaptureError, PythonWriteError, UncapturedRandomnessError
from ...ir.graph import Check, Graph
from ...ir.temporary import temporarily
from ...ir.value import Value
from .. import internals
from ..binding.trees import map_leaves
from ..context import active, current
from ..frames import user_source
from ..recording.recorder import Recorder
from ..shapes.named_views import same
from ..tensors.captured import CapturedTensor
from ..tensors.cells import Cell
from ..tensors.memory import TensorMemory
from ..tracing.held import captured_within
from ..tracing.state import OuterState
from ..tracking.gradients import autograd_nodes


@dataclass
class Region:
    spans: list[range] = field(default_factory=list)
    """The serial numbers of its values. A gradient's region includes its forward code's."""
    checks: list[Check] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @contextlib.contextmanager
    def recording(self, recorder: Recorder) -> Iterator[None]:
        """Claims the values and the checks that are made meanwhile."""
        start, first_check = ops.constant(0).serial, len(recorder.checks)
        with temporarily(recorder, "evaluate", None):  # This code may run never, or many times.
            yield
        self.spans.append(range(start, ops.constant(0).serial))
        self.checks += recorder.checks[first_check:]
        del recorder.checks[first_check:]

    def walk(
        self, is_given: Callable[[Value], bool] = lambda _: False
    ) -> tuple[list[Value], list[Value]]:
        """Its values that the outputs need, in order, and the outer or given ones they read."""

        def owns(value: Value) -> bool:
            is_inside = value.op != "input" and any(value.serial in span for span in self.spans)
            return is_inside and not is_given(value)

        seen = set(self.outputs)
        pending = list(filter(owns, seen))
        while pending:
            fresh = set(pending.pop().operands) - seen
            seen |= fresh
            pending += filter(owns, fresh)
        ordered = sorted(seen, key=lambda value: value.serial)
        return list(filter(owns, ordered)), [x for x in ordered if not owns(x)]


def as_graphs(
    regions: Sequence[Region], leading: Sequence[Value] = ()
) -> tuple[list[Value], list[Graph]]:
    """The outer values that the regions read, and graphs that take `leading` and then those."""
    given = set(leading)
    walks = [region.walk(given.__contains__) for region in regions]
    read = dict.fromkeys(x for _, outer in walks for x in outer if x not in given)
    graphs = []
    for region, (nodes, _) in zip(regions, walks, strict=True):
        copies = {x: ops.placeholder(x.dtype, x.shape) for x in (*leading, *read)}
        inputs = [*copies.values()]
        for node in nodes:
            copies[node] = node.with_operands(tuple(copies[x] for x in node.operands))
        graphs.append(current().simplified(Graph.of(inputs, [copies[x] for x in region.outputs])))
    return list(read), graphs


def have_same_types(first: Sequence[Value], second: Sequence[Value]) -> bool:
    """Named sizes that are equal in the example are tied together by this."""

    def agree(a: Value, b: Value) -> bool:
        return a.dtype == b.dtype and a.ndim == b.ndim and all(map(same, a.shape, b.shape))

    return len(first) == len(second) and all(map(agree, first, second))


def require_checks(recorder: Recorder, checks: Sequence[Check], flags: Sequence[Value]) -> None:
    """Adds a region's checks to the enclosing graph, where `flags` tell whether they passed."""
    for check, flag in zip(checks, flags, strict=True):
        recorder.add_check(replace(check, passed=flag))


@contextlib.contextmanager
def refusing_draws(recorder: Recorder, construct: str) -> Iterator[None]:
    stream = recorder.randomness.stream
    yield
    if recorder.randomness.stream != stream:
        raise UncapturedRandomnessError(
            f"{construct} draws random numbers, and every iteration would get the same ones. "
            "Draw them before the loop, and give each iteration its row of them.",
            user_source(),
        )


class Enclosure(TorchFunctionMode):
    """Keeps code that runs only sometimes, or many times, apart from all that is outside it.

    An outer tensor that requires grad is replaced by a leaf, so that the code's autograd graph is
    closed and can be differentiated by itself, however the code came by that tensor.
    """

    def __init__(self, memory: TensorMemory, python: OuterState | None, construct: str) -> None:
        """`python` is None if the code is our own, which stores nothing in Python objects."""
        super().__init__()
        self._memory, self._python, self._construct = memory, python, construct
        self._first_id = next(memory.recorder.ids)
        self._contents: dict[Cell, Value] = {}
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if active.recorder is None:  # Our own code, looking at real tensors.
            return func(*args, **kwargs or {})
        return func(
            *self.stand_in(args), **{name: self.stand_in(x) for name, x in (kwargs or {}).items()}
        )

    def stand_in(self, value: Any) -> Any:
        """The object that the enclosed code sees in place of `value`."""
        if type(value) in (list, tuple):
            return type(value)(map(self.stand_in, value))
        if not isinstance(value, Tensor) or self._is_inner(value):
            return value
        cell = self._memory.place(value).cell
        self._contents.setdefault(cell, cell.contents)
        if not value.requires_grad:
            return value
        if id(value) not in self._pairs:
            self._pairs[id(value)] = value, value.detach().requires_grad_()
        return self._pairs[id(value)][1]

    def _is_inner(self, tensor: Tensor) -> bool:
        return isinstance(tensor, CapturedTensor) and tensor.capture_id > self._first_id

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls `function`, and refuses any effect of it but its result."""
        writes = 0 if self._python is None else len(self._python.written)
        with self:
            # Each tensor is cloned, so that it has an autograd node of its own inside.
            result = map_leaves(
                function(*arguments), lambda x: x.clone() if isinstance(x, Tensor) else x
            )
        written = any(cell.contents is not before for cell, before in self._contents.items())
        if written or any(leaf.grad is not None for _, leaf in self._pairs.values()):
            raise CaptureError(
                f"a function given to {self._construct} writes to a tensor from outside it. "
                "Return the new value instead, and store it afterwards.",
                user_source(),
            )
        if self._python is None:
            return result
        for label, new in self._python.changes_since(writes):
            kept = (x for x in captured_within(new, self._python.known) if isinstance(x, Tensor))
            stored = "a tensor" if any(map(self._is_inner, kept)) else "a value"
            if stored == "a tensor" or not self._python.is_for_graph:
                raise PythonWriteError(
                    f"a function given to {self._construct} stores {stored} in {label}. "
                    "Return it instead, and store it afterwards.",
                    user_source(),
                )
        return result

    def sources_of(self, results: Iterable[Any]) -> list[tuple[Tensor, Tensor]]:
        """Each outer tensor that gradients of `results` flow to, with the leaf that replaced it."""
        reached = set()
        for node in autograd_nodes(x.grad_fn for x in results if isinstance(x, Tensor)):
            if (leaf := internals.accumulated_leaf(node)) is not None:
                if not self._is_inner(leaf):
                    raise CaptureError(
                        f"a function given to {self._construct} passes a tensor from outside it "
                        "straight to an autograd.Function. Give it as an operand instead.",
                        user_source(),
                    )
                reached.add(id(leaf))
        return [pair for pair in self._pairs.values() if id(pair[1]) in reached]
