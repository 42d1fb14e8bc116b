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

from ..ir import ops
from ..ir.errors import PythonWriteError
from . import internals, numbers
from .context import active
from .frames import user_source
from .host import no_value
from .internals import TensorBase
from .numbers import number_of
from .tracking import randomness

if TYPE_CHECKING:
    from .recorder import Recorder

_ABSENT = object()
_lock = threading.Lock()
_captures = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def installed() -> Iterator[None]:
    global _captures
    with _lock:
        if _captures == 0:
            for install in (_tensors, _objects, _optimizers, _randomness, _numbers, _libraries):
                install()
        _captures += 1
    try:
        yield
    finally:
        with _lock:
            _captures -= 1
            if _captures == 0:
                _undo.close()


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


def _patch(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    def install(handler: Callable[..., Any]) -> None:
        for name in names:
            _replace(owner, name, _gated(getattr(owner, name), handler))

    return install


def _tensors() -> None:
    @_patch(Tensor, "item")
    def item(recorder: Recorder, _: Any, tensor: Tensor) -> Any:
        return recorder.item(tensor).for_user()

    @_patch(Tensor, "__bool__", "__float__", "__int__", "__complex__", "__index__")
    def convert(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
        return getattr(recorder.item(tensor).concrete(), original.__name__)()

    @_patch(Tensor, "tolist")
    def tolist(recorder: Recorder, _: Any, tensor: Tensor) -> Any:
        return recorder.host.decide(recorder.read(tensor), recorder.id_of(tensor)).tolist()

    @_patch(Tensor, "numpy", "__dlpack__", "__reduce_ex__")
    def move_out(recorder: Recorder, _: Any, tensor: Tensor, *__: Any, **___: Any) -> Any:
        raise no_value(recorder.id_of(tensor))

    def get_grad(recorder: Recorder, original: Any, tensor: Tensor) -> Any:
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
        with recorder.gradients.backward(roots, kwargs.get("accumulate_grad", False)):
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

    @_patch(Optimizer, "zero_grad")
    def zero_grad(
        recorder: Recorder, _: Any, optimizer: Optimizer, set_to_none: bool = True
    ) -> None:
        groups = optimizer.param_groups
        recorder.gradients.zero((p for group in groups for p in group["params"]), set_to_none)

    @_patch(LRScheduler, "__setattr__")
    def move_scheduler(*_: Any) -> None:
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
    _patch(torch.cuda, "manual_seed", "manual_seed_all", "seed", "seed_all")(seed)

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
    def recorded(original: Callable[..., Any], build: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def patched(*args: Any) -> Any:
            number = next(filter(None, map(number_of, args)), None)
            if number is None or len(args) != 1 + (build is ops.power):
                return original(*args)
            first, *others = (numbers.as_number(x, number) or number.wrap(float(x)) for x in args)
            return first.combine(build, *others, to_float=True).symbolic()

        return patched

    for name in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"):
        _replace(math, name, recorded(getattr(math, name), getattr(ops, name)))
    _replace(math, "pow", recorded(math.pow, ops.power))

    @_patch(torch, "tensor", "as_tensor")
    def from_number(recorder: Recorder, original: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if args or number_of(data) is None:
            return original(data, *args, **kwargs)
        return torch.full((), data, **kwargs)


def _libraries() -> None:
    @_patch(torch.compiler, "is_compiling")
    def is_compiling(recorder: Recorder, original: Any) -> bool:
        # Libraries take it to mean "do not branch on data". To torch it means "Dynamo is here".
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return original() if caller.partition(".")[0] == "torch" else True

    # The fused inference path of nn.Transformer builds nested tensors from the mask's contents.
    _patch(torch.backends.mha, "get_fastpath_enabled")(lambda *_: False)
