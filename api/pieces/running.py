"""Calls compiled code, on its own or from within a call in pieces."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from ..capture.work import counter
from ..compilation import Compilation
from ..whole import Whole
from .modes import require_plain_modes
from .record import Record
from .routing import Args, Kwargs, eagerly


class _Enclosing(threading.local):
    record: Record | None = None
    """That of the innermost call in pieces."""


enclosing = _Enclosing()


def call_whole(whole: Whole, args: Args, kwargs: Kwargs) -> Any:
    """The result of one graph. Or raises NotWhole, having changed nothing."""
    require_plain_modes(whole.settings)
    return whole.call(args, kwargs)


def as_piece(
    record: Record,
    call: Callable[[Any, Args, Kwargs], Any],
    compilation: Compilation,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """`call(compilation, args, kwargs)`, noted as a part of the call that has this record."""
    if (work := counter.running()) is None:
        result = eagerly(call, (compilation, args, kwargs), {})
    else:
        with work.paused():
            result = eagerly(call, (compilation, args, kwargs), {})
        work.add_compiled(compilation.variants.callers[0].executable.graph)
    record.ran[compilation.variants.callers[0]] = compilation
    return result
