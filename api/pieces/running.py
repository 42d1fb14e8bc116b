"""Calls compiled code, on its own or from within a call in pieces."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..capture.work import counter
from ..compilation import Compilation
from ..ir.temporary import temporarily
from ..recomputation import latest
from ..whole import Whole
from .draws import GraphDraws
from .modes import require_plain_modes
from .record import Record
from .routing import Args, Function, Kwargs, eagerly


class _Enclosing(threading.local):
    record: Record | None = None
    """That of the innermost call in pieces."""
    runs_originals = False
    inspect: Callable[[Whole, Args, Kwargs], None] | None = None
    """Is shown each piece just before it runs."""


enclosing = _Enclosing()


def running_originals() -> AbstractContextManager[None]:
    """Meanwhile, on this thread, a compiled function or module runs its original eagerly."""
    return temporarily(enclosing, "runs_originals", True)


def call_whole(whole: Whole, args: Args, kwargs: Kwargs) -> Any:
    """The result of one graph. Or raises NotWhole, having changed nothing."""
    require_plain_modes(whole.settings)
    if enclosing.inspect is not None:
        enclosing.inspect(whole, args, kwargs)
    result = whole.call(args, kwargs)
    if latest.call is not None:
        latest.call.keep(functools.partial(run_original, whole.function), args, kwargs)
    return result


def run_original(function: Function, args: Args, kwargs: Kwargs, draws: bool) -> Any:
    """Runs all of it eagerly. If it `draws`, it gets the numbers that its graph would."""
    with running_originals(), GraphDraws() if draws else contextlib.nullcontext():
        return eagerly(function, args, kwargs)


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
        work.add_compiled(compilation.variants.callers[0].executable.flops)
    record.ran[compilation.variants.callers[0]] = compilation
    return result
