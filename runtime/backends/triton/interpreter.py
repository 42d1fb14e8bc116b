"""Runs generated kernels in Triton's interpreter, with what it lacks filled in.

It has no `libdevice`, truncates to bfloat16 and cannot multiply it, and reduces one element at a
time. It also follows any pointer, so here each access is checked against the launch's buffers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl

from ....ir.errors import InvalidGraphError
from ....ir.types import BFLOAT16, Array
from ....lowering.triton.code import Code
from ....lowering.triton.scalars import LIBDEVICE
from ....lowering.triton.target import Target
from . import internals
from .internals import Handle, block, builder
from .loading import define, language_lock
from .machine import Machine, Span

_Builder: Any = type(builder)
_CACHED_KERNELS = 4096


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def _numbers(handle: Any) -> Array:
    """The interpreter keeps a bfloat16 as its bits."""
    is_bits = handle.dtype.scalar == tl.bfloat16
    return handle.data.view(BFLOAT16).astype(np.float32) if is_bits else handle.data


def _cast(source: Any, type: Any, *_: Any) -> Any:
    if type.scalar == tl.bfloat16:
        return Handle(_numbers(source).astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    return Handle(_numbers(source).astype(internals.numpy_type(type)), type.scalar)


def _binary(a: Any, b: Any, op: Callable[..., Array]) -> Any:
    result = op(a.data, b.data)
    if result.dtype == np.bool_:  # The original would label it with its operands' type.
        return Handle(result, tl.int1)
    return Handle(result.astype(a.data.dtype, copy=False), a.dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    product = np.matmul(_numbers(a), _numbers(b), dtype=total.data.dtype)
    return Handle(product + total.data, total.dtype.scalar)


def _library_function(name: str) -> Callable[..., Any]:
    function = getattr(torch, {"rint": "round"}.get(name, name))

    def call(*operands: Any) -> Any:
        result = function(*(torch.from_numpy(np.array(x.handle.data)) for x in operands)).numpy()
        return block(result, operands[0].dtype, np.broadcast_shapes(*map(_shape, operands)))

    return call


def _combined(combine: Callable[..., Any], dtype: Any, a: Array, b: Array) -> Array:
    return combine(block(a, dtype, a.shape), block(b, dtype, b.shape)).handle.data


def _reduce(x: Any, axis: int, combine: Callable[..., Any]) -> Any:
    """As a tree, which is how a GPU does it."""
    data = np.moveaxis(x.handle.data, axis, 0)
    while (half := len(data) // 2) > 0:
        data = _combined(combine, x.dtype, data[:half], data[half:])
    return block(data, x.dtype, data.shape[1:])


def _scan(x: Any, axis: int, combine: Callable[..., Any]) -> Any:
    data, gap = np.moveaxis(x.handle.data, axis, 0), 1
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
_functions: dict[str, Callable[..., None]] = {}


def _function(code: Code) -> Callable[..., None]:
    if code.digest not in _functions:
        if len(_functions) >= _CACHED_KERNELS:
            _functions.clear()
        _functions[code.digest] = define(code, lambda function: function, _Language(), _LIBDEVICE)
    return _functions[code.digest]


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

    @contextlib.contextmanager
    def _interpreting(self) -> Iterator[None]:
        overrides = {
            "cast_impl": _cast,
            "create_fp_to_fp": _cast,
            "binary_op": _binary,
            "create_dot": _dot,
            "create_masked_load": functools.partial(self._access, "create_masked_load", 0),
            "create_masked_store": functools.partial(self._access, "create_masked_store", 1),
            "create_atomic_rmw": self._atomic,
        }
        with language_lock, internals.interpreting(overrides), np.errstate(all="ignore"):
            yield

    def launch(
        self, kernel: Code, programs: int, addresses: Sequence[int], spans: Callable[[], list[Span]]
    ) -> None:
        bounds = np.array([(0, 0), *sorted(spans())], np.uint64)
        with self._interpreting():
            function, self._name = _function(kernel), kernel.name
            self._starts, self._ends = bounds[:, 0].copy(), np.maximum.accumulate(bounds[:, 1])
            pointers = list(map(internals.pointer, addresses, kernel.signature.values()))
            builder.set_grid_dim(programs, 1, 1)
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                function(*pointers)

    def check(self, addresses: Array, access: str) -> None:
        """`access` is "load", "store" or "atomic"."""
        buffers = np.searchsorted(self._starts, addresses, "right") - 1
        if (addresses >= self._ends[buffers]).any():
            raise InvalidGraphError(
                f"a {access} in the generated kernel {self._name} is out of bounds. This is a "
                "fault in wholestep; please report it, and use another device meanwhile."
            )

    def _access(self, method: str, mask_position: int, pointers: Any, *rest: Any) -> Any:
        self.check(pointers.data[rest[mask_position].data], method.rpartition("_")[2])
        return getattr(_Builder, method)(builder, pointers, *rest)

    def _atomic(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self.check(pointers.data[mask.data], "atomic")
        return _Builder.create_atomic_rmw(builder, op, pointers, value, mask, *rest)
