"""One call: bring the inputs where the kernels expect them, launch or replay, and hand back."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....ir.errors import DeviceError, StateLostError, WholestepWarning
from ....ir.graph import Graph
from ....ir.passes.checks import ALL_PASSED
from ....ir.types import INT32, Array, Order, TensorType
from ....lowering.fusion.kernels import SCRATCH, Slot, Space
from ....lowering.ranges.ops import output_shapes
from ....lowering.triton.pipeline import is_worth_recording
from ....lowering.triton.program import EARLY_STATUS, Call, Settings, count_launches
from ....lowering.triton.target import Target
from ...arrays import new_tensor, number_tensor, overlapping, state_array, state_tensor
from ...backend import BoundExecutable
from ..torch.foreign import plain_kernels
from .frame import Frame, tables_of
from .host_pack import HostPack
from .host_scalars import HostScalars
from .library import Library
from .machine import Machine
from .runs import Run


def settings_now(target: Target, tune: bool) -> Settings:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and target.platform == "cuda"
    return Settings(target, tf32, torch.are_deterministic_algorithms_enabled(), tune)


def _library_settings() -> tuple[Any, ...]:
    """The settings by which cuDNN picks its kernels. A recording is stale once they change."""
    cudnn: Any = torch.backends.cudnn
    return cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision


class Health:
    """Whether a fault has lost the state. It is kept by the executable, so rebinding keeps it."""

    is_lost = False


class Loaded(NamedTuple):
    """A program that is ready to run, whatever the state."""

    settings: Settings
    graph: Graph
    calls: Sequence[Call]
    runs: Sequence[Run]
    statuses: Mapping[Slot, Sequence[int]]
    host_scalars: Callable[[tuple[Slot, ...]], HostScalars]
    """By the slots that lie on the host. Cached, since some steps are bound anew in each call."""
    kernels: Mapping[str, Any]
    library: Library
    types: Mapping[Slot, TensorType]
    constants: Mapping[Slot, Tensor]
    shares_scratch: bool
    """False for a branch or a loop's body, and for a program whose custom op may call another."""
    health: Health

    def new_frame(self, machine: Machine) -> Frame:
        return Frame(machine, self.kernels, self.library, self.types, self.constants)


class Bound(BoundExecutable):
    def __init__(
        self,
        loaded: Loaded,
        machine: Machine,
        state: Sequence[Tensor],
        orders: Sequence[Order],
    ) -> None:
        self._loaded, self._machine, self._state, self._orders = loaded, machine, state, orders
        self._library_settings = _library_settings()
        self._frame = frame = loaded.new_frame(machine)
        self._slots = {space: [x for x in frame.types if x[0] is space] for space in Space}
        if loaded.shares_scratch:
            frame.put(SCRATCH, machine.shared_scratch(frame.types[SCRATCH].size))
        else:
            frame.put(SCRATCH, frame.empty(SCRATCH))
        self._make_pack(self._place_state())
        self._output_shapes = output_shapes(loaded.graph)
        self._runs = loaded.runs
        self._is_to_record = machine.can_record and is_worth_recording(loaded.calls)
        self._warm_thread: int | None = None
        self._stream: Any = None
        self._is_writing = False

    def _place_state(self) -> dict[Slot, Array]:
        """Returns the state that lies on the host."""
        machine, frame = self._machine, self._frame
        self._written = written = set(self._loaded.graph.updated_positions())
        copied = overlapping(self._state, written)
        self._staged: list[int] = []
        on_host: dict[Slot, Array] = {}
        self._in_place: set[Slot] = set()
        for number, (tensor, order) in enumerate(zip(self._state, self._orders, strict=True)):
            self._require_reachable(tensor)
            slot = Space.STATE, number
            if not machine.reaches(tensor):
                on_host[slot] = state_array(tensor, order)
            elif number in copied or not machine.can_address(state_tensor(tensor, order)):
                self._staged.append(number)
                frame.put(slot, frame.empty(slot))
            else:
                self._in_place.add(slot)
                frame.put(slot, tensor)
        return on_host

    def _make_pack(self, on_host: dict[Slot, Array]) -> None:
        loaded, sent = self._loaded, (*self._slots[Space.NUMBER], *on_host)
        self._on_host, self._scalars = on_host, loaded.host_scalars(sent)
        computed = set(self._scalars.slots)
        self._downloaded = [x for x in on_host if x[1] in self._written and x not in computed]
        returned = [*loaded.statuses, *self._downloaded]
        self._pack = pack = HostPack(self._frame, tables_of(loaded.calls), sent, returned)
        self._numbers = [pack.sent[slot] for slot in self._slots[Space.NUMBER]]
        self._host_reads = [(pack.sent[slot], array) for slot, array in on_host.items()]

    def _require_reachable(self, tensor: Tensor) -> None:
        """Refuses a tensor on another GPU. One on the host is copied by each call."""
        if not (self._machine.reaches(tensor) or tensor.is_cpu):
            device = self._machine.device
            raise DeviceError(
                f"the '{device}' device cannot reach tensors on {tensor.device}. Move the model "
                f"and its inputs with .to('{device}'), or choose another device."
            )

    def wants_rebinding(self) -> bool:
        loaded = self._loaded
        now = settings_now(loaded.settings.target, loaded.settings.tune), _library_settings()
        return not loaded.health.is_lost and now != (loaded.settings, self._library_settings)

    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        if (health := self._loaded.health).is_lost:
            raise _state_lost()
        with self._machine.session() as stream, plain_kernels():
            if stream != self._stream:
                self._keep_memory_for(stream)
            try:
                outputs = self._bring_in(arguments, numbers)
                failed = self._failed_check(self._launch())
                if failed == ALL_PASSED:
                    self._update_host(outputs)
            except Exception as error:
                # A fault shows at some later launch, and leaves the device's memory unreadable.
                health.is_lost = self._is_writing or isinstance(error, torch.AcceleratorError)
                if health.is_lost:
                    raise _state_lost() from error
                raise
            finally:
                self._is_writing = False
                for slot in (*self._slots[Space.ARGUMENT], *self._slots[Space.OUTPUT]):
                    self._frame.tensors.pop(slot, None)
        return [*outputs, number_tensor(failed, INT32)] if self._loaded.statuses else outputs

    def _keep_memory_for(self, stream: Any) -> None:
        """Stops PyTorch's allocator from reusing our buffers while `stream` may still use them."""
        self._stream = stream
        for tensor in self._frame.held():
            tensor.record_stream(stream)

    def _bring_in(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Puts the inputs where kernels expect them, and returns new tensors for the results."""
        frame, machine = self._frame, self._machine
        for slot, tensor in zip(self._slots[Space.ARGUMENT], arguments, strict=True):
            if machine.can_address(tensor):
                frame.put(slot, tensor)
                continue
            self._require_reachable(tensor)
            frame.put(slot, dense := frame.empty(slot, tensor.shape))
            if machine.reaches(tensor):
                dense.copy_(tensor)
            else:
                machine.upload(dense, tensor)
        slots = self._slots[Space.OUTPUT]
        shapes = self._output_shapes(numbers) if self._output_shapes else [None] * len(slots)
        outputs = [*map(frame.empty, slots, shapes)]
        for slot, tensor in zip(slots, outputs, strict=True):
            frame.put(slot, tensor)
        for number in self._staged:
            frame.tensors[Space.STATE, number].copy_(self._state_view(number))
        for packed, value in itertools.chain(
            zip(self._numbers, numbers, strict=True), self._host_reads
        ):
            packed[...] = value
        self._pack.upload()
        return outputs

    def _state_view(self, number: int) -> Tensor:
        return state_tensor(self._state[number], self._orders[number])

    def _launch(self) -> Sequence[Slot]:
        """Queues all of the call's work, and returns the statuses that will arrive."""
        # A library sets itself up on its first call from each thread, which cannot be recorded.
        thread, pack = threading.get_ident(), self._pack
        if self._is_to_record and self._warm_thread == thread:
            self._runs, self._is_to_record = self._record(), False
        for run in self._runs:
            if run.needs_early_checks and pack.received(EARLY_STATUS) != ALL_PASSED:
                return [EARLY_STATUS]
            if run.replay is None:
                self._issue(run.calls)
            else:
                run.replay()
                self._is_writing |= run.writes_state
            if run.status is not None:
                pack.download(run.status)
        self._warm_thread = thread
        for number in self._written.intersection(self._staged):
            # Through `.data`, since version counters are for the caller to move.
            self._state_view(number).data.copy_(self._frame.tensors[Space.STATE, number])
        if self._downloaded:
            pack.download(self._downloaded[-1])
        return [run.status for run in self._runs if run.status is not None]

    def _issue(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._frame.issue(call)
            self._is_writing = self._is_writing or self._writes_state([call])

    def _writes_state(self, calls: Sequence[Call]) -> bool:
        return any(place[:2] in self._in_place for call in calls for place in call.written)

    def _record(self) -> Sequence[Run]:
        runs = []
        try:
            for run in self._runs:
                replay = None
                if run.is_recordable and count_launches(run.calls) > 1:
                    replay = self._machine.record(functools.partial(self._issue, run.calls))
                runs.append(run._replace(replay=replay, writes_state=self._writes_state(run.calls)))
        except RuntimeError as error:
            warnings.warn(
                f"the step could not be recorded as a GPU graph, and is launched kernel by kernel, "
                f"which is slower: {error}",
                WholestepWarning,
                stacklevel=2,
            )
            return self._runs
        finally:
            self._is_writing = False  # Nothing has run.
        return runs

    def _failed_check(self, statuses: Sequence[Slot]) -> int:
        for slot in statuses:
            if (failed := int(self._pack.received(slot))) != ALL_PASSED:
                return self._loaded.statuses[slot][failed]
        return ALL_PASSED

    def _update_host(self, outputs: list[Tensor]) -> None:
        """Writes the host's state, and replaces the outputs that the host can give by itself."""
        for slot in self._downloaded:
            self._on_host[slot][...] = self._pack.received(slot)
        scalars = self._scalars
        for slot, value in zip(scalars.slots, scalars.compute(self._pack.sent), strict=True):
            if slot[0] is Space.STATE:
                self._on_host[slot][...] = value
            else:
                outputs[slot[1]] = new_tensor(np.asarray(value))


def _state_lost() -> StateLostError:
    return StateLostError(
        "the GPU failed in the middle of a step, and this program's state is lost: some of it is "
        "updated and some is not. Restore a checkpoint, and compile the step again."
    )
