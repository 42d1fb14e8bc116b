"""Every private torch name that running in pieces uses."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as _module
from torch.optim import Optimizer
from torch.utils import checkpoint as _checkpoint
from torch.utils._device import DeviceContext as _DeviceContext

from ..capture.internals import MODULE_HOOKS, MODULE_TABLES

_C: Any = torch._C
CALL_SLOT = "_compiled_call_impl"
"""If this attribute of a module is not None, calling the module calls it instead."""

_own_hooks = operator.attrgetter(*MODULE_HOOKS)
_global_hooks = [getattr(_module, f"_global{name}") for name in MODULE_HOOKS]
parts_of: Callable[[nn.Module], tuple[dict[str, Any], ...]] = operator.attrgetter(*MODULE_TABLES)
"""Its own parameters, buffers and submodules."""
any_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
is_jit_tracing: Callable[[], bool] = _C._is_tracing


def only_calls_forward(module: nn.Module) -> bool:
    is_overridden = type(module)._call_impl is not nn.Module._call_impl
    return not (is_overridden or any(_own_hooks(module)) or any(_global_hooks))


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module._call_impl(*args, **kwargs)


def function_modes() -> list[Any]:
    """Without the one behind `torch.set_default_device`, which capture allows for."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [mode for mode in modes if not isinstance(mode, _DeviceContext)]


def step_cell(hooked_step: Callable[..., Any]) -> types.CellType | None:
    """Where torch's wrapper, which runs an optimizer's hooks, keeps the step that it calls."""
    if getattr(hooked_step, "__code__", None) is not _HOOKED_STEP:
        return None
    return dict(zip(_HOOKED_STEP.co_freevars, hooked_step.__closure__ or (), strict=True))["func"]


_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps torch.compile from compiling this function as though it were the user's."""
    frames = _C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


def in_custom_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, which turns forward mode off."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def checkpoint_in(frame: types.FrameType) -> Any:
    """The record, with its `recompute_fn`, of a running `checkpoint(use_reentrant=False)`."""
    generator = frame.f_globals is vars(_checkpoint) and frame.f_locals.get("gen")
    return generator and generator.gi_frame.f_locals.get("new_frame")
