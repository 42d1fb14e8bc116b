"""Which devices can shard. Importing this loads no framework."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ...ir.errors import DeviceError, WholestepError
from ..backend import Backend
from ..devices import Device

if TYPE_CHECKING:
    from .cluster import Cluster

STRATEGIES = ("data", "fsdp")
_ON_XLA = ("cpu", "flex", "xla", "tpu")


def checked_strategy(shard: object, device: Device | None) -> str | None:
    """The value of `shard=`, refused now if it or the requested device cannot work."""
    if shard is None:
        return None
    if not isinstance(shard, str) or shard not in STRATEGIES:
        raise WholestepError(
            f"shard is {shard!r}. Give 'data' to split the batch, or 'fsdp' to split the "
            "parameters and the optimizer state too."
        )
    if device is not None:
        _require_xla(device)
    return shard


def _require_xla(device: Device) -> None:
    if device.name.partition(":")[0] not in _ON_XLA:
        raise DeviceError(
            f"Distributed operations are not supported for device {device!r}. Leave shard= out, or "
            "keep the model on the host and use one of cpu, flex, xla, xla:cuda and tpu."
        )


class ShardedDevice(Device):
    """All devices of a name's platform, in all processes."""

    def __init__(self, device: Device, strategy: str) -> None:
        _require_xla(device)
        super().__init__(device.name)
        self.strategy = strategy

    @property
    def cluster(self) -> Cluster:
        from .cluster import cluster_for

        return cluster_for(self.name)

    @functools.cached_property
    def backend(self) -> Backend:
        from .backend import ShardedBackend

        return ShardedBackend(self.name, self.cluster, split_state=self.strategy == "fsdp")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedDevice) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def _key(self) -> tuple[str, str]:
        return self.name, self.strategy

    def __reduce__(self) -> Any:
        return ShardedDevice, (Device(self.name), self.strategy)
