"""Captures a block of code."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor

from ..ir import errors
from ..ir.options import Options
from ..ir.program.guards import is_plain
from ..ir.program.origins import Leaf
from ..ir.value import ancestors
from .assemble import Boundary, assemble
from .binding.captured import CapturedGraph
from .binding.trees import Flattened, plain_attributes
from .context import active, outside_scope, suspended
from .frames import Owner, owner_of, user_source
from .scalars.numbers import number_of
from .session import Session
from .spec import Spec
from .tensors.captured import CapturedTensor
from .tensors.cells import External
from .tracing.state import OuterState, has_state


class CaptureDevice:
    """Records PyTorch code instead of running it. Holds one scope at a time, and is reusable."""

    def __init__(self, options: Options | None = None) -> None:
        self._options = options or Options()
        self._busy = threading.Lock()

    def capture_scope(self) -> CaptureScope:
        """A context manager. Within it, ops on this thread are recorded and no tensor changes."""
        return CaptureScope(self._busy, self._options)

    def __repr__(self) -> str:
        return "CaptureDevice()"


class CaptureScope:
    def __init__(self, busy: threading.Lock, options: Options) -> None:
        self._busy, self._options = busy, options
        self._session: Session | None = None
        self._inputs: dict[int, tuple[CapturedTensor, External, Leaf]] = {}
        self._block: list[FrameType] = []
        self._exit = self._following = contextlib.ExitStack()

    def __enter__(self) -> CaptureScope:
        with contextlib.ExitStack() as stack:
            if not self._busy.acquire(blocking=False):
                raise errors.ScopeActiveError(
                    "this CaptureDevice already has an active scope. Complete and leave that one "
                    "first, or use a second device on another thread.",
                    user_source(),
                )
            stack.callback(self._busy.release)
            with suspended():
                session = Session(self._options.max_nodes)
            stack.callback(session.stop)
            session.start()
            block = self._block = _block_frames(sys._getframe(1))
            _note_variables(session.tracer.state, block)
            self._following = contextlib.ExitStack()
            stack.enter_context(self._following).enter_context(session.tracer.following(block))
            self._session, self._inputs, self._exit = session, {}, stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        session, self._session, self._inputs, self._block = self._session, None, {}, []
        assert session is not None
        completed = session.recorder.completed
        self._exit.close()
        session.recorder.explain(error)
        if kind is None and not completed:
            raise errors.ScopeIncompleteError(
                "the scope ended without scope.complete(inputs=[...], outputs=[...]), so what it "
                "recorded is lost. Call that at the end of the with block.",
                user_source(),
            )

    def _open_session(self) -> Session:
        if self._session is None or active.recorder is not self._session.recorder:
            raise outside_scope()
        self._session.recorder.require_open()
        return self._session

    def input(self, example: Tensor | Spec) -> Tensor:
        """A tensor that stands for one argument of the compiled graph."""
        session = self._open_session()
        if isinstance(example, CapturedTensor) and example.recorder is session.recorder:
            example = _description(example)
        if not isinstance(example, Tensor | Spec):
            raise errors.UnknownValueError(
                f"scope.input takes a tensor or a ws.Spec, and got {type(example).__name__}. "
                "Wrap a number or an array in torch.tensor before the with block.",
                user_source(),
            )
        with suspended():
            real = example.example() if isinstance(example, Spec) else example
            leaf = Leaf(-1)
            external, stand_in = session.argument(real, leaf)
        self._inputs[id(stand_in)] = stand_in, external, leaf
        return stand_in

    def complete(self, inputs: Iterable[Tensor], outputs: Iterable[Any]) -> CapturedGraph:
        """Ends the recording. The compiled graph takes `inputs` and returns `outputs`, a tuple."""
        session = self._open_session()
        inputs, outputs = _listed(inputs, "input"), _listed(outputs, "output")
        for position, tensor in enumerate(inputs):
            self._check_input(session, position, tensor)
        for position, value in enumerate(outputs):
            _check_output(session, position, value)
        session.trackers.optimizers.require_none_made_for_state()
        declared = [self._inputs[id(tensor)] for tensor in inputs]
        with suspended():
            call = Flattened(tuple(_example(external) for _, external, _ in declared), {})
        boundary = Boundary(call, {}, {}, declared={*map(id, inputs), *map(id, outputs)})
        for position, (stand_in, external, leaf) in enumerate(declared):
            leaf.index = position
            boundary.names[external], boundary.stand_ins[id(stand_in)] = f"input{position}", leaf
        for stand_in, external, _ in self._inputs.values():
            if external not in boundary.names:
                boundary.undeclared[external] = stand_in.capture_id
        self._following.close()
        try:
            return assemble(session, boundary, tuple(outputs)).with_options(self._options)
        except errors.UndeclaredInputError:  # The block may go on, and complete again.
            self._following.enter_context(session.tracer.following(self._block))
            raise

    def _check_input(self, session: Session, position: int, tensor: object) -> None:
        if id(tensor) in self._inputs:
            return
        if isinstance(tensor, CapturedTensor) and tensor.recorder is session.recorder:
            raise errors.ComputedInputError(
                f"input {position} (capture tensor {tensor.capture_id}) was computed in the scope. "
                "List the tensor that scope.input returned.",
                user_source(),
            )
        raise errors.UnknownValueError(
            f"input {position} did not come from this scope's input(). Write "
            "x = scope.input(example), compute with x, and list x.",
            user_source(),
        )


def _description(example: CapturedTensor) -> Tensor:
    """A real tensor in place of an example that was made on the spot, as by `torch.randn(3)`."""
    sources = (x for x in ancestors([example.place.read()]) if x.op == "input")
    if not all(x is example.recorder.randomness.seed for x in sources):
        raise errors.ComputedInputError(
            f"capture tensor {example.capture_id} was computed in this scope, and cannot become "
            "an input of it. Make the example before the with block, or give a ws.Spec.",
            user_source(),
        )
    with suspended():
        real = Spec(example.shape, example.dtype, example.device).example()
        return real.requires_grad_(example.requires_grad)


def _example(external: External) -> Tensor:
    """A new tensor each time: two inputs that were given one example must not count as aliases."""
    real = external.real
    assert real is not None
    example = (
        real.detach().requires_grad_(real.requires_grad) if real.is_leaf else real.view_as(real)
    )
    vars(example).update(plain_attributes(real))
    return example


def _listed(values: Iterable[Any], what: str) -> list[Any]:
    if isinstance(values, Tensor) or not isinstance(values, Iterable):
        raise errors.UnknownValueError(
            f"scope.complete takes a list of {what}s. Write {what}s=[...].", user_source()
        )
    values = list(values)
    first: dict[int, int] = {}
    for position, value in enumerate(values):
        if first.setdefault(id(value), position) != position:
            raise errors.RepeatedValueError(
                f"{what}s {first[id(value)]} and {position} are the same value. List it once.",
                user_source(),
            )
    return values


def _check_output(session: Session, position: int, value: Any) -> None:
    captured = value if isinstance(value, CapturedTensor) else number_of(value)
    if captured is not None and captured.recorder is session.recorder:
        return
    if captured is None and isinstance(value, Tensor) and session.memory.externals.find(value):
        return
    raise errors.UnknownValueError(
        f"output {position} is not a tensor or an .item() that this scope has made or used. "
        "List only such values, each by itself.",
        user_source(),
    )


def _block_frames(frame: FrameType | None) -> list[FrameType]:
    """The frame of the `with` statement, and those of any context managers that it goes through."""
    frames = []
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is not Owner.FRAMEWORK:
            frames.append(frame)
            is_manager = frame.f_code.co_name == "__enter__"
            if not is_manager and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                break
        frame = frame.f_back
    return frames


def _note_variables(state: OuterState, block: list[FrameType]) -> None:
    for frame in block:
        for name, value in dict(
            frame.f_locals if frame.f_locals is not frame.f_globals else {}
        ).items():
            if has_state(value) and not is_plain(value):
                state.root(value, name)
