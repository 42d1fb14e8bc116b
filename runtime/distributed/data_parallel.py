"""Drives the reducer of a DistributedDataParallel, as its forward and backward pass would."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.ops.strided import Geometry
from . import internals


class ReducerStep:
    """The reducer finds gradients in `.grad`, so they are lent to the parameters for a moment."""

    def __init__(
        self, ddp: Any, parameters: Sequence[Tensor], calls: Sequence[str], indices: Sequence[int]
    ) -> None:
        self._ddp, self._parameters, self._calls, self._indices = ddp, parameters, calls, indices
        self._orders = [Geometry.of(x).memory_order() for x in parameters]

    def feed(self, gradients: Sequence[Tensor]) -> None:
        with self._lending():
            self._announce(gradients)

    def finish(self, gradients: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        averages = [self._as_parameter(index, x) for index, x in enumerate(results)]
        pairs = list(zip(self._parameters, averages, strict=True))

        def in_backward(_: Tensor) -> None:
            self._announce(gradients)
            for parameter, average in pairs:
                is_direct = not self._ddp.gradient_as_bucket_view
                parameter.grad = (
                    average if is_direct and average.device == parameter.device else None
                )

        with self._lending():
            # The reducer waits for its buckets in a callback, which only a backward pass can queue.
            anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
            anchor.register_hook(in_backward)
            anchor.backward()
            for parameter, average in pairs:
                if parameter.grad is not average:
                    average.copy_(parameter.grad)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _lending(self) -> Iterator[None]:
        """Hides the user's gradients, which rebuilding the buckets might move."""
        own = [parameter.grad for parameter in self._parameters]
        try:
            for parameter in self._parameters:
                parameter.grad = None
            for name in self._calls:
                self._call(name)
            yield
        finally:
            for parameter, grad in zip(self._parameters, own, strict=True):
                parameter.grad = grad

    def _call(self, name: str) -> None:
        ddp = self._ddp
        if name != "prepare_for_backward":
            return internals.call_on_reducer(ddp, name)
        searches = ddp.find_unused_parameters and not ddp.static_graph
        with torch.enable_grad():  # Capture has seen that every parameter gets a gradient.
            outputs = [x.view_as(x) for x in self._parameters] if searches else []
        return ddp.reducer.prepare_for_backward(outputs)

    def _announce(self, gradients: Sequence[Tensor]) -> None:
        for index, gradient in zip(self._indices, gradients, strict=True):
            parameter = self._parameters[index]
            parameter.grad = self._as_parameter(index, gradient.to(parameter.device).contiguous())
            internals.announce_gradient(self._ddp, index)

    def _as_parameter(self, index: int, dense: Tensor) -> Tensor:
        """A view with the parameter's axes, of a tensor whose axes are in memory order."""
        parameter, order = self._parameters[index], self._orders[index]
        if order is not None:
            dense = dense.permute([order.index(axis) for axis in range(len(order))])
        if dense.stride() != parameter.stride() and Geometry.of(parameter).is_dense():
            return dense.as_strided(parameter.shape, parameter.stride())  # For axes of size 1.
        return dense
