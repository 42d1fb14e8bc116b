"""The autograd nodes of a compiled call.

Results whose backward passes share no op get separate nodes. Where several share a node, each also
gets a small one of its own in front, with an edge to each result that it was computed from. So
autograd sees the call's results related as in eager.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from ...ir.errors import GuardError
from .. import internals
from ..binding.results import NoCompiledBackward
from ..frames import user_source
from ..work import counter
from .captured import Kind, no_gradient_error
from .groups import Group, groups_of
from .internals import backward_pass_id, keeps_graph, on_new_hook, requested_inputs
from .programs import BackwardProgram, BackwardPrograms

Gradients = Sequence[Tensor | None]


class Original(Protocol):
    """The Python of one call, for a backward pass that its compiled code cannot run."""

    def gradients(
        self, problem: str, tangents: dict[int, Tensor], targets: Sequence[Tensor]
    ) -> Gradients:
        """`tangents` is keyed by the recipes of the results."""


class Wholestep(torch.autograd.Function):
    """Its class name is the one that users see: `grad_fn=<WholestepBackward>`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, list[Tensor], list[Tensor]], *inputs: Tensor) -> Any:
        # The program has run by now. The results come boxed, or they would count as inputs.
        ctx.part, results, saved = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, *ctx.part.backward(ctx, tangents)


on_new_hook(Wholestep, lambda node: node.part.note_hook())


class _WrittenState(NoCompiledBackward):
    """Capture has worked on the buffer itself, so its old history cannot be told from the new."""

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor) -> Any:
        raise no_gradient_error(
            "backward() reached a buffer that a compiled call has written in place. Write a "
            "detached value to it, rebind it instead, or pass it as an argument."
        )


class Link:
    """Ties the results of each call of one capture into the caller's autograd graph."""

    def __init__(
        self,
        programs: BackwardPrograms,
        reread: Sequence[int],
        kept: int,
        compiling: Callable[[], AbstractContextManager[Any]],
        original: Callable[[], Original | None] | None,
    ) -> None:
        """`reread` has the recipes of the saved inputs, and `kept` counts the saved outputs.

        `original` gives that of the call which this thread is making.
        """
        self.programs, self.backward = programs, programs.backward
        self._reread, self._kept, self._compiling = reread, kept, compiling
        self._groups, self._original = groups_of(self.backward), original

    def attach(self, built: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`built`, with a `grad_fn` wherever eager has one."""
        if not torch.is_grad_enabled():  # The compiled code has enabled it for itself.
            with torch.inference_mode(False), torch.enable_grad():
                return self.attach(built, outputs)
        backward = self.backward
        for index in backward.written_state:
            behind = [built[other] for other in backward.behind_refusals]
            built[index].copy_(_WrittenState.apply([built[index]], _anchor(), *behind))
        saved = [*map(built.__getitem__, self._reread), *outputs[len(outputs) - self._kept :]]
        attached, original = list(built), self._original() if self._original else None
        for group in self._groups:
            _Shared(self, group, original).attach(built, saved, attached)
        for index, base in backward.views:
            view = built[index]
            attached[index] = attached[base].as_strided(
                view.shape, view.stride(), view.storage_offset()
            )
        return attached

    def run(self, wanted: int, group: Group, tangents: Gradients, saved: Sequence[Tensor]) -> Any:
        """The gradients that a backward program gives, by their place among all its outputs."""
        if _types(saved) != group.saved_types:
            raise GuardError(
                "the shape, dtype or device of a tensor that a compiled call has saved for its "
                "backward pass has changed since. Convert the model after backward().",
                user_source(),
            )
        given = [x if x is None else _plain(x) for x in tangents]
        if (work := counter.running()) is None:
            return self._program_for(wanted).run(group.offered(given, saved))
        with work.paused():
            program = self._program_for(wanted)
            gradients = program.run(group.offered(given, saved))
        work.add_compiled(program.executable.flops)
        return gradients

    def _program_for(self, wanted: int) -> BackwardProgram:
        if (program := self.programs.compiled.get(wanted)) is None:
            with self._compiling():
                program = self.programs.for_roots(wanted)
        return program


class _Shared:
    """One call's node for a group of results. It holds what is saved, and leads to the targets."""

    def __init__(self, link: Link, group: Group, original: Original | None) -> None:
        self.link, self.group, self._original = link, group, original
        self._targets: list[Tensor] = []
        self._feeding: list[weakref.ref[Tensor]] = []
        self.is_hooked = False
        self._observed: tuple[int, bool] = -1, False

    def attach(self, built: Sequence[Tensor], saved: list[Tensor], attached: list[Tensor]) -> None:
        group = self.group
        saved = group.own(saved)
        if group.saved_types is None:
            group.saved_types = _types(saved)
        targets = [*map(built.__getitem__, group.target_recipes)]
        for target in targets:
            if not target.requires_grad:  # The step has set it, and that write is still to come.
                target.requires_grad_()
        if self._original is not None:
            self._targets = targets
        results = [_result(built[root.recipe], root.kind) for root in group.roots]
        shared = Wholestep.apply((self, results, saved), *(targets or [_anchor()]))
        for index, sources in group.in_order:
            root, result = group.roots[index], shared[index]
            if len(shared) > 1:
                part = _Own(self, result.grad_fn, index, sources)
                inputs = (attached[group.roots[source].recipe] for source in sources)
                own = [_result(built[root.recipe], root.kind)]
                (result,) = Wholestep.apply((part, own, []), result, *inputs)
            if root.kind is Kind.WRITTEN_ARGUMENT:  # Its contents are there, but not its history.
                built[root.recipe].copy_(result)
            else:
                attached[root.recipe] = result
            if root.feeds:
                self._feeding.append(weakref.ref(attached[root.recipe]))

    def note_hook(self) -> None:
        pass

    def is_observed(self) -> bool:
        """Whether this pass shows the gradient of a result from which the call computes another.

        That gradient then has to be complete, so each result's own node hands its part on.
        """
        if self._feeding and self._observed[0] != (now := backward_pass_id()):
            feeding = [x for reference in self._feeding if (x := reference()) is not None]
            is_watched = any(x.retains_grad or internals.has_hooks(x) for x in feeding)
            is_observed = self.is_hooked or is_watched or self._is_requested(feeding)
            self._observed = now, is_observed
        return self._observed[1]

    def _is_requested(self, feeding: list[Tensor]) -> bool:
        for asked in requested_inputs():
            part = getattr(asked.grad_fn if isinstance(asked, Tensor) else asked.node, "part", None)
            if isinstance(part, _Own) and part.shared is self and part.root.feeds:
                return True
            if any(asked is x for x in feeding):
                return True
        return False

    def backward(self, ctx: Any, tangents: Gradients) -> Gradients:
        group, backward = self.group, self.link.backward
        present = sum([bit for bit, x in zip(group.bits, tangents, strict=True) if x is not None])
        if not present:
            return [None] * (len(group.target_recipes) or 1)
        self.require_recorded(present)
        is_observed = self.is_observed()
        if (problem := _beyond_compiled_code(tangents)) is None:
            wanted = backward.stopping(present) if is_observed else present
            found = self.link.run(wanted, group, tangents, ctx.saved_tensors)
            gradients: Gradients = [*map(found.get, group.target_outputs)]
        elif self._original is None or is_observed:
            raise no_gradient_error(problem)
        else:
            pairs = zip(group.roots, tangents, strict=True)
            given = {root.recipe: x for root, x in pairs if x is not None}
            gradients = self._original.gradients(problem, given, self._targets)
        if not keeps_graph():
            self._original, self._targets = None, []
        return gradients or [None]

    def require_recorded(self, present: int) -> None:
        for refusal in self.link.backward.refusals:
            if refusal.roots & present:
                raise copy.copy(refusal.error)


class _Own:
    """The node of one result of a group. Its inputs are the group's node, and then `sources`."""

    def __init__(self, shared: _Shared, node: Any, index: int, sources: Sequence[int]) -> None:
        self.shared, self._node, self._index, self._sources = shared, node, index, sources
        self.root = shared.group.roots[index]

    def note_hook(self) -> None:
        self.shared.is_hooked |= bool(self.root.feeds)

    def backward(self, _: Any, tangents: Gradients) -> Gradients:
        (tangent,), shared = tangents, self.shared
        if tangent is None or not self._sources or not shared.is_observed():
            return [tangent, *[None] * len(self._sources)]
        if (problem := _beyond_compiled_code(tangents)) is not None:
            raise no_gradient_error(problem)
        link, group = shared.link, shared.group
        given: list[Tensor | None] = [None] * len(group.roots)
        given[self._index] = tangent
        wanted = link.programs.for_inflows(group.bits[self._index])
        found = link.run(wanted, group, given, self._node.saved_tensors)
        return [tangent, *(found.get(group.inflow_outputs[x]) for x in self._sources)]


def _result(tensor: Tensor, kind: Kind) -> Tensor:
    result = tensor.detach()
    # Autograd refuses in-place ops on such a view. They would miss its aliases' histories.
    return result.view_as(result) if kind is Kind.ALIAS else result


def _anchor() -> Tensor:
    """An input without which a node's results might not require grad."""
    return torch.empty(0, requires_grad=True)


def _types(tensors: Sequence[Tensor]) -> list[Any]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _beyond_compiled_code(tangents: Gradients) -> str | None:
    if torch.is_grad_enabled():
        return (
            "create_graph=True reached a compiled call, whose backward pass has no gradient of its "
            "own. Take the inner gradient inside the compiled function."
        )
    for tangent in tangents:
        if tangent is not None and tangent.layout is torch.strided:
            is_subclass = type(tangent).__torch_dispatch__ is not Tensor.__torch_dispatch__
            if is_subclass or not internals.has_storage(tangent):
                return (
                    "a batched gradient, or one that redefines ops, reached a compiled call. Take "
                    "one gradient at a time, or use torch.func inside the compiled function."
                )
    return None


def _plain(tangent: Tensor) -> Tensor:
    """Back ends read its memory, so that has to hold its values."""
    if tangent.layout is not torch.strided:
        tangent = tangent.to_dense()
    is_lazy = tangent.is_conj() or tangent.is_neg() or internals.is_zero_tensor(tangent)
    return tangent.clone() if is_lazy else tangent
