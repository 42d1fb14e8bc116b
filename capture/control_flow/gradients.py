"""Ties the results of a branch or a loop to autograd, with a backward pass of our own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import UnsupportedOpError
from ..frames import user_source

Backward = Callable[[Sequence[Tensor | None]], Sequence[Tensor]]
"""From the gradients of the results to those of the sources."""


def gradients(
    outputs: Sequence[Any],
    leaves: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    create_graph: bool = False,
) -> Sequence[Tensor]:
    """A leaf that no gradient reaches gets zeros."""
    pairs = zip(outputs, grads, strict=True)
    live = [(output, grad) for output, grad in pairs if grad is not None and output.requires_grad]
    if not live:
        return list(map(torch.zeros_like, leaves))
    roots, seeds = zip(*live, strict=True)
    return torch.autograd.grad(roots, leaves, seeds, True, create_graph, materialize_grads=True)


class _WithGradient(torch.autograd.Function):
    """Returns `results` with a `grad_fn` that leads to `sources` through one of `backwards`."""

    @staticmethod
    def forward(ctx: Any, results: Any, needs_grad: Any, backwards: Any, *sources: Tensor) -> Any:
        ctx.once, ctx.twice = backwards
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*sources if ctx.twice else ())
        pairs = zip(results, needs_grad, strict=True)
        ctx.mark_non_differentiable(*(x for x, y in pairs if isinstance(x, Tensor) and not y))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _ = ctx.saved_tensors  # Raises as eager does if one has been written since.
        derive = ctx.twice if torch.is_grad_enabled() else ctx.once
        if derive is None:
            raise UnsupportedOpError(
                "create_graph=True cannot be captured through torch.cond, torch.while_loop or "
                "scan. Compute both sides and choose with torch.where, or use a Python loop.",
                user_source(),
            )
        return None, None, None, *derive(grads)


def attached(
    results: list[Any],
    needs_grad: Sequence[bool],
    sources: Sequence[Tensor],
    backward: Backward,
    twice: Backward | None = None,
) -> Sequence[Any]:
    """`twice` is a backward pass that can be differentiated in its turn."""
    if not sources:
        return results
    # `view_as` lets an outer Enclosure substitute its leaves, since it cannot intercept `apply`.
    views = (x.view_as(x) for x in sources)
    return _WithGradient.apply(results, needs_grad, (backward, twice), *views)
