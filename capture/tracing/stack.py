"""Reads and replaces the operands of a frame that is stopped in a trace callback.

CPython has no interface for this, so it goes through the frame's memory. The layout is not assumed:
it is measured on a frame whose contents are known.
"""

from __future__ import annotations

import ctypes
import sys
from types import FrameType
from typing import Any

from ...ir.errors import CaptureError

_WORD = ctypes.sizeof(ctypes.c_size_t)
_words: Any = (ctypes.c_size_t * (sys.maxsize // _WORD)).from_address(0)
_objects: Any = (ctypes.py_object * (sys.maxsize // _WORD)).from_address(0)
_BORROWED = 1
"""From Python 3.14 on, this bit of a reference is set if it is not counted."""
_INTERPRETER_FRAME = object.__basicsize__ // _WORD + 1
"""A frame object starts with its header and `f_back`. The address of its data follows."""
_retain = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("Py_IncRef", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_size_t)(("Py_DecRef", ctypes.pythonapi))

EMPTY: Any = object()
"""Stands for a null pointer, which fills the place of `self` in a call of a plain function."""


def unsupported_python(problem: str) -> CaptureError:
    return CaptureError(
        f"wholestep cannot follow code on Python {sys.version.split()[0]}: {problem}. "
        "Use CPython 3.11 to 3.14."
    )


def _data_of(frame: FrameType) -> int:
    return _words[id(frame) // _WORD + _INTERPRETER_FRAME] // _WORD


def _measure(first_local: object) -> tuple[int, int]:
    start = _data_of(sys._getframe())
    found = []
    for wanted in (first_local, globals()):
        offsets = (i for i in range(16) if _words[start + i] & ~_BORROWED == id(wanted))
        if (offset := next(offsets, None)) is None:
            raise unsupported_python("its frames have an unknown layout")
        found.append(offset)
    return found[0], found[1]


_LOCALS, _GLOBALS = _measure(object())


def _read(place: int) -> Any:
    word = _words[place]
    if word <= _BORROWED:
        return EMPTY
    if word & _BORROWED:
        return ctypes.cast(word & ~_BORROWED, ctypes.py_object).value
    return _objects[place]


class Operands:
    """A frame's value stack. `operands[1]` is its top, and `operands[2]` lies below that."""

    __slots__ = ("_data", "_end", "_frame")

    def __init__(self, frame: FrameType, used: int) -> None:
        """`used` counts the frame's variables and the values on its stack."""
        self._data = _words[id(frame) // _WORD + _INTERPRETER_FRAME] // _WORD
        self._frame, self._end = frame, self._data + _LOCALS + used

    def __getitem__(self, depth: int) -> Any:
        return _read(self._end - depth)

    def __setitem__(self, depth: int, value: Any) -> None:
        place = self._end - depth
        old = _words[place]
        if old & ~_BORROWED != id(value):
            _retain(id(value))
            _words[place] = id(value)
            if not old & _BORROWED:
                _release(old)

    def variable(self, index: int) -> Any:
        """For a variable that closures share, this is its cell."""
        return _read(self._data + _LOCALS + index)

    def lend_cell(self, index: int, cell: Any) -> Loan:
        return Loan(self._frame, _LOCALS + index, cell)

    def lend_globals(self, namespace: dict[str, Any]) -> Loan:
        return Loan(self._frame, _GLOBALS, namespace)


class Loan:
    """Puts another object into a frame for one instruction, which must be one that cannot fail."""

    __slots__ = ("_frame", "_offset", "_own")

    def __init__(self, frame: FrameType, offset: int, lent: Any) -> None:
        place = _data_of(frame) + offset
        self._frame, self._offset, self._own = frame, offset, _words[place]
        _retain(id(lent))
        _words[place] = id(lent)

    def end(self) -> None:
        place = _data_of(self._frame) + self._offset  # It has moved if an interrupt has ended it.
        lent, _words[place] = _words[place], self._own
        _release(lent)
