"""Dispatch modes for an eager run. All of them draw the random numbers that the graph would."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..capture.frames import OpSources
from ..capture.internals import Op
from ..capture.schemas import signature
from ..ir.source import Source
from ..pieces.draws import GraphDraws, written_by

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLURRED_BITS = {2: 2, 4: 6, 8: 6}


def computed_by(op: Op, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor]:
    """The tensors whose contents the op has just made."""
    traits = signature(op)
    if traits.is_view or traits.changes_geometry or "empty" in op.__name__:
        return []
    returned = result if isinstance(result, list | tuple) else [result]
    found = [*written_by(op, args, kwargs), *(x for x in returned if isinstance(x, Tensor))]
    return list({id(tensor): tensor for tensor in found}.values())


def blur(tensor: Tensor, share: float) -> None:
    """Replaces each float's last bits by `share` of their range, as other rounding might.

    Doing it twice changes nothing more, so what was equal stays equal. Round numbers stay exact.
    """
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    if not is_inexact or tensor.layout != torch.strided or 0 in tensor.stride() or tensor.is_conj():
        return
    with torch.inference_mode(tensor.is_inference()):
        real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
        if (width := real.element_size()) in _SAME_WIDTH:
            bits, last = real.view(_SAME_WIDTH[width]), 2 ** _BLURRED_BITS[width] - 1
            blurred = bits & ~last | max(1, round(share * last))
            bits.copy_(torch.where(bits & last == 0, bits, blurred))


class OtherRounding(GraphDraws):
    """Blurs every result, which shows how much of each outcome is rounding."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self._share = share

    def compute(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for tensor in computed_by(op, args, kwargs, result):
            blur(tensor, self._share)
        return result


class EachOp(GraphDraws):
    """Shows `inspect` each op that computes something, before it runs."""

    def __init__(
        self,
        labels: Mapping[int, str],
        inspect: Callable[[Op, Any, dict[str, Any], Source | None], None],
    ) -> None:
        super().__init__()
        self._sources, self._inspect = OpSources(labels), inspect

    def compute(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        source = self._sources.current()
        if op.namespace != "profiler" and not signature(op).is_view:
            self._inspect(op, args, kwargs, source)
        return op(*args, **kwargs)
