"""The private names of torch.distributed that a call uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_REBUILD_BUCKETS = "_rebuild_buckets"


def broadcast_coalesced(group: Any, tensors: Sequence[Tensor], limit: int, source: int) -> None:
    dist._broadcast_coalesced(group, list(tensors), limit, source)


def wait_for_functional(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def call_on_reducer(ddp: Any, name: str) -> None:
    """For the methods without arguments that DDP's forward pass calls."""
    result = getattr(ddp.reducer if hasattr(ddp.reducer, name) else ddp.logger, name)()
    if name == _REBUILD_BUCKETS and result:
        ddp._has_rebuilt_buckets = True


def announce_gradient(ddp: Any, index: int) -> None:
    """What autograd does once it has accumulated the `.grad` of the parameter with this index."""
    ddp.reducer._autograd_hook(index)
