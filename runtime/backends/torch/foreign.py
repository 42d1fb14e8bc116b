"""Calls the PyTorch kernel that a `foreign` node names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....ir.errors import UnsupportedOpError
from ....ir.ops import ForeignCall, OperandRef, is_collective
from ....ir.types import TensorType
from ....ir.value import Value
from ...arrays import torch_dtype
from ...distributed.collectives import Collective


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Turns autograd and autocast off, since the graph already holds what they would add."""
    enabled = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    try:
        for kind in enabled:
            torch.set_autocast_enabled(kind, False)
        with torch.no_grad():
            yield
    finally:
        for kind in enabled:
            torch.set_autocast_enabled(kind, True)


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def foreign_kernel(node: Value) -> Callable[..., list[Tensor]]:
    return Collective(node) if is_collective(node) else _ForeignKernel(node)


class _ForeignKernel:
    """From a node's operands to its results, which share no memory with them."""

    def __init__(self, node: Value) -> None:
        self._node = node
        self._target: str = node.attrs["target"]
        self._call: ForeignCall = node.attrs["call"]
        self._op: Any = functools.reduce(getattr, self._target.split("."), torch.ops)

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        *given, enabled = operands
        call, types = self._call, self._node.parts
        if not enabled:
            return list(map(_zeros, types))
        tensors = [copy_of(x) if i in call.written else x.contiguous() for i, x in enumerate(given)]
        args = _filled(call.args, tensors)
        kwargs = {name: _filled(x, tensors) for name, x in call.kwargs}
        try:
            with _seeded(None if call.seed is None else int(tensors[call.seed])):
                leaves = _leaves(self._op(*args, **kwargs))
        except Exception as error:
            if self._node.source is not None:
                error.add_note(f"It was raised by {self._target},\n{self._node.source.quote()}")
            raise
        if call.returned and len(leaves) <= call.returned[-1]:
            raise self._misdescribed(f"{len(leaves)} results", f"{call.returned[-1] + 1}")
        found = [*(leaves[i] for i in call.returned), *(tensors[i] for i in call.written)]
        memory = {x.untyped_storage().data_ptr() for x in given}
        results = map(self._conformed, found, types)
        return [
            *(copy_of(x) if x.untyped_storage().data_ptr() in memory else x for x in results),
            enabled.clone(),
        ]

    def _conformed(self, result: Tensor | None, type: TensorType) -> Tensor:
        if result is None and self._target.startswith("aten."):
            return _zeros(type)  # A gradient that was not asked for.
        wanted = torch_dtype(type.dtype), type.shape
        found = None if result is None else (result.dtype, tuple(result.shape))
        if result is None or found != wanted:
            raise self._misdescribed(str(found), str(wanted))
        return result.resolve_conj().resolve_neg()

    def _misdescribed(self, found: str, wanted: str) -> UnsupportedOpError:
        return UnsupportedOpError(
            f"{self._target} returned {found} where its fake kernel promised {wanted}. "
            "Correct its register_fake function, or run the op outside the step.",
            self._node.source,
        )


def _zeros(type: TensorType) -> Tensor:
    return torch.zeros(type.shape, dtype=torch_dtype(type.dtype), device="cpu")


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(template, OperandRef):
        tensor = tensors[template.index]
        if template.as_number:
            return tensor.item()
        return tensor if template.axes is None else tensor.permute(template.axes)
    return [_filled(x, tensors) for x in template] if isinstance(template, tuple) else template


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for item in result for leaf in _leaves(item)]
    return [result]


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    generator = torch.default_generator
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
