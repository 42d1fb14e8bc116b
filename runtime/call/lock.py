"""Keeps other threads out of a call."""

from __future__ import annotations

import os
import threading

call_lock = threading.RLock()
"""One for the process: programs share state, scratch memory and threads."""

# The child has none of the threads that may have held it. `logging` does the same for its lock.
os.register_at_fork(after_in_child=call_lock._at_fork_reinit)  # type: ignore[attr-defined]
