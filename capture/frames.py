"""Finds the user's own line on the call stack."""

from __future__ import annotations

import dis
import functools
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from enum import IntEnum
from types import CodeType, FrameType

import torch

from .. import ir
from ..ir.source import Source
from . import internals


class Owner(IntEnum):
    FRAMEWORK = 0
    """wholestep, torch or the standard library."""
    LIBRARY = 1
    """Any other installed package."""
    USER = 2


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_api_file = sys.modules[__name__.partition(".")[0]].__file__ or __file__
_FRAMEWORK = _folders(*map(os.path.dirname, (_api_file, __file__, ir.__file__, torch.__file__)))
_PACKAGES = _folders(*site.getsitepackages(), site.getusersitepackages())
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
"""Another environment's packages may be on the path too."""
_STANDARD = (*_folders(sysconfig.get_path("stdlib")), "<frozen ")
_MODULE_CALL = torch.nn.Module.__call__.__code__


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(_FRAMEWORK):
        return Owner.FRAMEWORK
    if file.startswith(_PACKAGES) or not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep)):
        return Owner.LIBRARY
    return Owner.FRAMEWORK if file.startswith(_STANDARD) else Owner.USER


def user_source(at_least: Owner = Owner.USER) -> Source | None:
    """The innermost line of user code (or of `at_least`), or else the innermost of a library."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None:
        file = frame.f_code.co_filename
        owner = owner_of(file)
        if owner >= at_least:
            return Source(file, frame.f_lineno)
        if owner is Owner.LIBRARY and fallback is None:
            fallback = Source(file, frame.f_lineno)
        frame = frame.f_back
    return fallback


def handlers_within(outermost: CodeType) -> tuple[tuple[CodeType, int], ...]:
    """The innermost `try` or `with` that each running frame is in, apart from the frameworks'."""
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame is not None and (code := frame.f_code) is not outermost:
        if code.co_exceptiontable and owner_of(code.co_filename) is not Owner.FRAMEWORK:
            entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
            found += [(code, x.target) for x in entries if x.start <= frame.f_lasti < x.end]
        frame = frame.f_back
    return tuple(found)


class OpSources:
    """Tells where each op comes from, when asked from within its dispatch."""

    def __init__(self, labels: Mapping[int, str]) -> None:
        """`labels` maps the id of each module to its name."""
        self._labels = labels
        self._gradients: dict[int, Source] = {}

    def current(self) -> Source | None:
        """The source of the op being dispatched. A gradient op gets that of its forward op."""
        running = internals.backward_sequence_number()
        source = None if running is None else self._gradients.get(running)
        source = source or _running_op(self._labels)
        made = internals.forward_sequence_number()
        if source is not None and made >= 0 and made not in self._gradients:
            self._gradients[made] = source._replace(backward=True)
        return source


def _running_op(labels: Mapping[int, str]) -> Source | None:
    frame: FrameType | None = sys._getframe(1)
    line = dispatch = module = None
    while frame is not None and (line is None or module is None):
        code = frame.f_code
        if code is _MODULE_CALL:
            module = module or labels.get(id(frame.f_locals["self"]))
        elif line is None and owner_of(code.co_filename) is not Owner.FRAMEWORK:
            line = frame
        elif line is None and code.co_name == "__torch_dispatch__":
            dispatch = frame  # The outermost is the user's op; inner ones are its decomposition.
        frame = frame.f_back
    if line is None:
        return None
    op = dispatch.f_locals[dispatch.f_code.co_varnames[1]] if dispatch else None
    return Source(line.f_code.co_filename, line.f_lineno, False, module or "", _name_of(op))


@functools.cache
def _name_of(op: object) -> str:
    return str(getattr(op, "overloadpacket", op or ""))


def raised_at(error: BaseException) -> Source | None:
    """The innermost of the user's lines that `error` has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Source(frame.f_code.co_filename, line) for frame, line in frames]
    return next((x for x in reversed(lines) if owner_of(x.file) is Owner.USER), None)
