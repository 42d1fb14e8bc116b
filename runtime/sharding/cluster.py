"""All devices of one platform, in all processes."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ...ir.errors import WholestepWarning
from ...lowering.xla.placement import MESH_AXIS, partition_spec
from ..devices import not_enabled
from .launch import join_processes
from .peers import Peers


class Cluster:
    def __init__(self, devices: tuple[Any, ...]) -> None:
        ordered = sorted(devices, key=lambda device: (device.process_index, device.id))
        self.size, self.platform = len(ordered), ordered[0].platform
        self.mesh = Mesh(np.array(ordered), (MESH_AXIS,))
        self.replicated = self.split_along(None)
        self.replicate = jax.jit(lambda arrays: arrays, out_shardings=self.replicated)
        is_alone = ordered[0].process_index == ordered[-1].process_index
        own = sum(x.process_index == jax.process_index(x.client) for x in ordered)
        self.is_one_cpu_each = self.platform == "cpu" and own == 1
        """Then XLA computes on the calling thread, unless the user had started JAX."""
        self.peers = None if is_alone else Peers(ordered)

    def split_along(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self.mesh, partition_spec(axis))


_cluster_of = functools.cache(Cluster)


@contextlib.contextmanager
def _synchronous_cpu() -> Iterator[None]:
    """For a job's CPU client. A worker thread would map XLA's scratch memory anew in each call."""
    setting = "jax_cpu_enable_async_dispatch"
    before = jax.config.values[setting]
    jax.config.update(setting, before and not jax.distributed.is_initialized())
    try:
        yield
    finally:
        jax.config.update(setting, before)


@functools.cache
def cluster_for(name: str) -> Cluster:
    join_processes()
    platforms = {"cpu": "cpu", "flex": "cpu", "xla": None}
    platform = platforms.get(name, name.removeprefix("xla:"))
    try:
        with _synchronous_cpu():
            devices = jax.devices(platform)
    except RuntimeError as error:
        raise not_enabled(name, f"JAX could not start its devices: {error}") from error
    if len(devices) == 1:
        warnings.warn(
            f"shard= has found one {devices[0].platform} device, so it splits nothing, and only "
            "adds copies to each step. Start several processes with torchrun, or leave it out.",
            WholestepWarning,
            stacklevel=2,
        )
    return _cluster_of(tuple(devices))
