"""What the generator knows of the GPU that it writes for."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...ir.errors import DeviceError

_KB = 1024
# Shared memory that one block may take. Any other GPU is assumed to have the least of its vendor.
_SHARED_BYTES = {
    "sm_80": 163 * _KB,
    "sm_87": 163 * _KB,
    "sm_90": 227 * _KB,
    "sm_100": 227 * _KB,
    "sm_103": 227 * _KB,
    "gfx950": 160 * _KB,
}
_NAME = re.compile(r"(cuda):(sm_\d{2,3})|(rocm):(gfx[0-9a-f]{3,4})")
OLDEST_NVIDIA = 80


class Target(NamedTuple):
    platform: str
    arch: str

    @staticmethod
    def named(name: str) -> Target:
        match = _NAME.fullmatch(name.strip().lower())
        if match is None:
            raise DeviceError(
                f"{name!r} is not a GPU target. Write one as 'cuda:sm_90' or 'rocm:gfx942'."
            )
        target = Target(*filter(None, match.groups()))
        if target.platform == "cuda" and target.capability < OLDEST_NVIDIA:
            raise DeviceError(
                f"Triton does not support {target.arch}: it needs sm_{OLDEST_NVIDIA} or later. "
                "On this GPU, use device='xla:cuda'."
            )
        return target

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, and 0 for AMD."""
        return int(self.arch[3:]) if self.platform == "cuda" else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def shared_bytes(self) -> int:
        return _SHARED_BYTES.get(self.arch, (99 if self.platform == "cuda" else 64) * _KB)

    def __str__(self) -> str:
        return f"{self.platform}:{self.arch}"
