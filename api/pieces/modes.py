"""The modes of torch that have to see each op, which compiled code would hide from them."""

from __future__ import annotations

import torch

from ..capture.autodiff.captured import no_gradient_error
from ..capture.frames import user_source
from ..capture.internals import is_transforming
from ..capture.work.internals import innermost_mode, mode_count
from ..ir.errors import CaptureError, WholestepError
from ..settings import Settings
from ..splits import NeedsEager, Split
from . import internals


def transform_error() -> WholestepError:
    return no_gradient_error(
        "a compiled call is made under a torch.func transform or in forward mode, which cannot see "
        "into it. Put the transform inside: ws.compile(torch.func.grad(f))."
    )


def require_plain_modes(settings: Settings) -> None:
    if (error := _mode_error()) is not None:
        raise error if settings.is_whole else NeedsEager(Split.of(error))


def _mode_error() -> WholestepError | None:
    """Why no compiled code can run now, if that is so."""
    if is_transforming():
        return transform_error()
    if mode_count():
        name = type(innermost_mode()).__name__
    elif internals.any_function_mode() and (modes := internals.function_modes()):
        name = type(modes[-1]).__name__
    elif torch.is_anomaly_enabled():
        name = "anomaly detection"
    elif internals.is_jit_tracing():
        name = "torch.jit.trace"
    else:
        return None
    return CaptureError(
        f"the call is made under {name}, which has to see each op. Make it outside that mode.",
        user_source(),
    )
