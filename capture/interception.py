"""Patches for what a dispatch mode cannot see: `.grad`, `.item()`, seeding, module attributes.

They are installed only while some thread captures, and on other threads they call the original.
A TorchFunctionMode would not do: it is switched off inside each call that it sees, which includes
all of `backward()` with its hooks and recomputation.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy.random
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..ir.errors import CaptureError, PythonWriteError
from ..ir.interrupts import Uninterrupted
from ..ir.sizes.expressions import assuming
from . import control_flow, internals, number_functions, stock
from .binding.trees import Flattened
from .context import active, suspended
from .dynamic import numbers as size_numbers
from .frames import user_source
from .host import no_value
from .internals import TensorBase
from .numbers import SYMBOLIC
from .tracking import idioms, randomness

if TYPE_CHECKING:
    from .recorder import Recorder

_ABSENT = object()
_lock = threading.Lock()
_captures = 0
_undo = contextlib.ExitStack()
_shadowed: set[tuple[int, bool]] = set()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    global _captures
    with _lock:
        if _captures == 0:
            internals.settle_before_patching()
            for install in (_tensors, _objects, _optimizers, _randomness, _numbers, _stock):
                install()
        _captures += 1
    try:
        yield
    finally:
        with _lock:
            _captures -= 1
            if _captures == 0:
                _undo.close()
                _shadowed.clear()


def record_functions_in(namespace: dict[str, Any]) -> None:
    """Patches, for one module, `max`, `min`, `len`, `next` and what it has imported from `math`."""

    def restore(name: str, ours: Any, old: Any) -> None:
        if namespace.get(name) is ours:
            namespace[name] = old
            if old is _ABSENT:
                del namespace[name]

    is_dynamic = assuming.facts is not None
    if (id(namespace), is_dynamic) not in _shadowed:
        with Uninterrupted(), _lock:
            _shadowed.add((id(namespace), is_dynamic))
            replacements = number_functions.replacements(namespace)
            if "next" not in namespace:
                replacements["next"] = _gated(next, _next_item)
            if is_dynamic and "len" not in namespace:
                replacements["len"] = size_numbers.length
            for name, ours in replacements.items():
                _undo.callback(restore, name, ours, namespace.get(name, _ABSENT))
                namespace[name] = ours


def _next_item(recorder: Recorder, original: Any, iterator: Any, *default: Any) -> Any:
    if id(iterator) not in recorder.objects.seen:
        return original(iterator, *default)
    with suspended():
        item = original(iterator, *default)
        is_data = Flattened((item,), {}).tensors or isinstance(item, numpy.ndarray)
    if is_data:
        raise PythonWriteError(
            "the step takes its data from an iterator, and every call would use this one item. "
            "Call next() outside the step, and pass the batch in.",
            user_source(),
        )
    return item


def _replace(owner: Any, name: str, new: Any) -> None:
    old = vars(owner).get(name, _ABSENT)
    setattr(owner, name, new)
    if old is _ABSENT:
        _undo.callback(delattr, owner, name)
    else:
        _undo.callback(setattr, owner, name, old)


def _gated(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    """On a capturing thread, calls `handler(recorder, original, ...)` in place of `original`."""

    @functools.wraps(original)
    def gated(*args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        if recorder is None:
            return original(*args, **kwargs)
        return handler(recorder, original, *args, **kwargs)

    return gated


def _patch(owner: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def install(handler: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            _replace(owner, name, _gated(getattr(owner, name), handler))
        return handler

    return install


def _tensors() -> None:
    @_patch(Tensor, "item")
    def item(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
        if internals.is_transformed(tensor):
            return original(tensor)
        return recorder.item(tensor).for_user()

    @_patch(Tensor, "__bool__", "__float__", "__int__", "__complex__", "__index__")
    def convert(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
        if internals.is_transformed(tensor):
            return original(tensor)
        return getattr(recorder.item(tensor).concrete(), original.__name__)()

    @_patch(Tensor, "tolist")
    def tolist(recorder: Recorder, _: Any, tensor: Tensor) -> Any:
        return recorder.host.decide(recorder.read(tensor), recorder.id_of(tensor)).tolist()

    @_patch(Tensor, "numpy", "__dlpack__", "__reduce_ex__")
    def move_out(recorder: Recorder, _: Any, tensor: Tensor, *__: Any, **___: Any) -> Any:
        raise no_value(recorder.id_of(tensor))

    def get_grad(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
        is_absent = tensor.is_leaf and not recorder.completed and original(tensor) is None
        if is_absent and (clearing := idioms.clearing_at(sys._getframe(2))):
            recorder.gradients.zero([tensor], set_to_none=clearing == "to_none")
        else:
            recorder.gradients.note_read(tensor)
        return original(tensor)

    def set_grad(recorder: Recorder, original: Any, tensor: Tensor, grad: Any) -> None:
        recorder.gradients.note_assignment(tensor)
        original(tensor, grad)

    def set_flag(
        recorder: Recorder, original: Any, tensor: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        recorder.gradients.note_flag_change(tensor)
        return original(tensor, *args, **kwargs)

    def set_data(recorder: Recorder, _: Any, tensor: Tensor, data: Tensor) -> None:
        recorder.assign_data(tensor, data)

    grad, data, flag = TensorBase.grad, TensorBase.data, TensorBase.requires_grad
    accessors = _gated(grad.__get__, get_grad), _gated(grad.__set__, set_grad)
    _replace(Tensor, "grad", property(*accessors, lambda tensor: setattr(tensor, "grad", None)))
    _replace(Tensor, "data", property(data.__get__, _gated(data.__set__, set_data)))
    _replace(Tensor, "requires_grad", property(flag.__get__, _gated(flag.__set__, set_flag)))
    _patch(Tensor, "requires_grad_")(set_flag)

    @_patch(torch.autograd, internals.RUN_BACKWARD)
    def run_backward(
        recorder: Recorder, original: Any, roots: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _, keeps_graph, *_ = args
        with recorder.gradients.backward(roots, kwargs.get("accumulate_grad", False), keeps_graph):
            return original(roots, *args, **kwargs)


def _objects() -> None:
    def get_attribute(module: nn.Module, name: str) -> Any:
        if (recorder := active.recorder) is not None:
            recorder.objects.note_read(module, name)
        return object.__getattribute__(module, name)

    _replace(nn.Module, "__getattribute__", get_attribute)

    @_patch(nn.Module, "__setattr__")
    def set_attribute(
        recorder: Recorder, original: Any, module: Any, name: str, value: Any
    ) -> None:
        recorder.objects.note_write(module, name)
        original(module, name, value)

    @_patch(nn.UninitializedParameter, "materialize")
    @_patch(nn.UninitializedBuffer, "materialize")
    def materialize(*_: Any, **__: Any) -> None:
        raise CaptureError(
            "a lazy module would create its parameters during capture. "
            "Run one eager forward pass first.",
            user_source(),
        )

    @_patch(nn.Module, "zero_grad")
    def zero_grad(recorder: Recorder, _: Any, module: nn.Module, set_to_none: bool = True) -> None:
        recorder.gradients.zero(module.parameters(), set_to_none)


def _optimizers() -> None:
    def watched(name: str) -> property:
        def get(optimizer: Optimizer) -> Any:
            if name not in vars(optimizer):
                raise AttributeError(name)
            if (recorder := active.recorder) is not None:
                recorder.optimizers.track(optimizer)
            return vars(optimizer)[name]

        return property(get, lambda optimizer, value: vars(optimizer).update({name: value}))

    for name in ("param_groups", "state", internals.OPTIMIZER_HOOKS[0]):
        _replace(Optimizer, name, watched(name))

    @_patch(Optimizer, "__init__")
    def create(
        recorder: Recorder, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        recorder.optimizers.temporary[id(optimizer)] = optimizer
        original(optimizer, *args, **kwargs)

    @_patch(Optimizer, "zero_grad")
    def zero_grad(
        recorder: Recorder, _: Any, optimizer: Optimizer, set_to_none: bool = True
    ) -> None:
        groups = optimizer.param_groups
        recorder.gradients.zero((p for group in groups for p in group["params"]), set_to_none)

    @_patch(LRScheduler, "__setattr__")
    def move_scheduler(
        recorder: Recorder, original: Any, scheduler: Any, name: str, value: Any
    ) -> None:
        optimizer = value if name == "optimizer" else getattr(scheduler, "optimizer", None)
        if optimizer is None or id(optimizer) in recorder.optimizers.temporary:
            original(scheduler, name, value)
            return
        raise PythonWriteError(
            "a learning-rate scheduler is stepped inside the captured code, where it would move "
            "only once. Call scheduler.step() after the compiled step, which reads the new "
            "values on every call.",
            user_source(),
        )


def _randomness() -> None:
    def seed(*_: Any, **__: Any) -> None:
        raise randomness.seeding_error()

    # `torch.manual_seed` seeds the GPUs and then this generator, under whatever name it is called.
    _replace(torch.random, "default_generator", randomness.DefaultGenerator())
    for module in (torch.cuda, torch.cuda.random):
        _patch(module, "manual_seed", "manual_seed_all", "seed", "seed_all")(seed)
        # Checkpointing saves the generator of each device. In a graph, all draws share one seed.
        _patch(module, "get_rng_state")(lambda recorder, *_, **__: recorder.randomness.get_state())
        _patch(module, "set_rng_state")(
            lambda recorder, _, new_state, device=None: recorder.randomness.set_state(new_state)
        )

    @_patch(numpy.random, "default_rng")
    def new_generator(_: Recorder, original: Any, seed: Any = None) -> Any:
        if seed is None:
            raise randomness.python_randomness_error()
        return original(seed)

    def draw(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if active.recorder is not None:
                raise randomness.python_randomness_error()
            randomness.note_draw_elsewhere()
            return original(*args, **kwargs)

        return patched

    for module in (random, numpy.random):
        for name, function in list(vars(module).items()):
            if randomness.is_global_draw(name, function):
                _replace(module, name, draw(function))


def _numbers() -> None:
    for name, function in number_functions.MATH.items():
        _replace(math, name, function)
    for cls in SYMBOLIC:
        _replace(cls, "__init__", size_numbers.adopting(cls.__init__))

    @_patch(torch, "tensor", "as_tensor")
    def from_data(recorder: Recorder, original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
        is_held = isinstance(data, numpy.ndarray) and id(data) in recorder.objects.seen
        if is_held and data.flags.writeable and min(data.strides, default=0) >= 0:
            tensor = torch.from_numpy(data)  # State, which a copy made here would freeze.
            tensor = tensor.clone() if original.__name__ == "tensor" else tensor
        elif not isinstance(data, Tensor) and number_functions.holds_captured(data):
            tensor = number_functions.stacked(data, options.get("dtype"))
        else:
            return original(data, *args, **kwargs)
        tensor = tensor.to(options.get("device"), options.get("dtype"))
        return tensor.requires_grad_() if options.get("requires_grad") else tensor


def _stock() -> None:
    stock.install(_patch)
    owner, name = internals.higher_order_entry()
    if hasattr(owner, name):
        _patch(owner, name)(control_flow.record_higher_order)
