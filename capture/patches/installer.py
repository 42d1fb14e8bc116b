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

from .. import internals
from .kinds import Callee, Kernel
from .table import PATCHES

_ABSENT = object()
_lock = threading.Lock()
_captures = 0
_undo = contextlib.ExitStack()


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


def _set_attributes() -> None:
    for patch in PATCHES:
        if isinstance(patch, Kernel | Callee):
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


@functools.cache
def callees() -> dict[int, Any]:
    """By the id of each function that the tracer is to replace, what it calls instead."""
    patches = (x for x in PATCHES if isinstance(x, Callee))
    built = [patch.build(owner, name) for patch in patches for owner, name in patch.targets()]
    return {id(replacement.args[0]): replacement for replacement in built}


@functools.cache
def attributes() -> frozenset[tuple[Any, str]]:
    """Those that hold a patch while any thread captures."""
    patches = (x for x in PATCHES if not isinstance(x, Kernel | Callee))
    return frozenset(target for patch in patches for target in patch.targets())
