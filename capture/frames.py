"""Finds the user's own line on the call stack."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
import traceback
from enum import IntEnum
from types import FrameType

import torch

from .. import ir
from ..ir.source import Source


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
_STANDARD = (*_folders(sysconfig.get_path("stdlib")), "<frozen ")


@functools.cache
def owner_of(file: str) -> Owner:
    if file.startswith(_FRAMEWORK):
        return Owner.FRAMEWORK
    if file.startswith(_PACKAGES):
        return Owner.LIBRARY
    return Owner.FRAMEWORK if file.startswith(_STANDARD) else Owner.USER


def user_source(at_least: Owner = Owner.USER, stop: FrameType | None = None) -> Source | None:
    """The innermost line that `at_least` owns, or failing that the innermost library's."""
    frame: FrameType | None = sys._getframe(1)
    fallback = None
    while frame is not None and frame is not stop:
        file = frame.f_code.co_filename
        owner = owner_of(file)
        if owner >= at_least:
            return Source(file, frame.f_lineno)
        if owner is Owner.LIBRARY and fallback is None:
            fallback = Source(file, frame.f_lineno)
        frame = frame.f_back
    return fallback


def raised_at(error: BaseException) -> Source | None:
    """The innermost of the user's lines that `error` has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Source(frame.f_code.co_filename, line) for frame, line in frames]
    return next((x for x in reversed(lines) if owner_of(x.file) is Owner.USER), None)
