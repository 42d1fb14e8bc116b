"""One lock for all calls of the process: programs share state, scratch memory and threads."""

from __future__ import annotations

import os
import threading

call_lock = threading.RLock()

# The child has none of the threads that may have held it. `logging` does the same for its lock.
os.register_at_fork(after_in_child=call_lock._at_fork_reinit)  # type: ignore[attr-defined]
