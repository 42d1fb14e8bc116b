"""One compiled graph, and what can be found out about it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..ir import cost
from ..ir.graph import Graph
from ..ir.passes.watch import stages_of
from ..runtime.backend import Executable
from ..runtime.call.checked import CheckedExecutable
from ..runtime.call.lock import alone, compiling, using
from ..runtime.devices import Device
from .timing import Timing, measure


@dataclass(frozen=True, eq=False)
class Profile:
    checked: CheckedExecutable
    device: Device
    piece: str = ""
    """The module or the optimizer that it is the graph of, in a call that runs in pieces."""
    is_backward: bool = False

    @property
    def graph(self) -> Graph:
        """The graph that the back end was given."""
        return self.checked.graph

    @property
    def executable(self) -> Executable:
        return self.checked.inner

    @property
    def flops(self) -> int:
        """Counted on the graph as written, so that it is the same on every device."""
        return self.checked.flops

    @property
    def bytes_moved(self) -> int:
        if launches := self.executable.launches:
            return sum(launch.bytes_moved for launch in launches)
        return sum(map(cost.bytes_moved, self.graph.nodes))

    @property
    def temporary_bytes(self) -> int:
        known = self.executable.scratch_bytes
        return cost.peak_temporary_bytes(self.graph) if known is None else known

    @property
    def peak_bytes(self) -> int:
        held = [*(entry.value for entry in self.graph.inputs), *self.graph.outputs]
        return self.temporary_bytes + sum(value.type.nbytes for value in held)

    @cached_property
    def remark(self) -> str:
        return self.device.backend.remark(self.graph)

    @cached_property
    def timing(self) -> Timing:
        with alone():
            self.executable.timed_sizes = self.checked.sizing.numbers
            return measure(self.graph, self.executable)

    @cached_property
    def stages(self) -> list[tuple[str, Graph]]:
        """The graph after each pass. It compiles again, so that other compilations keep none."""
        with compiling(), using(self.device.backend):
            return [("capture", self.graph), *stages_of(self.device.backend.compile, self.graph)]
