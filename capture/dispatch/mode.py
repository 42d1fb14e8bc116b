"""Records one ATen call. It arrives below autograd, so backward passes arrive the same way."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from ...ir.errors import CaptureError, UnsupportedOpError
from ...ir.ops.strided import Geometry
from .. import internals, schemas
from ..distributed.internals import FUNCTIONAL_NAMESPACE
from ..dtypes import ir_dtype
from ..frames import user_source
from ..internals import Op
from ..rules import table
from ..scalars.sizes import as_sizes
from ..schemas import signature
from ..shapes import meta
from ..shapes.meta import Meta
from ..shapes.named_views import same
from ..tensors.cells import Cell, Place
from ..tensors.memory import TensorMemory
from ..tracing.events import Unobserved
from ..tracking.generators import require_default_generator
from .call import Call
from .collectives import record_functional
from .fallback import record_fallback

aten = torch.ops.aten
# Options that do not change a result's values, and so are not passed to rules.
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_READ_OUT_OF_ORDER = {aten.cat.out, aten.take.out, aten.gather.out, aten.index_select.out}
_CHECK_OVERLAP = {aten.copy_.default, *_READ_OUT_OF_ORDER}


class RecordingMode(internals.DispatchMode):
    def __init__(self, memory: TensorMemory) -> None:
        super().__init__()
        self._memory, self._recorder = memory, memory.recorder
        self._open_prims: set[Op] = set()
        self._views: dict[Cell, list[weakref.ref[Tensor]]] = collections.defaultdict(list)
        """The views that were taken of tensors that require grad."""

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if any(map(internals.is_wrapper, types)) and _only_reads(op, args, kwargs or {}):
            return NotImplemented  # The wrapper's own Python runs, and its ops arrive here.
        with Unobserved():
            self._recorder.begin_op()
            call = Call(self._memory, op, args, kwargs or {})
            if torch.cuda.is_initialized():
                call.require_one_device()
            return self._record(call)

    def _record(self, call: Call) -> Any:
        """Tries each way to give the op a meaning, in the order that `rules/table.py` gives."""
        op, traits = call.op, call.signature
        if op.namespace == FUNCTIONAL_NAMESPACE:
            return record_functional(call)
        if call.kwargs.get("generator") is not None:
            require_default_generator(call.kwargs["generator"])
        if traits.mutates and (op in _CHECK_OVERLAP or torch.Tag.pointwise in op.tags):
            self._refuse_partial_overlap(call)
        if (equivalent := table.equivalent_for(op)) is not None:
            result = self._as_other_ops(call, equivalent)
            if result is not NotImplemented:
                return result
        if op in table.RULES:
            result = self._by_rule(call, table.RULES[op])
            if result is not NotImplemented:
                return result
        if traits.changes_geometry:
            return self._change_geometry(call)
        if internals.is_composite(op):
            return self._as_other_ops(call, op.decompose)
        if traits.is_view:
            return self._view(call)
        if op.namespace == "prims":
            return self._prim(call)
        if traits.mutates and (pure := schemas.functional_form(op)) is not None:
            return self._store_result_of(call, pure)
        if (decomposition := internals.decomposition(op)) is not None:
            result = self._as_other_ops(call, decomposition)
            if result is not NotImplemented:
                return result if traits.mutates else self._unshared(call, result)
        return record_fallback(call)

    def _prim(self, call: Call) -> Any:
        """PyTorch's decompositions end in `prims` ops, each of which names its ATen form."""
        if call.op in self._open_prims:  # The ATen form has no rule, and decomposes to this op.
            return record_fallback(call)
        self._open_prims.add(call.op)
        try:
            return self._as_other_ops(call, call.op.impl_aten)  # type: ignore[attr-defined]
        finally:
            self._open_prims.remove(call.op)

    def _unshared(self, call: Call, result: Any) -> Any:
        """Clones a decomposition's result if it aliases an argument, as the kernel's would not."""
        if isinstance(result, list | tuple):
            return [self._unshared(call, item) for item in result]
        if not isinstance(result, Tensor):
            return result
        place = self._memory.place(result)
        shared = any(self._memory.place(x).cell is place.cell for x in call.tensors())
        if shared or place.view.repeats_elements() or result.is_conj() or result.is_neg():
            return self._record(Call(self._memory, aten.clone.default, (result,), {}))
        return result

    def _refuse_partial_overlap(self, call: Call) -> None:
        """Raises as eager does if an input overlaps the output, so that write order matters."""
        target = next(x for x in call.signature.parameters if x.written)
        written = self._memory.place(call.kwargs[target.name] if target.is_out else call.args[0])
        for other in call.tensors(leaving_out=target.name):
            read = self._memory.place(other)
            comparable = read.cell is written.cell and read.dtype == written.dtype
            refused = read.view.span and read.view == written.view and call.op in _READ_OUT_OF_ORDER
            if comparable and (refused or read.view.partly_overlaps(written.view)):
                raise RuntimeError(
                    "unsupported operation: some elements of the input tensor and the written-to "
                    "tensor refer to a single memory location. Please clone() the tensor before "
                    "performing the operation."
                )

    def _as_other_ops(self, call: Call, function: Any) -> Any:
        with self:
            return function(*call.args, **call.kwargs)

    def _by_rule(self, call: Call, rule: table.Rule) -> Any:
        described = call.infer()
        bound = call.signature.bind(call.args, call.kwargs)
        pairs = zip(call.signature.parameters, bound, strict=True)
        passed = [
            x if parameter.takes_symbolic or self._memory.named_sizes is None else as_sizes(x)
            for parameter, x in pairs
            if parameter.name not in _PLACEMENT
        ]
        build = rule.build_for(call.device)
        result = build(meta.result_types(described), *map(call.for_rule, passed))
        if result is NotImplemented:
            return result
        if isinstance(result, table.WithWrites):
            for position, value in result.writes.items():
                self._memory.write(bound[position], value)
            result = result.result
        if call.signature.parameters and call.signature.parameters[0].written:
            self._memory.write(bound[0], result, repeats_allowed=rule.fills)
            return bound[0]
        if rule.layout is not None:
            described = rule.layout(described, *bound)
        wrapped = call.wrap(result, described, call.device())
        if call.op is aten.clone.default and self._memory.named_sizes is not None:
            self._memory.note_copy(self._memory.place(bound[0]), wrapped.place)
        return wrapped

    def _view(self, call: Call) -> Any:
        base = call.args[0]
        place = self._memory.place(base)
        if call.op is aten.as_strided.default:
            self._memory.note_absolute_view(base)

        def view(described: Meta) -> Tensor:
            moved = Place(place.cell, described.view, ir_dtype(described.dtype), place.device)
            tensor = self._memory.tensor_at(moved)
            if base.requires_grad:
                self._views[place.cell].append(weakref.ref(tensor))
            if described.conj or described.neg:
                internals.set_conj(tensor, described.conj)
                internals.set_neg(tensor, described.neg)
            return tensor

        described = call.infer()
        if torch.is_inference_mode_enabled() == base.is_inference():
            return view(described) if isinstance(described, Meta) else list(map(view, described))
        # A view shares its base's version counter, which an inference tensor does not have.
        with torch.inference_mode(base.is_inference()):
            return view(described) if isinstance(described, Meta) else list(map(view, described))

    def _change_geometry(self, call: Call) -> Tensor:
        tensor = call.args[0]
        if call.op.overloadpacket is aten.set_:
            raise UnsupportedOpError(
                "Tensor.set_ cannot be captured. Use copy_, or assign to .data.", user_source()
            )
        place, view = self._memory.place(tensor), call.infer().view
        views = (reference() for reference in self._views.get(place.cell, ()))
        # Autograd would rebuild such a view by repeating its ops on the changed base.
        has_views = any(x is not None and internals.base_of(x) is tensor for x in views)
        is_view = tensor.requires_grad and internals.is_view(tensor)
        if view != place.view and (has_views or is_view):
            raise CaptureError(
                "the step changes the shape or strides of a tensor that requires grad and is or "
                "has a view. Use the form without the trailing underscore, and keep its result.",
                user_source(),
            )
        self._memory.reshape_in_place(tensor, view)
        return tensor

    def _store_result_of(self, call: Call, pure: Op) -> Any:
        outs = [x.name for x in call.signature.parameters if x.is_out]
        kwargs = {name: x for name, x in call.kwargs.items() if name not in outs}
        targets = [call.kwargs[name] for name in outs] or [call.args[0]]
        later = [x.name for x in signature(pure).parameters[len(call.args) :]]
        if not outs:
            call.infer()  # Only the in-place form knows which casts and shapes it refuses.
        elif "dtype" not in kwargs and "dtype" in later:
            kwargs["dtype"] = targets[0].dtype
        result = self._record(Call(self._memory, pure, call.args, kwargs))
        for target, value in zip(targets, result if len(outs) > 1 else [result], strict=True):
            if outs and value.dtype != target.dtype and not _casts_into_out(call.op):
                raise UnsupportedOpError(
                    f"{call.op} gives {value.dtype}, and its out= tensor is {target.dtype}. "
                    "Give one of the same dtype, or copy_ the result into it.",
                    user_source(),
                )
            if not torch.can_cast(value.dtype, target.dtype):
                raise RuntimeError(
                    f"result type {value.dtype} can't be cast to the desired output type "
                    f"{target.dtype}"
                )
            shape = self._memory.place(value).view.shape
            held = self._memory.place(target).view.shape
            if held != shape and (len(held) != len(shape) or not all(map(same, held, shape))):
                self._memory.reshape_in_place(target, Geometry.contiguous(shape))
            self._memory.write(target, self._memory.read(value))
        return targets if len(outs) > 1 else targets[0]


def _only_reads(op: Op, args: Any, kwargs: Any) -> bool:
    """Whether no wrapper is written or gets a gradient, as a quantized weight never does."""
    wrappers = (x for x in internals.tree_leaves((args, kwargs)) if internals.is_wrapper(type(x)))
    return not signature(op).mutates and not any(x.requires_grad for x in wrappers)


def _casts_into_out(op: Op) -> bool:
    """Whether eager casts the result to `out`'s dtype. Other ops refuse it or compute in it."""
    return torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.cat, aten.stack)
