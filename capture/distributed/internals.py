"""The private names of torch.distributed that capture uses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..tracing.code_kinds import followed

_IS_BUILT = dist.is_available()


def _if_built(name: str) -> tuple[Any, ...]:
    return (getattr(dist, name),) if _IS_BUILT else ()


PROCESS_GROUP, REDUCER, LOGGER = map(_if_built, ("ProcessGroup", "Reducer", "Logger"))
MODULE = (dist,) if _IS_BUILT else ()
BROADCAST_COALESCED = "_broadcast_coalesced"
BEFORE_FORWARD = "_pre_forward"
BEFORE_BACKWARD = "prepare_for_backward"
REBUILD_BUCKETS = "_rebuild_buckets"
MAY_CHECKPOINT = "_is_checkpoint_valid"

IN_PLACE_METHODS = ("allreduce", "allreduce_coalesced", "broadcast", "reduce")
RECEIVING_METHODS = (
    *("allgather", "_allgather_base", "all_gather_single", "allgather_coalesced"),
    *("allgather_into_tensor_coalesced", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "gather", "scatter", "recv"),
)
"""They write their first argument, and do not read it."""
SENDING_METHODS = ("send", "barrier")

FUNCTIONAL_NAMESPACE = "_c10d_functional"
FUNCTIONAL_WAIT, FUNCTIONAL_WRAPPER = "wait_tensor", "_wrap_tensor_autograd"
_STATELESS_HOOKS = ("allreduce_hook", "fp16_compress_hook", "bf16_compress_hook")


def group_methods(owner: type) -> list[str]:
    names = (*IN_PLACE_METHODS, *RECEIVING_METHODS, *SENDING_METHODS)
    return [name for name in names if hasattr(owner, name)]


@followed
def skip_setup(ddp: Any) -> None:
    """The first forward pass looks for optimizers in backward, which would cost a capture."""
    ddp._lazy_init_ran = True


def has_optimizer_in_backward(ddp: Any) -> bool:
    return any(hasattr(x, "_in_backward_optimizers") for x in ddp._module_parameters)


@followed
def unproved_feature(ddp: Any) -> str | None:
    """A setting under which the reducer does more than a graph can account for."""
    for hook, _ in ddp._comm_hooks:
        is_torchs = hook.__module__ == "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
        if not (is_torchs and hook.__name__ in _STATELESS_HOOKS):
            return f"the communication hook {hook.__name__}, which may change what the step reads"
    if ddp._join_config.enable:
        return "join(), under which the ranks agree in Python on who is still training"
    if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
        return "static_graph=True, whose first step has to run in Python. Later ones are whole"
    if getattr(ddp, "batched_grad_copy", False):
        return "batched_grad_copy=True, which holds on to gradients"
    if hasattr(ddp, "buffer_hook") or ddp._delay_all_reduce_params:
        return "a hook on its buffers or a delayed all-reduce"
    return None


def uses_reducer(ddp: Any) -> bool:
    """If not, its Python hooks make functional collectives, which need nothing more."""
    return not ddp._use_python_reducer


def reduced_parameters(ddp: Any) -> list[Tensor] | None:
    """In the order by which the reducer numbers them. None if that cannot be told."""
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    reduced = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
    found = [x for x in ddp._module_parameters if id(x) in reduced]
    return found if len(found) == len(reduced) else None


def bucket_bytes(ddp: Any) -> list[int]:
    """The size at which each bucket is closed. The last one holds for all later buckets."""
    first = dist._DEFAULT_FIRST_BUCKET_BYTES if ddp.bucket_bytes_cap_default else None
    listed = getattr(ddp, "bucket_bytes_cap_list", None)
    return listed or [first or ddp.bucket_bytes_cap, ddp.bucket_bytes_cap]


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulator_of(leaf: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(leaf).node


def has_python_hooks(node: Any) -> bool:
    """A node's hooks cannot be listed, but a new one's handle leads to the table of all."""
    counts = []
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            counts.append(len(handle.hooks_dict_ref()))
    return counts != [1, 1]
