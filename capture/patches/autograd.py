"""Reports to the gradient tracker what a step does with `.grad`, `requires_grad` and `backward`."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..context import StandIn, current
from ..internals import TensorBase
from ..tensors.memory import current_memory
from ..tracing.code_kinds import followed
from ..tracing.events import Unobserved
from ..tracking.gradients import being_captured, get_grad, set_grad
from ..tracking.trackers import current_trackers
from .kinds import while_capturing
from .manual_zero_grad import clearing_at


def grad_property(*_: Any) -> property:
    get, set = (
        while_capturing(_real_grad, _read_grad),
        while_capturing(_set_real_grad, _assign_grad),
    )
    return property(get, set, lambda tensor: setattr(tensor, "grad", None))


def _real_grad(tensor: Tensor) -> Any:
    """What other threads get."""
    grad, record = get_grad(tensor), being_captured.get(id(tensor))
    if record is not None:
        return record.restored
    return get_grad(tensor) if isinstance(grad, StandIn) else grad  # The capture has just ended.


def _set_real_grad(tensor: Tensor, grad: Any) -> None:
    if (record := being_captured.get(id(tensor))) is None:
        set_grad(tensor, grad)
    else:
        record.restored = grad


def _read_grad(_: Any, tensor: Tensor) -> Any:
    gradients = current_trackers().gradients
    is_absent = tensor.is_leaf and not current().completed and get_grad(tensor) is None
    if is_absent and (clearing := clearing_at(sys._getframe(2))):
        gradients.zero([tensor], set_to_none=clearing == "to_none")
    else:
        gradients.note_read(tensor)
    return get_grad(tensor)


def _assign_grad(_: Any, tensor: Tensor, grad: Any) -> None:
    current_trackers().gradients.note_assignment(tensor)
    set_grad(tensor, grad)


def requires_grad_property(*_: Any) -> property:
    flag = TensorBase.requires_grad
    return property(flag.__get__, while_capturing(flag.__set__, set_requires_grad))


def set_requires_grad(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    current_trackers().gradients.note_flag_change(tensor)
    return original(tensor, *args, **kwargs)


def data_property(*_: Any) -> property:
    def assign(_: Any, tensor: Tensor, data: Tensor) -> None:
        current_memory().assign_data(tensor, data)

    return property(TensorBase.data.__get__, while_capturing(TensorBase.data.__set__, assign))


def register_hook(original: Any, tensor: Tensor, hook: Any) -> Any:
    hook = current_trackers().tracer.calls.as_hook(hook)
    with Unobserved():
        handle = original(tensor, hook)
    if not isinstance(tensor, StandIn) and not current_trackers().python.is_for_graph:
        current_trackers().gradients.hooks.append(handle)
    return handle


def make_handle(original: Any, *args: Any, **kwargs: Any) -> None:
    with Unobserved():
        original(*args, **kwargs)


def run_backward(original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
    _, keeps_graph, *_ = args
    accumulates = kwargs.get("accumulate_grad", False)
    trackers = current_trackers()
    with trackers.gradients.backward(roots, accumulates, keeps_graph) as leaves:
        if accumulates and trackers.reducers:
            return trackers.reducers.run_backward(original, (roots, *args), leaves)
        return original(roots, *args, **kwargs)


def zero_module_grads(_: Any, module: nn.Module, set_to_none: bool = True) -> None:
    current_trackers().gradients.zero(_parameters_in(module), set_to_none)


def zero_optimizer_grads(_: Any, optimizer: Optimizer, set_to_none: bool = True) -> None:
    current_trackers().gradients.zero(_parameters_of(optimizer), set_to_none)


@followed
def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


@followed
def _parameters_in(module: nn.Module) -> list[Tensor]:
    return list(module.parameters())
