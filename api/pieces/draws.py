"""Lets eager PyTorch draw the random numbers that a graph would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..capture import internals
from ..capture.binding.trees import Flattened, map_leaves
from ..capture.context import current
from ..capture.internals import Op
from ..capture.schemas import signature
from ..ir.options import Options
from ..runtime.devices import Device
from ..settings import Settings
from ..whole import Whole

_HOST = torch.device("cpu")
aten = torch.ops.aten
_SLOPES_OF_DRAWS = (aten._standard_gamma_grad.default, aten._dirichlet_grad.default)
"""Eager only approximates these, so they count as parts of the draws."""


def run_alone(function: Callable[..., Any], *args: Any, device: Device | None = None) -> Any:
    """Captures and calls `function`, even from within an eager run."""
    settings = Settings(device=device or Device("tch"), options=Options(whole=True))
    with torch.no_grad():
        return Whole(function, "one op", settings).call(args, {})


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
        elif op in _SLOPES_OF_DRAWS:
            copies = HostCopies(args, kwargs)
            return copies.original(run_alone(lambda *operands: op(*operands), *copies.args))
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
