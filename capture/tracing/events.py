"""Has CPython call an observer before the instructions that this thread runs.

Python 3.11 offers `sys.settrace` for that, and later versions `sys.monitoring`.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from ...ir.errors import CaptureError
from ..context import active
from .code_kinds import Kind, kind_of

T = TypeVar("T")


class Observer(Protocol):
    def stops_in(self, code: CodeType) -> dict[int, Any]:
        """By offset, the instructions to report. The same for all observers."""

    def before(self, frame: FrameType, stop: Any) -> None: ...


class _Thread(threading.local):
    observer: Observer | None = None


_thread = _Thread()


class _Code:
    """What is known of one code object, for as long as that lives."""

    __slots__ = ("_reference", "kind", "stops")

    def __init__(self, frame: FrameType) -> None:
        key = id(frame.f_code)
        self.kind = kind_of(frame.f_code, frame.f_globals)
        self.stops: dict[int, Any] = {}
        self._reference = weakref.ref(frame.f_code, lambda _, pop=_codes.pop: pop(key, None))  # type: ignore[misc]
        _codes[key] = self

    def on_trace_event(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "opcode" and (stop := self.stops.get(frame.f_lasti)) is not None:
            try:
                _report(frame, self, stop)
            except BaseException:
                frame.f_trace = _Resumer(frame, self)  # type: ignore[assignment]
                raise


_codes: dict[int, _Code] = {}
"""By id, since hashing a code object takes as long as running it."""


def _code_of(frame: FrameType) -> _Code:
    return _codes.get(id(frame.f_code)) or _Code(frame)


def _is_followed(frame: FrameType | None) -> bool:
    while frame is not None and (kind := _code_of(frame).kind) is Kind.HELPER:
        frame = frame.f_back
    return frame is not None and kind is not Kind.SKIPPED


def _report(frame: FrameType, code: _Code, stop: Any) -> None:
    observer = _thread.observer
    if observer is None or active.recorder is None:
        return
    if code.kind is Kind.FOLLOWED or _is_followed(frame):
        observer.before(frame, stop)


def _entering(frame: FrameType) -> _Code | None:
    """The frame's code, ready to be followed, or None if it is not to be."""
    observer, code = _thread.observer, _code_of(frame)
    if observer is None or code.kind in (Kind.SKIPPED, Kind.RELAY) or active.recorder is None:
        return None
    if code.kind is Kind.HELPER and not _is_followed(frame):
        return None
    code.stops = code.stops or observer.stops_in(frame.f_code)
    return code


def _on_call(frame: FrameType, *_: Any) -> Any:
    if (code := _entering(frame)) is None:
        return None
    frame.f_trace_lines, frame.f_trace_opcodes = False, True
    return code.on_trace_event


class _Resumer:
    """Starts tracing again when Python 3.11 drops it, as it does once a callback has raised."""

    def __init__(self, frame: FrameType, code: _Code) -> None:
        self._frame, self._code = frame, code

    def __del__(self) -> None:
        sys.settrace(_on_call)
        self._frame.f_trace = self._code.on_trace_event


@contextlib.contextmanager
def _tracing(running: Sequence[FrameType]) -> Iterator[None]:
    previous = sys.gettrace()
    saved = [(x, x.f_trace, x.f_trace_lines, x.f_trace_opcodes) for x in running]
    try:
        for frame in running:
            frame.f_trace = _on_call(frame)
        sys.settrace(_on_call)
        yield
    finally:
        sys.settrace(previous)
        for frame, function, lines, opcodes in saved:
            frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = function, lines, opcodes


class _Monitor:
    """Events are on for all threads while any captures, and are ignored on the others."""

    def __init__(self, monitoring: Any) -> None:
        self._api, self._lock = monitoring, threading.Lock()
        self._tool: int | None = None
        self._captures = 0
        self._instrumented: dict[int, CodeType] = {}

    def _on_start(self, code: CodeType, _: int) -> Any:
        if _thread.observer is None or id(code) in self._instrumented:
            return None
        frame = sys._getframe(1)
        self._instrument(frame)
        return self._api.DISABLE if _code_of(frame).kind is Kind.SKIPPED else None

    def _instrument(self, frame: FrameType) -> None:
        if _entering(frame) is not None:
            self._instrumented[id(frame.f_code)] = frame.f_code
            self._api.set_local_events(self._tool, frame.f_code, self._api.events.INSTRUCTION)

    def _on_instruction(self, code: CodeType, offset: int) -> Any:
        known = _codes[id(code)]
        if (stop := known.stops.get(offset)) is None:
            return self._api.DISABLE
        return _report(sys._getframe(1), known, stop)

    def _register(self) -> int:
        api = self._api
        tool = next((x for x in (4, 3, 5, 2, 1, 0) if api.get_tool(x) is None), None)
        if tool is None:
            raise CaptureError("all of sys.monitoring's tool ids are in use. Free one of them.")
        api.use_tool_id(tool, "wholestep")
        api.register_callback(tool, api.events.PY_START, self._on_start)
        api.register_callback(tool, api.events.INSTRUCTION, self._on_instruction)
        return tool

    @contextlib.contextmanager
    def __call__(self, running: Sequence[FrameType]) -> Iterator[None]:
        api = self._api
        with self._lock:
            self._tool = self._register() if self._tool is None else self._tool
            self._captures += 1
            api.set_events(self._tool, api.events.PY_START)
        try:
            for frame in running:
                self._instrument(frame)
            yield
        finally:
            with self._lock:
                self._captures -= 1
                if not self._captures:
                    api.set_events(self._tool, 0)
                    while self._instrumented:
                        api.set_local_events(self._tool, self._instrumented.popitem()[1], 0)


_USES_SETTRACE = not hasattr(sys, "monitoring")
_receiving: Callable[[Sequence[FrameType]], contextlib.AbstractContextManager[None]]
_receiving = _tracing if _USES_SETTRACE else _Monitor(sys.monitoring)  # type: ignore[attr-defined]


@contextlib.contextmanager
def observing(observer: Observer, running: Sequence[FrameType] = ()) -> Iterator[None]:
    """Reports the functions that start meanwhile, and the frames in `running`."""
    _thread.observer = observer
    try:
        with _receiving(running):
            yield
    finally:
        _thread.observer = None


class Unobserved:
    """A context manager for work that is not the step's own Python, such as recording one op."""

    __slots__ = ("_observer",)

    def __enter__(self) -> None:
        self._observer, _thread.observer = _thread.observer, None
        if _USES_SETTRACE and self._observer is not None:
            sys.settrace(None)  # Any trace function makes all code several times slower.

    def __exit__(self, *_: object) -> None:
        _thread.observer = self._observer
        if _USES_SETTRACE and self._observer is not None:
            sys.settrace(_on_call)


def unobserved(function: Callable[..., T]) -> Callable[..., T]:
    def call(*args: Any) -> T:
        with Unobserved():
            return function(*args)

    return call
