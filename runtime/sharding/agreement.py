"""Makes sure that all processes are about to run one program on the same values.

XLA takes that on trust: given replicas that differ, it returns numbers that match no real run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ...ir.errors import DeviceError
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph, Input, Role
from ...ir.passes.substitute import use_counts
from ...ir.types import INT64, Array
from ...ir.value import Value
from .peers import Peers

_WIDTH = 16
_REMEDIES = {
    Role.STATE: "Build the model from one seed, and load a checkpoint or edit it in every process",
    Role.ARGUMENT: (
        "An argument is part of the batch only if its first axis is as long as the first "
        "tensor's. Give every process the same value for any other"
    ),
    Role.NUMBER: "Step the scheduler, and change the optimizer, alike in every process",
}


class Agreement:
    def __init__(
        self, graph: Graph, read: Sequence[Value], peers: Peers, split_state: bool
    ) -> None:
        self._peers = peers
        self._program = bytes.fromhex(fingerprint(graph))[: _WIDTH - 1] + bytes([split_state])
        compared = set(read) - _only_kept(graph)
        self._inputs = [entry for entry in graph.inputs if entry.value in compared]

    def reach(self, digests: Mapping[Value, bytes], numbers: dict[Value, Array]) -> None:
        """Raises in every process if their inputs differ. Puts process 0's seed into `numbers`."""
        known = {**digests, **{value: number.tobytes() for value, number in numbers.items()}}
        fields = [self._program, *(known[entry.value].ljust(_WIDTH) for entry in self._inputs)]
        messages = self._peers.exchange("inputs", b"".join(fields))
        if (rank := _first_to_differ(messages, 0)) is not None:
            raise DeviceError(
                f"processes 0 and {rank} have captured different programs. Every process has to "
                "make the same sharded calls in the same order, with the same model, mode and "
                "non-tensor arguments. The call changed no state."
            )
        for field, entry in enumerate(self._inputs, 1):
            if _is_seed(entry):
                numbers[entry.value] = np.frombuffer(messages[0], INT64, 1, field * _WIDTH)[0]
            elif (rank := _first_to_differ(messages, field)) is not None:
                raise DeviceError(
                    f"{entry.name} differs between processes 0 and {rank}. "
                    f"{_REMEDIES[entry.role]}. The call changed no state."
                )


def _is_seed(entry: Input) -> bool:
    return entry.role is Role.NUMBER and entry.name == "seed" and entry.value.dtype == INT64


def _first_to_differ(messages: Sequence[memoryview], field: int) -> int | None:
    found = [message[field * _WIDTH :][:_WIDTH] for message in messages]
    return next((rank for rank, value in enumerate(found) if value != found[0]), None)


def _only_kept(graph: Graph) -> set[Value]:
    """State that is read only to be restored after a failed check, such as a new gradient."""
    uses = use_counts(graph)
    return {
        state
        for state, new in graph.updates.items()
        if new.op == "select" and new.operands[2] is state and uses[state] == uses[new] == 1
    }
