"""Applies the table of patches while any thread captures, and undoes it after the last one.

A TorchFunctionMode could not replace the patches: it is switched off inside each call that it sees,
which includes all of `backward()` with its hooks and recomputation.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ...ir.interrupts import Uninterrupted
from ...ir.sizes.expressions import assuming
from .. import internals
from .kinds import Global, Kernel
from .table import PATCHES

_ABSENT = object()
_lock = threading.Lock()
_captures = 0
_undo = contextlib.ExitStack()
_patched_globals: set[tuple[int, bool]] = set()
"""The id of each namespace, and whether a capture with named dimensions has patched it."""


@contextlib.contextmanager
def installed() -> Iterator[None]:
    global _captures
    with _lock:
        if _captures == 0:
            internals.finish_lazy_setup()
            _register_kernels()
            _set_attributes()
        _captures += 1
    try:
        with internals.including_spare_key():
            yield
    finally:
        with _lock:
            _captures -= 1
            if _captures == 0:
                _undo.close()
                _patched_globals.clear()


def _set_attributes() -> None:
    for patch in PATCHES:
        if isinstance(patch, Kernel | Global):
            continue
        for owner, name in patch.targets():
            old = vars(owner).get(name, _ABSENT)
            setattr(owner, name, patch.build(owner, name))
            if old is _ABSENT:
                _undo.callback(delattr, owner, name)
            else:
                _undo.callback(setattr, owner, name, old)


@functools.cache
def _register_kernels() -> tuple[torch.library.Library, ...]:
    """They stay registered for good, under a dispatch key that only a capturing thread turns on."""
    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(torch.library.fallthrough_kernel, internals.SPARE_KEY)
    internals.pass_custom_functions()
    for patch in (x for x in PATCHES if isinstance(x, Kernel)):
        for op in patch.ops:
            aten.impl(op, patch.build(op), internals.SPARE_KEY, with_keyset=True)
    return every_op, aten  # Dropping a Library would unregister its kernels.


def patch_globals(namespace: dict[str, Any]) -> None:
    """Applies the table's `Global` entries to one module that the step runs code from."""
    key = id(namespace), assuming.facts is not None
    if key not in _patched_globals:
        with Uninterrupted(), _lock:
            _patched_globals.add(key)
            for patch in (x for x in PATCHES if isinstance(x, Global)):
                for name, ours in patch.shadows(namespace).items():
                    _undo.callback(_unshadow, namespace, name, ours, namespace.get(name, _ABSENT))
                    namespace[name] = ours


def _unshadow(namespace: dict[str, Any], name: str, ours: Any, old: Any) -> None:
    if namespace.get(name) is ours:  # Otherwise the user's code has assigned to it since.
        namespace[name] = old
        if old is _ABSENT:
            del namespace[name]
