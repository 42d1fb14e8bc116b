"""Gradients of a separate autograd graph, as functions of the tensors that it was copied from.

Differentiating the copy with respect to the originals would not do: where one original is computed
from another, the engine would count that path here, and again in the pass that asked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .history import muted


def gradients_through(
    results: Sequence[Tensor],
    tangents: Sequence[Tensor],
    leaves: Sequence[Tensor],
    originals: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradient of each leaf. In grad mode, it has a history that leads to the `originals`."""
    is_differentiated = torch.is_grad_enabled()
    inner = [x.detach().requires_grad_() if x.requires_grad else x for x in tangents]
    with muted(leaves):
        found: list[Any] = [
            *torch.autograd.grad(results, leaves, inner, True, is_differentiated, allow_unused=True)
        ]
    places = [i for i, x in enumerate(found) if x is not None and x.requires_grad]
    if places:
        pairs = [(x, y) for x, y in zip(inner, tangents, strict=True) if y.requires_grad]
        boxed = [found[i] for i in places], [*leaves, *(x for x, _ in pairs)]
        bridged = _Bridge.apply(boxed, *originals, *(y for _, y in pairs))
        for place, gradient in zip(places, bridged, strict=True):
            found[place] = gradient
    return found


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: tuple[list[Tensor], list[Tensor]], *originals: Tensor) -> Any:
        (ctx.results, ctx.leaves), ctx.originals = boxed, originals
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in ctx.results)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> Any:
        used = [(x, y) for x, y in zip(ctx.results, tangents, strict=True) if y is not None]
        if not used:
            return None, *(None for _ in ctx.originals)
        results, given = zip(*used, strict=True)
        return None, *gradients_through(results, given, ctx.leaves, ctx.originals)
