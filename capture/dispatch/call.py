"""One ATen call: its arguments as rules see them, and its results as PyTorch sees them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import DataDependentShapeError, UnsupportedOpError
from ...ir.sizes import example_of
from .. import schemas
from ..dtypes import ir_dtype
from ..frames import user_source
from ..internals import Op
from ..scalars.numbers import SYMBOLIC, for_shape, own_number
from ..scalars.sizes import size_of
from ..schemas import signature
from ..shapes import meta
from ..shapes.meta import Argument, Meta
from ..tensors.memory import TensorMemory

_META, _HOST = torch.device("meta"), torch.device("cpu")
_ON_ONE_DEVICE = {
    getattr(torch.ops.aten, name)
    for name in (
        *("mm", "bmm", "addmm", "baddbmm", "convolution", "embedding", "cat", "gather"),
        *("index_select", "scatter", "scatter_add", "nll_loss_forward", "native_layer_norm"),
    )
}


class Call:
    def __init__(self, memory: TensorMemory, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        self.memory, self.op, self.signature = memory, op, signature(op)
        parameters = self.signature.parameters
        self.args = tuple(map(_plain_if_size, args, parameters))
        self.kwargs = {
            x.name: _plain_if_size(kwargs[x.name], x) for x in parameters if x.name in kwargs
        }

    def tensors(self, leaving_out: str = "") -> list[Tensor]:
        given = (*self.args, *(x for name, x in self.kwargs.items() if name != leaving_out))
        flat = (y for x in given for y in (x if isinstance(x, list | tuple) else [x]))
        return [x for x in flat if isinstance(x, Tensor)]

    def _freeze(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            view = self.memory.place(value).view
            return Meta(view, value.dtype, value.is_conj(), value.is_neg())
        if isinstance(value, list | tuple):
            return tuple(map(self._freeze, value))
        if (size := size_of(value)) is not None:
            return Argument(type(example_of(size)), size)
        if isinstance(value, SYMBOLIC):
            value = True if value.node.is_bool() else 1 if value.node.is_int() else 1.0
        elif isinstance(value, torch.device):
            value = _META
        elif isinstance(value, torch.Generator):
            value = None
        return Argument(type(value), value)

    def infer(self) -> Any:
        kwargs = {name: self._freeze(x) for name, x in self.kwargs.items() if name != "pin_memory"}
        if any(x.name == "device" for x in self.signature.parameters[len(self.args) :]):
            kwargs["device"] = Argument(torch.device, _META)
        args = self._freeze(self.args)
        infer = meta.infer if self.memory.named_sizes is None else self.memory.named_sizes.infer
        try:
            return infer(self.op, args, tuple(kwargs.items()), torch.get_default_dtype())
        except (NotImplementedError, RuntimeError) as error:
            if torch.Tag.dynamic_output_shape in self.op.tags:
                raise _data_dependent_shape(str(self.op)) from error
            if isinstance(error, NotImplementedError) and "eta" in str(error):
                raise UnsupportedOpError(
                    f"{self.op} cannot be captured: PyTorch cannot tell the shape of its result "
                    "without running it. For a custom op, add torch.library.register_fake.",
                    user_source(),
                ) from error
            raise

    def device(self) -> torch.device:
        if (device := self.kwargs.get("device")) is not None:
            is_current = device.type == "cuda" and device.index is None
            return torch.device("cuda", torch.cuda.current_device()) if is_current else device
        return next((x.device for x in self.tensors() if not x.is_cpu), _HOST)

    def require_one_device(self) -> None:
        """Raises as eager does. A graph has no devices, so it would compute with them all."""
        if torch.Tag.pointwise in self.op.tags or self.op.overloadpacket in _ON_ONE_DEVICE:
            devices = {x.device for x in self.tensors() if x.ndim or not x.is_cpu}
            if len(devices) > 1:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {' and '.join(sorted(map(str, devices)))}"
                )

    def for_rule(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.memory.read(value)
        if isinstance(value, list | tuple):
            return [self.for_rule(item) for item in value]
        if isinstance(value, torch.dtype):
            return ir_dtype(value)
        return own_number(value, self.memory.recorder) if isinstance(value, SYMBOLIC) else value

    def wrap(self, result: Any, described: Any, device: torch.device) -> Any:
        if isinstance(described, list):
            pairs = zip(result, described, strict=True)
            return [self.wrap(value, item, device) for value, item in pairs]
        if described is None or result is None:
            return None
        value = ops.broadcast(ops.cast(result, ir_dtype(described.dtype)), described.view.shape)
        return self.memory.new_tensor(value, described.view._replace(offset=0), device)


def _plain_if_size(value: Any, parameter: schemas.Parameter) -> Any:
    """Makes a symbolic number plain where the op takes a size or an axis."""
    if parameter.takes_symbolic:
        return value
    if isinstance(value, list):
        return [_plain_if_size(item, parameter) for item in value]
    return for_shape(value)


def _data_dependent_shape(what: str) -> DataDependentShapeError:
    return DataDependentShapeError(
        f"the shape that {what} returns depends on tensor data, and a graph's shapes are fixed. "
        "Keep the full shape and mask it, as in torch.where(mask, x, 0).sum() for x[mask].sum(), "
        "or do the selection before the step.",
        user_source(),
    )
