"""A finished capture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ...ir.graph import Graph
from ...ir.options import Options
from ...ir.passes.direct_convolutions import direct_convolutions
from ...ir.program.guards import Guard, Holds, InModes, require
from ...ir.program.program import Program


@dataclass(eq=False, repr=False)
class CapturedGraph:
    """A recorded program, tied to the tensors and objects that it reached. Prints as its IR."""

    program: Program
    batched_guards: Sequence[Guard]
    """The program's guards as a call checks them. All its variants share these."""
    modules: Sequence[tuple[str, torch.nn.Module]]
    """The outermost ones whose tensors it reaches, with the names that the step has for them."""
    fixed_ints: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    """By the labels of their slots, the varying ints that it serves only one value of."""

    @property
    def ir(self) -> Graph:
        return self.program.graph

    @property
    def tensor_devices(self) -> set[torch.device]:
        """Where its tensors live. A 0-d host tensor goes with any device, as in eager."""
        assumed = (tensor.metadata for tensor in self.program.tensors)
        return {x.device for x in assumed if x.shape or x.device.type != "cpu"}

    def with_options(self, options: Options) -> CapturedGraph:
        """With the options that are part of a graph, and so stay with it when it is saved."""
        if options.winograd:
            return self
        return replace(self, program=replace(self.program, graph=direct_convolutions(self.ir)))

    def require_modes_and_objects(self) -> None:
        """Checks the guards that can be checked before a call's tensors are known."""
        guards = (x for x in self.batched_guards if not isinstance(x, Holds))  # Those are per call.
        require(x for x in guards if x.is_about_objects or isinstance(x, InModes))

    def __str__(self) -> str:
        return str(self.ir)

    def __repr__(self) -> str:
        graph = self.ir
        return (
            f"<CapturedGraph: {len(graph.inputs)} inputs, {len(graph.nodes)} nodes, "
            f"{len(graph.outputs)} outputs, {len(graph.updates)} updates>"
        )
