"""Runs one collective node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.graph import Graph
from ...ir.ops import CollectiveCall, Held, Phase, TensorRef
from ...ir.passes.checks import ALL_PASSED
from ...ir.value import Value
from ..arrays import torch_dtype
from . import internals
from .data_parallel import ReducerStep

InPlace = Callable[[Sequence[Tensor], Sequence[Tensor]], None]
"""Reads the first tensors and fills the second, and keeps no reference to either."""


class Collective:
    def __init__(self, node: Value) -> None:
        self._node = node
        self._call: CollectiveCall = node.attrs["call"]
        if self._call.phase in (Phase.FEED, Phase.FINISH):
            target, *rest = self._call.args
            self._reducer = ReducerStep(*target.value, *rest)

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        return self.run(operands, [None] * len(self._node.parts))

    def run(self, operands: Sequence[Tensor], given: Sequence[Tensor | None]) -> list[Tensor]:
        """Fills the results that it is given, and makes the others."""
        call, (*inputs, failure, token) = self._call, operands
        # With no checks it reads nothing, so the host does not wait for a GPU.
        if call.checks and (failed := int(failure)) != ALL_PASSED:
            raise call.checks[failed].error()
        if call.position == 0:
            call.running.works = {}
        results = [
            token.new_empty(x.shape, dtype=torch_dtype(x.dtype)) if found is None else found
            for x, found in zip(self._node.parts, given, strict=True)
        ]
        try:
            self._communicate(inputs, results[:-1])
        except Exception as error:
            if (source := self._node.source) is not None:
                error.add_note(f"It was raised by {self._node.attrs['target']},\n{source.quote()}")
            raise
        results[-1].fill_(True)
        return results

    def _communicate(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        call = self._call
        if call.phase is Phase.FEED:
            self._reducer.feed(inputs)
        elif call.phase is Phase.FINISH:
            self._reducer.finish(inputs, results)
        elif call.phase is Phase.START:
            call.running.works[call.position] = _start(inputs, *call.args)
        elif call.phase is Phase.WAIT:
            _fill(results, call.running.works.pop(*call.args)())
        else:
            _fill(results, _broadcast(inputs, *call.args))


def _fill(results: Sequence[Tensor], received: Sequence[Tensor]) -> None:
    for result, tensor in zip(results, received, strict=True):
        result.copy_(tensor)


def _start(
    inputs: Sequence[Tensor],
    group: Held | None,
    name: str,
    positional: tuple[Any, ...],
    keywords: tuple[tuple[str, Any], ...],
    writes_first: bool,
) -> Callable[[], list[Tensor]]:
    """Returns the wait. The group gets copies, since the plan reuses its memory meanwhile."""
    args = _filled(positional, inputs)
    kwargs = {key: _filled(x, inputs) for key, x in keywords}
    if group is None:
        op: Any = functools.reduce(getattr, name.split("."), torch.ops)
        returned = op(*args, **kwargs)
        return lambda: [*map(internals.wait_for_functional, _tensors(returned))]
    work = getattr(group.value, name)(*args, **kwargs)

    def wait() -> list[Tensor]:
        if work is not None:
            work.wait()
        return _tensors(args[:1]) if writes_first else []

    return wait


def _broadcast(
    inputs: Sequence[Tensor], group: Held, limit: int, source: int, devices: Sequence[Any]
) -> list[Tensor]:
    copies = [x.to(device, copy=True) for x, device in zip(inputs, devices, strict=True)]
    internals.broadcast_coalesced(group.value, copies, limit, source)
    return copies


def _filled(template: Any, inputs: Sequence[Tensor]) -> Any:
    if isinstance(template, TensorRef):
        tensor = torch.empty_strided(
            template.shape, template.strides, dtype=template.dtype, device=template.device
        )
        return tensor if template.operand is None else tensor.copy_(inputs[template.operand])
    if isinstance(template, tuple):
        return [_filled(item, inputs) for item in template]
    return template.value if isinstance(template, Held) else template


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested]


def in_place(graph: Graph) -> InPlace | None:
    """For a host call's graph that is a collective: a function that works on the plan's memory."""
    node = graph.nodes[0]
    if not ops.is_collective(node):
        return None
    collective, inputs = Collective(node), {x.value: i for i, x in enumerate(graph.inputs)}
    read = [inputs[x] for x in node.operands]
    outputs = {x.attrs["index"]: i for i, x in enumerate(graph.outputs)}
    written = [*map(outputs.get, range(len(node.parts)))]

    def run(operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        collective.run(
            [operands[i] for i in read], [i if i is None else results[i] for i in written]
        )

    return run
