"""Refuses a backward pass that does anything but compute gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...ir.errors import CaptureError, PythonWriteError
from ...ir.temporary import temporarily
from ...ir.value import Value
from ..context import active
from ..frames import user_source
from ..session import Session
from ..tensors.cells import Cell
from ..tracking.trackers import Trackers


@contextlib.contextmanager
def recording_backward(session: Session) -> Iterator[None]:
    """Resumes a suspended capture. After an error, the forward pass is left as it was."""
    recorder, memory, trackers = session.recorder, session.memory, session.trackers
    externals = memory.externals.all
    written, check_count = [x.written for x in externals], len(recorder.checks)
    writes = len(trackers.python.written)
    grads = _gradient_records(trackers)
    journal: dict[Cell, Value] = {}
    try:
        with (
            temporarily(active, "recorder", recorder),
            temporarily(memory, "journal", journal),
            temporarily(recorder, "evaluate", None),  # By then the call cannot start again.
            session.mode,
            session.tracer.following(),
        ):
            yield
        if grads != _gradient_records(trackers) or any(cell.external for cell in journal):
            raise CaptureError(
                "a hook or a custom function writes to a tensor from outside the compiled call, "
                "or to a .grad, during the backward pass. Move it out of the compiled code, or "
                "compile the whole step with its backward() inside.",
                user_source(),
            )
        recorder.require_no_refusal()
        for label, _ in trackers.python.changes_since(writes):
            raise PythonWriteError(
                f"a hook or a custom function changes {label} during the backward pass, which "
                "is compiled and runs no Python. Put the hook on a parameter, an argument or "
                "a result, or keep that layer out of the compiled code.",
                user_source(),
            )
    except Exception:
        recorder.refusal = None
        del recorder.checks[check_count:], externals[len(written) :]
        for external, was_written in zip(externals, written, strict=True):
            external.written = was_written
        for cell, contents in journal.items():
            cell.contents = contents
        raise


def _gradient_records(trackers: Trackers) -> set[int]:
    return {key for key, record in trackers.gradients.records.items() if record.settled}
