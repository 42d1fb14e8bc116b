"""Every private jax and torch name that this layer uses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import jax
from jaxlib import xla_client

from ....ir.errors import DeviceError
from ....ir.forks import is_forked, on_fork, thread_names
from ....ir.types import Array, TensorType
from ...cores import unpinned

if TYPE_CHECKING:
    from torch import Tensor


@functools.cache
def host_device() -> Any:
    """A CPU client of our own, which leaves the user's JAX uninitialized and unconfigured.

    It runs a program on the calling thread. Handing it to another costs more than a small step.
    """
    with unpinned():
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def _was_forked_from_jax() -> bool:
    """Whether the user's own JAX ran in a parent. XLA's compiler threads serve all its clients."""
    from jax._src import xla_bridge

    # Not `backends_are_initialized`, whose lock a thread of the parent may have held.
    if not (xla_bridge._backends and is_forked()):
        return False
    return not any("XLA" in name for name in thread_names())


def _after_fork() -> None:
    global _has_lost_threads
    _has_lost_threads |= host_device.cache_info().currsize > 0 or _was_forked_from_jax()


_has_lost_threads = _was_forked_from_jax()
on_fork(after_in_child=_after_fork)


def require_threads() -> None:
    if _has_lost_threads:
        raise DeviceError(
            "this program needs XLA, whose threads stayed behind when this process was forked, so "
            "it would wait for ever. Start workers with 'spawn', as in "
            "DataLoader(..., multiprocessing_context='spawn'), or compile with device='tch'."
        )


def sharding_on(device: Any) -> Any:
    newer = getattr(jax.sharding, "make_single_device_sharding", None)
    return (newer or jax.sharding.SingleDeviceSharding)(device)


def put(array: Array, sharding: Any, copy: bool) -> Any:
    """`jax.device_put` without its overhead of 0.1 ms. Without `copy`, aligned memory is shared."""
    kind = jax.core.ShapedArray(array.shape, array.dtype)
    devices = list(sharding.device_set)
    return xla_client.batched_device_put(
        kind, sharding, [array], devices, True, copy, enable_x64=True
    )


def embedding_constants() -> AbstractContextManager[Any]:
    """Keeps JAX from making large constants into hidden arguments, which stored code would lack."""
    from jax._src import config

    if hasattr(config, "embedded_constants_max_bytes"):
        return config.embedded_constants_max_bytes(sys.maxsize)
    return config.use_simplified_jaxpr_constants(False)


def serialized(compiled: Any) -> bytes | None:
    """XLA's own form. JAX's `serialize_executable` wraps that in a pickle, which we never read."""
    executable = compiled.runtime_executable()
    try:
        return executable.client.serialize_executable(executable)
    except jax.errors.JaxRuntimeError as error:
        if "UNIMPLEMENTED" not in str(error):
            raise
        return None  # As for a sort that has run. Saving then compiles the graph again.


def deserialized(
    code: bytes, inputs: Sequence[TensorType], results: Sequence[TensorType], device: Any
) -> Any:
    """A `jax.stages.Compiled`, which is called twice as fast as the bare executable."""
    from jax._src import stages
    from jax._src.interpreters import pxla

    if b"lapack" in code:
        from jaxlib import lapack

        lapack._lapack.initialize()  # Lowering does this. Without it, the call crashes.
    devices, sharding = xla_client.DeviceList((device,)), sharding_on(device)
    given, returned = (
        [jax.core.ShapedArray(x.shape, x.dtype) for x in types] for types in (inputs, results)
    )
    has_flag = "auto_spmd_lowering" in pxla.UnloadedMeshExecutable.__annotations__  # jax 0.10.0
    older: dict[str, Any] = {"auto_spmd_lowering": False} if has_flag else {}
    executable = pxla.UnloadedMeshExecutable(
        xla_executable=device.client.deserialize_executable(code, executable_devices=devices),
        device_list=devices,
        backend=device.client,
        input_avals=given,
        input_shardings=[sharding] * len(given),
        output_avals=returned,
        output_shardings=[sharding] * len(returned),
        committed=True,
        name="stored",
        unordered_effects=[],
        ordered_effects=[],
        keepalive=[],
        host_callbacks=[],
        kept_var_idx=set(range(len(given))),
        mut=None,
        xla_in_layouts=[None] * len(given),
        dispatch_in_layouts=[None] * len(given),
        xla_out_layouts=[None] * len(returned),
        all_args_info=None,
        pgle_profiler=None,
        **older,
    )
    described: Any = tuple(stages.ArgInfo(x, donated=False) for x in given), {}
    return stages.Compiled(executable.load(), [], described, jax.tree.structure([0] * len(results)))


def traced(run: Callable[[], object]) -> list[tuple[str, float]]:
    """Each event's name and start in nanoseconds. Empty while the user's own profile is taken.

    `jax.profiler.trace` would initialize the user's JAX.
    """
    from jaxlib import _profiler  # type: ignore[attr-defined]

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    try:
        session = _profiler.ProfilerSession(options)
        try:
            run()
        finally:
            planes = session.stop_and_get_profile_data().planes
    except jax.errors.JaxRuntimeError:
        return []
    return [(x.name, x.start_ns) for plane in planes for line in plane.lines for x in line.events]


def memory_holders(tensor: Tensor) -> tuple[int, int, int]:
    """Counts of what may keep a pointer into this tensor's memory.

    These are the tensors on its storage, Python's references to the storage, and C++ references to
    the tensor itself, as a DLPack export has. Those of a tensor that requires grad are autograd's.
    """
    import torch

    storage = tensor.untyped_storage()
    in_cpp = 1 if tensor.requires_grad else tensor._use_count()  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), in_cpp


def unowned_alias(tensor: Tensor) -> Tensor:
    """Shows the tensor's memory, but neither keeps it alive nor counts among its holders."""
    import torch

    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), own.device, own.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
