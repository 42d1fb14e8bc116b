"""The private torch names that a compiled call's autograd nodes use."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

_C: Any = torch._C
_RUN_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

backward_pass_id: Callable[[], int] = _C._current_graph_task_id
"""-1 outside any backward pass."""
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph


def any_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def requested_inputs() -> Iterator[Any]:
    """The `inputs` of each `autograd.grad` that is running, which the engine tells no node.

    It looks at every thread, since the nodes of a GPU's tensors run on one of their own.
    """
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is _RUN_BACKWARD:
                yield from frame.f_locals["args"][3]
            frame = frame.f_back


def on_new_hook(function: Any, note: Callable[[Any], None]) -> None:
    """Calls `note` with a node of this `autograd.Function` when it, or its result, gets a hook."""

    def noting(register: Callable[..., Any]) -> Callable[..., Any]:
        def noted(node: Any, *args: Any) -> Any:
            note(node)
            return register(node, *args)

        return noted

    nodes = function._backward_cls
    for name in ("_register_hook_dict", "register_prehook", "register_hook"):
        setattr(nodes, name, noting(getattr(nodes, name)))
