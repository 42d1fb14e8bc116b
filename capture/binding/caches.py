"""Asks a function with `functools.lru_cache` for an answer that it has, and for no other."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from ...ir.program.origins import MISSING


class _Miss(BaseException):
    pass


def code_behind(cached: Any) -> CodeType | None:
    return getattr(cached.__wrapped__, "__code__", None)


def remembered(cached: Any, /, *args: Any, **kwargs: Any) -> Any:
    """MISSING if the cache lacks it. A cache can only be called, so the function is stopped."""
    code, tracing = code_behind(cached), sys.gettrace()

    def stop(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code is code:
            raise _Miss

    sys.settrace(stop)
    try:
        return cached(*args, **kwargs)
    except _Miss:
        return MISSING
    finally:
        sys.settrace(tracing)
