"""Starts `jax.distributed` from the environment that torchrun gives each process."""

from __future__ import annotations

import datetime
import ipaddress
import os
import socket

import jax
import torch.distributed

from ...ir.errors import DeviceError

HEARTBEAT_SECONDS = 30
_START_SECONDS = 300
_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def join_processes() -> None:
    """Does nothing in a job of one process, or if the user has started `jax.distributed`."""
    if jax.distributed.is_initialized() or os.environ.get("WORLD_SIZE", "").strip() in ("", "1"):
        return
    rank, size = _rank_and_size()
    host = os.environ["MASTER_ADDR"]
    shares_host = os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ
    try:
        # torchrun's own store holds MASTER_PORT, so it tells the others which port JAX has.
        timeout = datetime.timedelta(seconds=_START_SECONDS)
        store, _, _ = next(torch.distributed.rendezvous("env://", timeout=timeout))
        key = f"wholestep/coordinator/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        if rank == 0:
            store.set(key, str(_free_port()))
        port = store.get(key).decode()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        jax.distributed.initialize(
            address,
            size,
            rank,
            local_device_ids=[int(os.environ["LOCAL_RANK"])] if shares_host else None,
            cluster_detection_method="deactivate",
            initialization_timeout=_START_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=address if _is_loopback(host) else None,
        )
    except (RuntimeError, ValueError, OSError) as error:
        raise DeviceError(
            f"process {rank} of {size} could not join the others through {host}: {error}\n"
            "Every process has to reach its first sharded call, before any other use of JAX. To "
            "use JAX earlier, call jax.distributed.initialize yourself."
        ) from error


def _rank_and_size() -> tuple[int, int]:
    found = {name: os.environ.get(name, "").strip() for name in _VARIABLES}
    rank, size, host, port = found.values()
    if not (host and all(map(str.isdecimal, (rank, size, port))) and int(rank) < int(size)):
        listed = ", ".join(f"{name}={value!r}" for name, value in found.items())
        raise DeviceError(
            f"the environment does not describe a job of several processes: {listed}. Start the "
            "processes with torchrun, set all four as it does, or unset WORLD_SIZE."
        )
    return int(rank), int(size)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _is_loopback(host: str) -> bool:
    """Judges by the text, since many hosts that peers can reach resolve their name to loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
