"""Computes a flag of the graph so far from this call's real tensors, for Python to branch on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.graph import Graph, Input, Role
from ...ir.passes import bind_dims
from ...ir.sizes import example_of
from ...ir.sizes.expressions import assuming, dims_in
from ...ir.temporary import temporarily
from ...ir.value import Value, ancestors
from ..context import suspended
from ..dtypes import torch_dtype
from ..frames import user_source
from ..scalars.numbers import NumberInputs
from .cells import External
from .memory import TensorMemory

Interpret: TypeAlias = Callable[[Graph, Sequence[Tensor]], Sequence[Tensor]]
"""Gives a graph's outputs for its inputs, and compiles nothing."""


class Evaluation:
    """Capture has changed no tensor, so the inputs still hold what the call is to start from."""

    def __init__(self, memory: TensorMemory, numbers: NumberInputs, interpret: Interpret) -> None:
        self._memory, self._numbers, self._interpret = memory, numbers, interpret
        self._passed: set[Value] = set()

    def __call__(self, flag: Value) -> bool:
        checks = [x for x in self._memory.recorder.checks if not x.is_branch]
        has_sent = any(ops.is_collective(x.passed) for x in checks)
        checks = [x for x in checks if x.passed not in self._passed]
        if has_sent:
            if ops.follows_from_collective(flag):
                raise CaptureError(
                    "the step branches on data that comes from a collective, which would run "
                    "twice. Choose with torch.where. If the collective is only DDP's broadcast "
                    "of constant buffers, turn that off.",
                    user_source(),
                )
            checks = [x for x in checks if not ops.follows_from_collective(x.passed)]
        roots = [flag, *(x.passed for x in checks)]
        needed = list(ancestors(roots))
        if any(not x.attrs["target"].startswith("aten.") for x in ops.foreign_nodes(needed)):
            raise _refusal("after a custom op, which would run twice")
        inputs = [x for x in needed if x.op == "input"]
        graph = Graph([Input(x, Role.ARGUMENT, f"in{i}") for i, x in enumerate(inputs)], roots)
        externals = {x.placeholder: x for x in self._memory.externals.all}
        with suspended(), torch.no_grad(), temporarily(assuming, "facts", None):
            if self._memory.named_sizes is not None:
                dims = {dim for x in needed for dim in dims_in((x.shape, *x.attrs.values()))}
                graph = bind_dims(graph, {str(dim): example_of(dim) for dim in dims})
            tensors = [self._contents(x, externals.get(x)) for x in inputs]
            if [x.shape for x in tensors] != [entry.value.shape for entry in graph.inputs]:
                raise _refusal("at sizes for which there is no data")
            result, *passed = map(bool, self._interpret(graph, tensors))
        for check, has_passed in zip(checks, passed, strict=True):
            if not has_passed and has_sent:  # The other ranks wait for what eager sends first.
                self._memory.recorder.has_branched = True
                raise _refusal("after a collective and a failed check")
            if not has_passed:  # Eager would not have come this far.
                raise check.error()
            self._passed.add(check.passed)
        return result

    def _contents(self, placeholder: Value, external: External | None) -> Tensor:
        dtype = torch_dtype(placeholder.dtype)
        if placeholder is self._memory.recorder.randomness.seed:
            upcoming = torch.Generator().set_state(torch.default_generator.get_state())
            return torch.empty((), dtype=dtype, device="cpu").random_(generator=upcoming)
        if external is None:
            if (number := self._numbers.current(placeholder)) is None:
                raise _refusal("that exists only in a loop or in a later backward pass")
            return torch.tensor(number.item(), dtype=dtype, device="cpu")
        if external.real is None:
            return torch.full(placeholder.shape, external.fill, dtype=dtype, device="cpu")
        real = external.real.detach().cpu()
        return real if external.order is None else real.permute(external.order)


def _refusal(circumstance: str) -> CaptureError:
    return CaptureError(
        f"the step branches on tensor data {circumstance}. Choose with torch.where or torch.cond.",
        user_source(),
    )
