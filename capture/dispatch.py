"""Records one ATen call. It arrives below autograd, so backward passes arrive the same way."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.errors import CaptureError, DataDependentShapeError, UnsupportedOpError
from ..ir.sizes import example_of
from . import internals, meta, schemas
from .dtypes import ir_dtype
from .dynamic.numbers import size_of
from .dynamic.views import same
from .foreign import record_foreign
from .frames import user_source
from .geometry import Geometry
from .internals import Op
from .memory import Cell, Place
from .meta import Argument, Meta
from .numbers import SYMBOLIC, for_shape
from .rules import table
from .schemas import signature
from .tensor import CapturedTensor

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
_META, _HOST = torch.device("meta"), torch.device("cpu")
# Options that do not change a result's values, and so are not passed to rules.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_READ_OUT_OF_ORDER = {aten.cat.out, aten.take.out, aten.gather.out, aten.index_select.out}
_CHECK_OVERLAP = {aten.copy_.default, *_READ_OUT_OF_ORDER}


class RecordingMode(internals.DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.open_prims: set[Op] = set()
        self.views: dict[Cell, list[weakref.ref[Tensor]]] = collections.defaultdict(list)

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        self.recorder.begin_op()
        return Call(self.recorder, op, args, kwargs or {}).record()


class Call:
    def __init__(self, recorder: Recorder, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        self.recorder, self.op, self.signature = recorder, op, signature(op)
        parameters = self.signature.parameters
        self.args = tuple(map(_settled, args, parameters))
        self.kwargs = {x.name: _settled(kwargs[x.name], x) for x in parameters if x.name in kwargs}

    def record(self) -> Any:
        op, traits = self.op, self.signature
        if self.kwargs.get("generator") is not None:
            self.recorder.randomness.require_default(self.kwargs["generator"])
        if traits.mutates and (op in _CHECK_OVERLAP or torch.Tag.pointwise in op.tags):
            self._refuse_partial_overlap()
        if (equivalent := table.equivalent_for(op)) is not None:
            result = self._as_other_ops(equivalent)
            if result is not NotImplemented:
                return result
        if op in table.RULES:
            result = self._by_rule(table.RULES[op])
            if result is not NotImplemented:
                return result
        if traits.changes_geometry:
            return self._change_geometry()
        if internals.is_composite(op):
            return self._as_other_ops(op.decompose)
        if traits.is_view:
            return self._view()
        if op.namespace == "prims":
            return self._prim()
        if traits.mutates and (pure := schemas.functional_form(op)) is not None:
            return self._store_result_of(pure)
        if (decomposition := internals.decomposition(op)) is not None:
            result = self._as_other_ops(decomposition)
            if result is not NotImplemented:
                return result if traits.mutates else self._unshared(result)
        return record_foreign(self)

    def _prim(self) -> Any:
        """PyTorch's decompositions end in `prims` ops, each of which names its ATen form."""
        open_prims = self.recorder.mode.open_prims
        if self.op in open_prims:  # That form has no rule, and has decomposed to this op again.
            return record_foreign(self)
        open_prims.add(self.op)
        try:
            return self._as_other_ops(self.op.impl_aten)  # type: ignore[attr-defined]
        finally:
            open_prims.remove(self.op)

    def _unshared(self, result: Any) -> Any:
        """A kernel returns new memory, where its decomposition may hand back an argument."""
        if isinstance(result, list | tuple):
            return [self._unshared(item) for item in result]
        if not isinstance(result, Tensor):
            return result
        place = self.recorder.place(result)
        shared = any(self.recorder.place(x).cell is place.cell for x in self._tensors())
        if shared or place.view.repeats_elements() or result.is_conj() or result.is_neg():
            return Call(self.recorder, aten.clone.default, (result,), {}).record()
        return result

    def _tensors(self, leaving_out: str = "") -> list[Tensor]:
        given = (*self.args, *(x for name, x in self.kwargs.items() if name != leaving_out))
        flat = (y for x in given for y in (x if isinstance(x, list | tuple) else [x]))
        return [x for x in flat if isinstance(x, Tensor)]

    def _refuse_partial_overlap(self) -> None:
        """As eager does, for the ops whose result would depend on the order of their writes."""
        target = next(x for x in self.signature.parameters if x.written)
        written = self.recorder.place(self.kwargs[target.name] if target.is_out else self.args[0])
        for other in self._tensors(leaving_out=target.name):
            read = self.recorder.place(other)
            comparable = read.cell is written.cell and read.dtype == written.dtype
            refused = read.view.span and read.view == written.view and self.op in _READ_OUT_OF_ORDER
            if comparable and (refused or read.view.partly_overlaps(written.view)):
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to "
                    "tensor refer to a single memory location. Please clone() the tensor before "
                    "performing the operation."
                )

    def _as_other_ops(self, function: Any) -> Any:
        with self.recorder.mode:
            return function(*self.args, **self.kwargs)

    def _freeze(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            view = self.recorder.place(value).view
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
        infer = meta.infer if self.recorder.named is None else self.recorder.named.infer
        try:
            return infer(self.op, args, tuple(kwargs.items()), torch.get_default_dtype())
        except (NotImplementedError, RuntimeError) as error:
            if torch.Tag.dynamic_output_shape in self.op.tags:
                raise data_dependent_shape(str(self.op)) from error
            if isinstance(error, NotImplementedError) and "eta" in str(error):
                raise UnsupportedOpError(
                    f"{self.op} cannot be captured: PyTorch cannot tell the shape of its result "
                    "without running it. For a custom op, add torch.library.register_fake.",
                    user_source(),
                ) from error
            raise

    def device(self) -> torch.device:
        if self.kwargs.get("device") is not None:
            return self.kwargs["device"]
        return next((x.device for x in self._tensors() if not x.is_cpu), _HOST)

    def for_rule(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.recorder.read(value)
        if isinstance(value, list | tuple):
            return [self.for_rule(item) for item in value]
        if isinstance(value, torch.dtype):
            return ir_dtype(value)
        return self.recorder.own_number(value) if isinstance(value, SYMBOLIC) else value

    def _by_rule(self, rule: table.Rule) -> Any:
        described = self.infer()
        bound = self.signature.bind(self.args, self.kwargs)
        pairs = zip(self.signature.parameters, bound, strict=True)
        passed = [
            x if parameter.takes_symbolic or self.recorder.named is None else _as_sizes(x)
            for parameter, x in pairs
            if parameter.name not in _PLACEMENT
        ]
        result = rule.build(meta.result_types(described), *map(self.for_rule, passed))
        if result is NotImplemented:
            return result
        if isinstance(result, table.WithWrites):
            for position, value in result.writes.items():
                self.recorder.write(bound[position], value)
            result = result.result
        if self.signature.parameters and self.signature.parameters[0].written:
            self.recorder.write(bound[0], result, repeats_allowed=rule.fills)
            return bound[0]
        if rule.layout is not None:
            described = rule.layout(described, *bound)
        wrapped = self.wrap(result, described, self.device())
        if self.op is aten.clone.default and self.recorder.named is not None:
            self.recorder.named.note_copy(self.recorder.place(bound[0]), wrapped.place)
        return wrapped

    def wrap(self, result: Any, described: Any, device: torch.device) -> Any:
        if isinstance(described, list):
            pairs = zip(result, described, strict=True)
            return [self.wrap(value, item, device) for value, item in pairs]
        if described is None or result is None:
            return None
        value = ops.broadcast(ops.cast(result, ir_dtype(described.dtype)), described.view.shape)
        return self.recorder.new_tensor(value, described.view._replace(offset=0), device)

    def _view(self) -> Any:
        base = self.args[0]
        place = self.recorder.place(base)
        if self.op is aten.as_strided.default:
            self.recorder.note_absolute_view(place)

        def view(described: Meta) -> Tensor:
            moved = Place(place.cell, described.view, ir_dtype(described.dtype), place.device)
            tensor = CapturedTensor.at(moved, self.recorder)
            if base.requires_grad:
                self.recorder.mode.views[place.cell].append(weakref.ref(tensor))
            if described.conj or described.neg:
                internals.set_conj(tensor, described.conj)
                internals.set_neg(tensor, described.neg)
            return tensor

        described = self.infer()
        if torch.is_inference_mode_enabled() == base.is_inference():
            return view(described) if isinstance(described, Meta) else list(map(view, described))
        # A view shares its base's version counter, which an inference tensor does not have.
        with torch.inference_mode(base.is_inference()):
            return view(described) if isinstance(described, Meta) else list(map(view, described))

    def _change_geometry(self) -> Tensor:
        tensor = self.args[0]
        if self.op.overloadpacket is aten.set_:
            raise UnsupportedOpError(
                "Tensor.set_ cannot be captured. Use copy_, or assign to .data.", user_source()
            )
        place, view = self.recorder.place(tensor), self.infer().view
        views = (reference() for reference in self.recorder.mode.views.get(place.cell, ()))
        # Autograd would rebuild such a view by repeating its ops on the changed base.
        has_views = any(x is not None and internals.base_of(x) is tensor for x in views)
        is_view = tensor.requires_grad and internals.is_view(tensor)
        if view != place.view and (has_views or is_view):
            raise CaptureError(
                "the step changes the shape or strides of a tensor that requires grad and is or "
                "has a view. Use the form without the trailing underscore, and keep its result.",
                user_source(),
            )
        self.recorder.reshape_in_place(tensor, view)
        return tensor

    def _store_result_of(self, pure: Op) -> Any:
        outs = [x.name for x in self.signature.parameters if x.is_out]
        kwargs = {name: x for name, x in self.kwargs.items() if name not in outs}
        targets = [self.kwargs[name] for name in outs] or [self.args[0]]
        later = [x.name for x in signature(pure).parameters[len(self.args) :]]
        if not outs:
            self.infer()  # Only the in-place form knows which casts and shapes it refuses.
        elif "dtype" not in kwargs and "dtype" in later:
            kwargs["dtype"] = targets[0].dtype
        result = Call(self.recorder, pure, self.args, kwargs).record()
        for target, value in zip(targets, result if len(outs) > 1 else [result], strict=True):
            if outs and value.dtype != target.dtype and not _casts_into_out(self.op):
                raise UnsupportedOpError(
                    f"{self.op} gives {value.dtype}, and its out= tensor is {target.dtype}. "
                    "Give one of the same dtype, or copy_ the result into it.",
                    user_source(),
                )
            if not torch.can_cast(value.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {value.dtype} can't be cast to the desired output type "
                    f"{target.dtype}"
                )
            shape = self.recorder.place(value).view.shape
            held = self.recorder.place(target).view.shape
            if held != shape and (len(held) != len(shape) or not all(map(same, held, shape))):
                self.recorder.reshape_in_place(target, Geometry.contiguous(shape))
            self.recorder.write(target, self.recorder.read(value))
        return targets if len(outs) > 1 else targets[0]


def _casts_into_out(op: Op) -> bool:
    """Most other kernels refuse an `out` of another dtype, and some compute in that dtype."""
    return torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.cat, aten.stack)


def _settled(value: Any, parameter: schemas.Parameter) -> Any:
    """A symbolic number can be data, but not a size or an axis."""
    if parameter.takes_symbolic:
        return value
    if isinstance(value, list):
        return [_settled(item, parameter) for item in value]
    return for_shape(value)


def _as_sizes(value: Any) -> Any:
    """A rule gets a named size as it gets any other: as what goes into a shape."""
    if isinstance(value, list):
        return list(map(_as_sizes, value))
    return value if (size := size_of(value)) is None else size


def data_dependent_shape(what: str) -> DataDependentShapeError:
    return DataDependentShapeError(
        f"the shape that {what} returns depends on tensor data, and a graph's shapes are fixed. "
        "Keep the full shape and mask it, as in torch.where(mask, x, 0).sum() for x[mask].sum(), "
        "or do the selection before the step.",
        user_source(),
    )
