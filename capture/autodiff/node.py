"""The autograd node of a compiled call."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import GuardError
from .. import internals
from ..binding.results import NoCompiledBackward
from ..frames import user_source
from ..work import counter
from .captured import Kind, no_gradient_error
from .programs import BackwardProgram, BackwardPrograms


class Wholestep(torch.autograd.Function):
    """Its class name is the one that users see: `grad_fn=<WholestepBackward>`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Link, list[Tensor], list[Tensor]], *targets: Tensor) -> Any:
        # The program has run by now. The results come boxed, or they would count as inputs.
        ctx.link, results, saved = call
        ctx.watched = ()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        return None, *ctx.link.backward(ctx, tangents)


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
    ) -> None:
        """`reread` has the recipes of the saved inputs, and `kept` counts the saved outputs."""
        backward = programs.backward
        self.programs, self._reread, self._kept, self._compiling = programs, reread, kept, compiling
        self._roots, self._backward = backward.roots, backward
        self._targets = [target.recipe for target in backward.targets]
        if backward.refusals:
            self._targets += backward.behind_refusals
        self._feeding = [root for root in self._roots if root.feeds]
        self._saved_types: list[Any] | None = None

    def attach(self, built: Sequence[Tensor], outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`built`, with a `grad_fn` wherever eager has one."""
        if not torch.is_grad_enabled():  # The compiled code has enabled it for itself.
            with torch.inference_mode(False), torch.enable_grad():
                return self.attach(built, outputs)
        for index in self._backward.written_state:
            behind = [built[other] for other in self._backward.behind_refusals]
            built[index].copy_(_WrittenState.apply([built[index]], _anchor(), *behind))
        if not self._roots:
            return built
        built = list(built)
        saved = [built[index] for index in self._reread]
        saved += outputs[len(outputs) - self._kept :]
        if self._saved_types is None:
            self._saved_types = _types(saved)
        targets = [built[index] for index in self._targets]
        for target in targets:
            if not target.requires_grad:  # The step has set it, and that write is still to come.
                target.requires_grad_()
        results = []
        for root in self._roots:
            result = built[root.recipe].detach()
            # Autograd refuses in-place ops on such a view. They would miss its aliases' histories.
            results.append(result.view_as(result) if root.kind is Kind.ALIAS else result)
        anchors = targets or [_anchor()]
        attached = Wholestep.apply((self, results, saved), *anchors)
        for root, result in zip(self._roots, attached, strict=True):
            if root.kind is Kind.RESULT or root.kind is Kind.ALIAS:
                built[root.recipe] = result
            else:  # The contents are there already. This gives them their history.
                built[root.recipe].copy_(result)
        if self._feeding:
            attached[0].grad_fn.watched = [
                (root.feeds, weakref.ref(built[root.recipe])) for root in self._feeding
            ]
        return built

    def backward(self, ctx: Any, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * (len(self._targets) or 1)
        present = sum([1 << i for i, tangent in enumerate(tangents) if tangent is not None])
        if not present:
            return gradients
        self._require_possible(present, ctx.watched)
        saved = ctx.saved_tensors
        if _types(saved) != self._saved_types:
            raise GuardError(
                "the shape, dtype or device of a tensor that a compiled call has saved for its "
                "backward pass has changed since. Convert the model after backward().",
                user_source(),
            )
        given = [x if x is None else _plain(x) for x in tangents]
        if (work := counter.running()) is None:
            self._program_for(present).run(given, saved, gradients)
            return gradients
        with work.paused():
            program = self._program_for(present)
            program.run(given, saved, gradients)
        work.add_compiled(program.executable.flops)
        return gradients

    def _program_for(self, present: int) -> BackwardProgram:
        if (program := self.programs.compiled.get(present)) is None:
            with self._compiling():
                program = self.programs.for_roots(present)
        return program

    def _require_possible(self, present: int, watched: Sequence[Any]) -> None:
        for refusal in self._backward.refusals:
            if refusal.roots & present:
                raise copy.copy(refusal.error)
        if torch.is_grad_enabled():
            raise no_gradient_error(
                "create_graph=True reached a compiled call, whose backward pass has no gradient "
                "of its own. Take the inner gradient inside the compiled function."
            )
        for feeds, reference in watched:
            result = reference()
            is_observed = result is not None and (
                result.retains_grad or internals.has_hooks(result)
            )
            if is_observed and feeds & present:
                raise no_gradient_error(
                    "a result with a hook or retain_grad() is also used inside its compiled call, "
                    "and would miss that part of its gradient. Compile the code before it and the "
                    "code after it apart."
                )


def _anchor() -> Tensor:
    """An input without which a node's results might not require grad."""
    return torch.empty(0, requires_grad=True)


def _types(tensors: Sequence[Tensor]) -> list[Any]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _plain(tangent: Tensor) -> Tensor:
    """Back ends read its memory, so that has to hold its values."""
    if tangent.layout is not torch.strided:
        tangent = tangent.to_dense()
    is_subclass = type(tangent).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_subclass or not internals.has_storage(tangent):
        raise no_gradient_error(
            "a batched gradient, or one that redefines ops, reached a compiled call. Take one "
            "gradient at a time, or use torch.func inside the compiled function."
        )
    is_lazy = tangent.is_conj() or tangent.is_neg() or internals.is_zero_tensor(tangent)
    return tangent.clone() if is_lazy else tangent
