"""Messages between the processes of a job, and what happens when one of them is gone."""

from __future__ import annotations

import atexit
import contextlib
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ...ir.errors import DeviceError, StateLostError
from ...ir.types import round_up

_HEADER = struct.Struct("<16pQ")
# Every message starts with a round of this one size. Processes that are out of step can so find
# that out, where collectives of two sizes would hang or abort.
_FIRST_ROUND = 4096
_LEAVING = "leaving"


class Peers:
    def __init__(self, devices: Sequence[Any]) -> None:
        speakers = {device.process_index: device for device in reversed(devices)}
        self.count, self.rank = len(speakers), jax.process_index(devices[0].client)
        self._device = speakers[self.rank]
        mesh = Mesh(np.array([speakers[rank] for rank in range(self.count)]), ("processes",))
        self._rows = NamedSharding(mesh, PartitionSpec("processes"))
        self._to_all = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._lost: str | None = None
        self._process = os.getpid()
        self._all_gather(b"", _FIRST_ROUND)  # Connects now, while all are known to be here.
        atexit.register(self._leave)

    def exchange(self, topic: str, message: bytes) -> list[memoryview]:
        """Each process's message, by rank. Every process has to call this at the same point."""
        with self.watched():
            framed = _HEADER.pack(topic.encode(), len(message)) + message
            rows = self._all_gather(framed[:_FIRST_ROUND], _FIRST_ROUND)
            topics, lengths = zip(*map(_HEADER.unpack_from, rows), strict=True)
            if len(set(topics)) > 1:
                raise self._out_of_step([name.decode() for name in topics])
            if (longest := _HEADER.size + max(lengths)) > _FIRST_ROUND:
                rows = self._all_gather(framed, _rounded_up(longest))
        return [row[_HEADER.size :][:length] for row, length in zip(rows, lengths, strict=True)]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Wraps code that waits on the other processes. After one failure, it refuses to run."""
        if self._lost is not None:
            raise _state_lost(self._lost)
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises both for XLA's.
            self._lost = f"a process or a device of this job has failed ({error})"
            raise _state_lost(self._lost) from error

    def _all_gather(self, data: bytes, size: int) -> list[memoryview]:
        row = np.zeros((1, size), np.uint8)
        row[0, : len(data)] = np.frombuffer(data, np.uint8)
        mine = jax.device_put(row, self._device)
        rows = jax.make_array_from_single_device_arrays((self.count, size), self._rows, [mine])
        return [row.data for row in np.asarray(self._to_all(rows).addressable_data(0))]

    def _out_of_step(self, topics: Sequence[str]) -> DeviceError:
        if _LEAVING in topics:
            self._lost = f"process {topics.index(_LEAVING)} of this job has exited"
            return _state_lost(self._lost)
        return DeviceError(
            "the processes are out of step: one has left a sharded call that the others are still "
            "making, probably by an error of its own. The call changed no state."
        )

    def _leave(self) -> None:
        """Tells the peers on exit, or they would wait in a step while JAX's shutdown waits too."""
        if os.getpid() == self._process and jax.distributed.is_initialized():
            with contextlib.suppress(DeviceError):
                self.exchange(_LEAVING, b"")
        if self._lost is not None and sys.stdout is not None:
            sys.stdout.flush()  # JAX's shutdown aborts the process if a peer does not come to it.


def _rounded_up(size: int) -> int:
    """Rounds up to one of eight sizes per doubling, since each size needs a compilation."""
    return round_up(size, 1 << size.bit_length() - 4)


def _state_lost(cause: str) -> StateLostError:
    return StateLostError(
        f"the state is lost: {cause}. Further sharded calls are refused. Start the job again "
        "from the last checkpoint."
    )
