"""`ws.Autodiff`."""

from __future__ import annotations

from typing import Literal, get_args

from .ir.errors import DeviceError
from .runtime.devices import Device, is_installed, requested_device

Checkpointing = Literal["disabled", "balanced"]


class Autodiff:
    """A device whose compiled calls take part in eager autograd.

    `checkpointing="disabled"` keeps for the backward pass what eager keeps. `"balanced"` keeps
    less, and repeats cheap ops in the backward pass.
    """

    def __init__(
        self, device: str | Device | None = None, checkpointing: Checkpointing = "disabled"
    ) -> None:
        if isinstance(device, Autodiff):
            raise DeviceError(
                "Autodiff should not wrap an autodiff device. Give it the plain device. For a "
                "gradient of a gradient, take the inner one inside the compiled function."
            )
        if not is_installed("torch"):
            raise DeviceError(
                "Requires `autodiff` feature, which is PyTorch's autograd. "
                "Install it with: pip install torch"
            )
        if checkpointing not in get_args(Checkpointing):
            raise DeviceError(f"checkpointing is {checkpointing!r}. Give 'disabled' or 'balanced'.")
        self._device, self._checkpointing = requested_device(device), checkpointing

    @property
    def device(self) -> Device | None:
        """The device that it wraps, or None if the place of the tensors is to decide."""
        return self._device

    @property
    def checkpointing(self) -> Checkpointing:
        return self._checkpointing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Autodiff) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._device, self._checkpointing))

    def __repr__(self) -> str:
        name = None if self._device is None else self._device.name
        return f"Autodiff({name!r}, checkpointing={self._checkpointing!r})"
