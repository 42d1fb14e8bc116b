"""Dispatch modes for an eager run. All of them draw the random numbers that the graph would."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..capture import internals
from ..capture.binding.trees import Flattened, map_leaves
from ..capture.context import current
from ..capture.frames import OpSources
from ..capture.internals import Op
from ..capture.schemas import signature
from ..compiled import CompiledFunction, running_originals
from ..ir.options import Options
from ..ir.source import Source
from ..runtime.devices import Device
from ..settings import Settings

_HOST = torch.device("cpu")
_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_BLURRED_BITS = {2: 2, 4: 6, 8: 6}


def run_alone(function: Callable[..., Any], *args: Any, device: Device | None = None) -> Any:
    """Captures and calls `function`, even from within an eager run."""
    settings = Settings(device=device or Device("tch"), options=Options(whole=True))
    with torch.no_grad(), running_originals(False):
        return CompiledFunction(function, settings)(*args)


class _DrawsNothing(Exception):
    """An op that is tagged as random drew no numbers, as attention without dropout does."""


class GraphDraws(internals.DispatchMode):
    """Gives each random op the stream that it has in the graph, of the seed that a call would take.

    Meanwhile the generator's seed holds the number of the next stream. So code that saves and
    restores the generator, as checkpointing does, repeats its draws here too.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._start = torch.default_generator.get_state()
        torch.default_generator.manual_seed(0)

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, Op):
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            try:
                return self._draw(op, args, kwargs)
            except _DrawsNothing:
                pass
        return self.compute(op, args, kwargs)

    def compute(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def _draw(self, op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        generator = torch.default_generator
        streams = [generator.initial_seed()]

        def from_stream(args: Any, kwargs: dict[str, Any]) -> Any:
            randomness = current().randomness
            randomness.stream = streams[0]
            result = op(*args, **kwargs)
            if randomness.stream == streams[0]:
                raise _DrawsNothing
            streams.append(randomness.stream)
            return result

        copies = HostCopies(args, kwargs)
        generator.set_state(self._start)
        try:
            result = run_alone(from_stream, copies.args, copies.kwargs)
        finally:
            generator.manual_seed(streams[-1])
        for tensor in written_by(op, args, kwargs):
            tensor.copy_(copies.of(tensor))
        return map_leaves(result, copies.original)


class HostCopies:
    """An op's arguments, for running it a second time."""

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self._device = _HOST
        self.args, self.kwargs = map_leaves((args, kwargs), self.of)

    def of(self, leaf: Any) -> Any:
        device = leaf if isinstance(leaf, torch.device) else getattr(leaf, "device", _HOST)
        self._device = self._device if device == _HOST else device
        if not isinstance(leaf, Tensor):
            return _HOST if isinstance(leaf, torch.device) else leaf
        if id(leaf) not in self._pairs:
            self._pairs[id(leaf)] = leaf, leaf.detach().to(_HOST, copy=True)
        return self._pairs[id(leaf)][1]

    def original(self, leaf: Any) -> Any:
        """What the op would have returned in place of `leaf`, had it been given the originals."""
        given = next((tensor for tensor, copy in self._pairs.values() if copy is leaf), None)
        if given is not None:
            return given
        return leaf.to(self._device) if isinstance(leaf, Tensor) else leaf


def written_by(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    traits = signature(op)
    pairs = zip(traits.parameters, traits.bind(args, kwargs), strict=True)
    return Flattened(tuple(x for parameter, x in pairs if parameter.written), {}).tensors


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
