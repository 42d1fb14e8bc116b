"""One call: bring the inputs where the kernels expect them, launch or replay, and hand back."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....ir.errors import DeviceError, StateLostError, WholestepWarning
from ....ir.graph import Graph
from ....ir.types import Array, Order, TensorType
from ....lowering.fusion.kernels import SCRATCH, Place, Slot, Space
from ....lowering.ranges.ops import output_shapes
from ....lowering.triton.program import Call, Repeat, Settings
from ....lowering.triton.target import Target
from ...arrays import overlapping, state_array, state_tensor
from ...backend import BoundExecutable
from ..torch.foreign import plain_kernels
from .frame import Frame, HostPack, tables_of
from .library import Library, can_be_recorded
from .machine import Action, Machine

MIN_RECORDED_CALLS = 5
"""Fewer launches do not repay the copies of arguments and results that a CUDA graph needs."""
_PER_CALL = (Space.ARGUMENT, Space.OUTPUT)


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
    kernels: Mapping[str, Any]
    library: Library
    types: Mapping[Slot, TensorType]
    constants: Mapping[Slot, Tensor]
    shares_scratch: bool
    """False for a branch or a loop's body, and for a program whose custom op may call another."""
    health: Health

    def new_frame(self, machine: Machine) -> Frame:
        return Frame(machine, self.kernels, self.library, self.types, self.constants)


class _Run(NamedTuple):
    calls: Sequence[Call]
    replay: Action | None = None
    """Replays the calls as a CUDA graph. None if they are issued one by one."""
    writes_state: bool = False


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
        self._place_state()
        self._is_static = machine.can_record and _launches(loaded.calls) >= MIN_RECORDED_CALLS
        for slot in frame.types if self._is_static else ():
            if slot[0] in _PER_CALL:
                frame.put(slot, frame.empty(slot))
        self._output_shapes = output_shapes(loaded.graph)
        self._moving_tables = []
        for table in tables_of(loaded.calls):
            moves = any(isinstance(x, Place) and x.space in _PER_CALL for x in table.entries)
            if moves and not self._is_static:
                self._moving_tables.append(table)
            else:
                frame.fill_tables([table])
        self._runs: list[_Run] | None = None
        self._warm_thread: int | None = None
        self._stream: Any = None
        self._is_writing = False

    def _place_state(self) -> None:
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
        self._pack = pack = HostPack(frame, [*self._slots[Space.NUMBER], *on_host])
        self._numbers = [pack.arrays[slot] for slot in self._slots[Space.NUMBER]]
        self._host_reads = [(pack.arrays[slot], array) for slot, array in on_host.items()]
        self._host_writes = [(pack.arrays[x], on_host[x]) for x in on_host if x[1] in written]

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
                self._launch()
                self._hand_back(outputs)
            except Exception as error:
                # A fault shows at some later launch, and leaves the device's memory unreadable.
                health.is_lost = self._is_writing or isinstance(error, torch.AcceleratorError)
                if health.is_lost:
                    raise _state_lost() from error
                raise
            finally:
                self._is_writing = False
                for space in () if self._is_static else _PER_CALL:
                    for slot in self._slots[space]:
                        self._frame.tensors.pop(slot, None)
        return outputs

    def _keep_memory_for(self, stream: Any) -> None:
        """Stops PyTorch's allocator from reusing our buffers while `stream` may still use them."""
        self._stream = stream
        for tensor in self._frame.held():
            tensor.record_stream(stream)

    def _bring_in(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Puts the inputs where kernels expect them, and returns new tensors for the results."""
        frame = self._frame
        for slot, tensor in zip(self._slots[Space.ARGUMENT], arguments, strict=True):
            self._require_reachable(tensor)
            if self._is_static:
                _start_of(frame.tensors[slot], tensor.shape).copy_(tensor)
            elif self._machine.can_address(tensor):
                frame.put(slot, tensor)
            else:
                frame.put(slot, frame.empty(slot, tensor.shape).copy_(tensor))
        slots = self._slots[Space.OUTPUT]
        shapes = self._output_shapes(numbers) if self._output_shapes else [None] * len(slots)
        outputs = [*map(frame.empty, slots, shapes)]
        for number, tensor in enumerate(() if self._is_static else outputs):
            frame.put((Space.OUTPUT, number), tensor)
        frame.fill_tables(self._moving_tables)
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

    def _launch(self) -> None:
        # A library sets itself up on its first call from each thread, which cannot be recorded.
        thread = threading.get_ident()
        if self._is_static and self._runs is None and self._warm_thread == thread:
            self._runs = self._record()
        for calls, replay, writes_state in self._runs or [_Run(self._loaded.calls)]:
            if replay is None:
                self._issue(calls)
            else:
                replay()
                self._is_writing |= writes_state
        self._warm_thread = thread

    def _issue(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._frame.issue(call)
            self._is_writing = self._is_writing or self._writes_state([call])

    def _writes_state(self, calls: Sequence[Call]) -> bool:
        return any(place[:2] in self._in_place for call in calls for place in call.written)

    def _record(self) -> list[_Run]:
        runs = []
        try:
            for is_recordable, run in itertools.groupby(self._loaded.calls, can_be_recorded):
                calls, replay = list(run), None
                if is_recordable and _launches(calls) > 1:
                    replay = self._machine.record(functools.partial(self._issue, calls))
                runs.append(_Run(calls, replay, self._writes_state(calls)))
        except RuntimeError as error:
            warnings.warn(
                f"the step could not be recorded as a GPU graph, and is launched kernel by kernel, "
                f"which is slower: {error}",
                WholestepWarning,
                stacklevel=2,
            )
            return []
        finally:
            self._is_writing = False  # Nothing has run.
        return runs

    def _hand_back(self, outputs: list[Tensor]) -> None:
        tensors = self._frame.tensors
        for number, tensor in enumerate(outputs if self._is_static else ()):
            tensor.copy_(_start_of(tensors[Space.OUTPUT, number], tensor.shape))
        if self._host_writes:
            self._pack.download()
        for packed, array in self._host_writes:
            array[...] = packed
        for number in self._written.intersection(self._staged):
            # Through `.data`, since version counters are for the caller to move.
            self._state_view(number).data.copy_(tensors[Space.STATE, number])


def _launches(calls: Sequence[Call]) -> int:
    return sum(x.length * _launches(x.calls) if isinstance(x, Repeat) else 1 for x in calls)


def _start_of(buffer: Tensor, shape: torch.Size) -> Tensor:
    """With sizes at run time, an argument or a result fills only the start of its buffer."""
    return buffer if buffer.shape == shape else buffer.view(-1)[: shape.numel()].view(shape)


def _state_lost() -> StateLostError:
    return StateLostError(
        "the GPU failed in the middle of a step, and this program's state is lost: some of it is "
        "updated and some is not. Restore a checkpoint, and compile the step again."
    )
