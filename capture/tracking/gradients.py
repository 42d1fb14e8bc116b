"""What a step does with `.grad` and `requires_grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.ops.strided import Geometry
from ...ir.program.origins import GradOf
from .. import internals
from ..binding.results import no_backward_error
from ..internals import TensorBase
from ..tensors.captured import CapturedTensor
from ..tensors.cells import External
from ..tensors.memory import TensorMemory
from ..tracing.tracer import Tracer

get_grad, set_grad = TensorBase.grad.__get__, TensorBase.grad.__set__


def autograd_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Each node of the autograd graph under `roots` once, depth first. A root may be None."""
    pending = [root for root in dict.fromkeys(roots) if root is not None]
    seen = {None, *pending}
    while pending:
        node = pending.pop()
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                pending.append(child)


@dataclass
class GradRecord:
    """The `.grad` of one tensor from outside the step."""

    tensor: Tensor
    owner: External
    before: Tensor | None
    restored: Tensor | None
    """What it is to hold after the capture: `before`, unless another thread assigns to it."""
    observed: bool = False
    """Python has seen whether the incoming gradient is None, so later calls must agree."""
    settled: bool = False
    """The step has assigned or accumulated it, so its presence no longer depends on the call."""
    zeroed: bool = False
    carried: CapturedTensor | None = None
    """Stands for a gradient that is None now, but that a later call may find and add to."""


being_captured: dict[int, GradRecord] = {}
"""By the id of a real tensor whose `.grad` may hold a stand-in, which no other thread may see."""


class Gradients:
    def __init__(self, memory: TensorMemory, mode: internals.DispatchMode, tracer: Tracer) -> None:
        self._tracer = tracer
        self._memory, self._recorder, self._mode = memory, memory.recorder, mode
        self.records: dict[int, GradRecord] = {}
        self.flags_before: dict[int, tuple[Tensor, bool]] = {}
        self.leaves: dict[int, Tensor] = {}
        """Real leaves that a backward pass reached. Their hooks are part of the graph."""
        self._differentiated: set[Any] = set()
        """The autograd nodes whose backward pass the step has run for good."""
        self._retained: set[Any] = set()
        """Those for which it has run it with `retain_graph=True`."""
        self.requirements: list[Callable[[], None]] = []
        """Each raises if autograd has missed something that gradients depend on."""
        self.hooks: list[Any] = []
        """The handles of those that the step has put on real tensors."""
        self._arguments: dict[int, External] = {}

    def add_argument(self, stand_in: CapturedTensor, external: External) -> None:
        self._arguments[id(stand_in)] = external
        real = external.real
        if real is not None and real.is_leaf and get_grad(real) is not None:
            set_grad(stand_in, get_grad(real))

    def _record(self, tensor: Tensor) -> GradRecord | None:
        record = self.records.get(id(tensor))
        is_new = record is None and tensor.is_leaf and not internals.is_transformed(tensor)
        if is_new and (owner := self.find_owner(tensor)) is not None:
            grad = get_grad(tensor)
            record = self.records[id(tensor)] = GradRecord(tensor, owner, grad, grad)
            being_captured.setdefault(id(tensor), record)
            if record.before is not None:
                self._memory.locate(record.before, GradOf(owner.origin))
        return record

    def note_read(self, tensor: Tensor) -> None:
        if not self._recorder.completed and (record := self._record(tensor)) and not record.settled:
            record.observed = True

    def note_assignment(self, tensor: Tensor) -> None:
        self._recorder.require_open()
        if record := self._record(tensor):
            record.settled = True

    def note_flag_change(self, tensor: Tensor) -> None:
        if internals.is_transformed(tensor):
            return
        if not isinstance(tensor, CapturedTensor):
            self._recorder.require_open()
        if self.find_owner(tensor) is not None:
            self.flags_before.setdefault(id(tensor), (tensor, tensor.requires_grad))

    def find_owner(self, tensor: Tensor) -> External | None:
        """The input that `tensor` is or stands in for. None if the step has computed it."""
        if isinstance(tensor, CapturedTensor):
            return self._arguments.get(id(tensor))
        return self._memory.external(tensor)

    def owner_of(self, tensor: Tensor) -> External:
        return self._arguments.get(id(tensor)) or self._memory.external(tensor)

    def zero(self, parameters: Iterable[Tensor], set_to_none: bool) -> None:
        """`zero_grad`, without testing for a gradient, since only the first call has none."""
        for parameter in parameters:
            record = self._record(parameter)
            if set_to_none:
                parameter.grad = None
            elif (grad := get_grad(parameter)) is not None:
                grad.detach().zero_()
            elif record is not None and not record.settled:
                record.zeroed = True

    @contextlib.contextmanager
    def backward(
        self, roots: Sequence[Any], accumulates: bool, keeps_graph: bool = False
    ) -> Iterator[list[Tensor]]:
        """Surrounds a backward pass, and gives the leaves that it reaches."""
        self._recorder.require_open()
        self._require_complete_history()
        # After autograd.grad(create_graph=True), the caller may differentiate all of it again.
        run = self._differentiated if not keeps_graph else self._retained if accumulates else set()
        leaves = self._walk([root for root in roots if isinstance(root, Tensor)], run)
        records = filter(None, map(self._record, leaves if accumulates else []))
        waiting = []
        for record in records:
            real = record.owner.real
            if real is not None and not real.is_leaf:
                raise no_backward_error("backward() reaches an argument that has a grad_fn.")
            if record.settled:
                continue
            if record.before is None and not record.observed:
                self._carry(record)
            grad = get_grad(record.tensor)
            waiting.append((record, None if grad is None else self._memory.read(grad)))
        yield leaves
        for record, value in waiting:
            grad = get_grad(record.tensor)
            if grad is not None and self._memory.read(grad) is not value:
                record.settled = True
            elif grad is record.carried:  # No gradient came this way after all.
                set_grad(record.tensor, None)
                record.carried = None

    def _require_complete_history(self) -> None:
        for require in self.requirements:
            require()

    def _carry(self, record: GradRecord) -> None:
        home = record.owner.home
        view = Geometry.contiguous(home.view.shape, record.owner.order)
        external = External(GradOf(record.owner.origin), view, home.dtype, home.device)
        record.carried = self._memory.stand_in(external)
        if record.zeroed:
            self._memory.write(record.carried, ops.constant(0, home.dtype))
        set_grad(record.tensor, record.carried)

    def _walk(self, roots: Sequence[Tensor], run: set[Any]) -> list[Tensor]:
        """The leaves under `roots`. Adds the other nodes to `run`, and refuses any from outside."""
        outside = {
            external.real.grad_fn
            for external in self._memory.externals.all
            if external.real is not None and external.had_history
        }
        leaves = [root for root in roots if root.grad_fn is None and root.requires_grad]
        for node in autograd_nodes(root.grad_fn for root in roots):
            if node in outside:
                raise no_backward_error("backward() reaches a tensor computed before the step.")
            if (leaf := internals.accumulated_leaf(node)) is not None:
                leaves.append(leaf)
            else:
                run.add(node)
        leaves = [leaf for leaf in leaves if not internals.is_transformed(leaf)]
        for leaf in leaves:
            if not isinstance(leaf, CapturedTensor):
                self.leaves[id(leaf)] = leaf
                for table in filter(None, (getattr(leaf, x) for x in internals.TENSOR_HOOKS)):
                    for hook in table.values():  # The engine calls it, where no instruction shows.
                        self._tracer.note_hook(hook)
            elif (argument := self._arguments.get(id(leaf))) and internals.has_hooks(argument.real):
                raise no_backward_error("backward() reaches an argument that has hooks.")
        return leaves

    def awaits_backward(self, tensor: Tensor) -> bool:
        """Whether the caller may still want to differentiate this result."""
        self._require_complete_history()
        with self._mode:  # Reading `grad_fn` repeats the view ops if the base was written.
            root = tensor.grad_fn
        done = self._differentiated
        # Once a weight has been updated, eager cannot run a retained graph again either.
        if self._retained and (self._tracer.state.is_for_graph or self._has_updated_a_leaf()):
            done = done | self._retained
        return tensor.requires_grad and (not done or done.isdisjoint(autograd_nodes([root])))

    def _has_updated_a_leaf(self) -> bool:
        return any(self._memory.external(leaf).written for leaf in self.leaves.values())

    def restore(self) -> None:
        for tensor, flag in self.flags_before.values():
            if tensor.is_leaf:
                tensor.requires_grad = flag
        for key, record in self.records.items():
            set_grad(record.tensor, record.restored)
            if being_captured.get(key) is record:
                del being_captured[key]
        for handle in self.hooks:
            handle.remove()
