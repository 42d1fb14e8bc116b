"""From generated text to a Python function, with no file on disk."""

from __future__ import annotations

import linecache
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ....lowering.triton.code import Code, definitions

language_lock = threading.RLock()
"""Held while interpreting, which patches `triton.language`, and while compiling, which reads it."""


def define(code: Code, jit: Callable[[Any], Any], language: Any, libdevice: Any) -> Any:
    text, file = definitions([code]), f"<wholestep {code.digest}>"
    # Triton reads a function's source through `inspect`, and tracebacks show it the same way.
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    names = {"triton": SimpleNamespace(jit=jit), "tl": language, "libdevice": libdevice}
    names["__name__"] = __name__
    exec(compile(text, file, "exec", dont_inherit=True), names)
    return names[code.name]
