"""Runs generated kernels in Triton's interpreter, with what it lacks filled in.

It has no `libdevice`, and reduces one element at a time. It also follows any pointer, so here each
access is checked against the launch's buffers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ....ir.errors import InvalidGraphError
from ....ir.types import Array
from ....lowering.triton.code import Code
from ....lowering.triton.scalars import LIBDEVICE
from ....lowering.triton.target import Target
from . import internals
from .internals import block, contents, define, language_lock
from .machine import Machine, Span

_CACHED_KERNELS = 4096


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def _library_function(name: str) -> Callable[..., Any]:
    function = getattr(torch, {"rint": "round"}.get(name, name))

    def call(*operands: Any) -> Any:
        result = function(*(torch.from_numpy(np.array(contents(x))) for x in operands)).numpy()
        return block(result, operands[0].dtype, np.broadcast_shapes(*map(_shape, operands)))

    return call


def _combined(combine: Callable[..., Any], dtype: Any, a: Array, b: Array) -> Array:
    return contents(combine(block(a, dtype, a.shape), block(b, dtype, b.shape)))


def _reduce(x: Any, axis: int, combine: Callable[..., Any]) -> Any:
    """Reduces as a tree, so that it rounds as a GPU does."""
    data = np.moveaxis(contents(x), axis, 0)
    while (half := len(data) // 2) > 0:
        data = _combined(combine, x.dtype, data[:half], data[half:])
    return block(data, x.dtype, data.shape[1:])


def _scan(x: Any, axis: int, combine: Callable[..., Any]) -> Any:
    data, gap = np.moveaxis(contents(x), axis, 0), 1
    while gap < len(data):
        later = _combined(combine, x.dtype, data, np.roll(data, gap, 0))
        data, gap = np.concatenate([data[:gap], later[gap:]]), gap * 2
    return block(np.moveaxis(data, 0, axis), x.dtype, _shape(x))


class _Language:
    reduce = staticmethod(_reduce)
    associative_scan = staticmethod(_scan)

    def __getattr__(self, name: str) -> Any:
        return getattr(tl, name)


_LIBDEVICE = SimpleNamespace(**{x: _library_function(x) for x in (*LIBDEVICE.values(), "sqrt")})


@functools.lru_cache(_CACHED_KERNELS)
def _function(code: Code) -> Callable[..., None]:
    return define(code, lambda function: function, _Language(), _LIBDEVICE)


class Interpreter(Machine):
    device = torch.device("cpu")
    target = Target("cuda", "sm_90")

    def __init__(self) -> None:
        super().__init__()
        self._name = ""
        self._starts = self._ends = np.empty(0, np.uint64)

    def load(self, codes: Iterable[Code], stored: Any = None) -> dict[str, Any]:
        return {code.digest: code for code in codes}

    def session(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def launch(
        self, kernel: Code, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        bounds = np.array([(0, 0), *sorted(spans())], np.uint64)
        with language_lock, internals.interpreting(self.check), np.errstate(all="ignore"):
            function, self._name = _function(kernel), kernel.name
            self._starts, self._ends = bounds[:, 0].copy(), np.maximum.accumulate(bounds[:, 1])
            pointers = list(map(internals.pointer, addresses, kernel.signature.values()))
            internals.run_programs(functools.partial(function, *pointers), programs)

    def check(self, addresses: Array, access: str) -> None:
        """`access` is "load", "store" or "atomic"."""
        buffers = np.searchsorted(self._starts, addresses, "right") - 1
        if (addresses >= self._ends[buffers]).any():
            raise InvalidGraphError(
                f"a {access} in the generated kernel {self._name} is out of bounds. This is a "
                "fault in wholestep; please report it, and use another device meanwhile."
            )
