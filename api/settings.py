"""All that the user told `ws.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .autodiff_device import Autodiff
from .ir.options import Options
from .runtime.devices import Device


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked by `ws.compile`, and pickled with its result."""

    device: Device | None
    """None if the place of the tensors is to decide."""
    options: Options
    shard: str | None = None
    autodiff: Autodiff | None = None
    """Set if it was asked for by name. `device` is then the one that it wraps."""
    dynamic: Mapping[Any, Any] | None = None
    names_sizes: bool = True
    """Whether a size that is seen to change becomes a named dimension, where `dynamic` is None."""

    @property
    def is_whole(self) -> bool:
        """Whether a call is one graph or an error. Eager PyTorch cannot run a sharded call."""
        return self.options.whole or self.shard is not None
