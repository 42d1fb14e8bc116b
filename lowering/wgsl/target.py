"""What the renderer knows of the adapter that it writes for."""

from __future__ import annotations

from typing import NamedTuple

WORKGROUP = 64
"""Threads in each workgroup. WebGPU's default limits allow 256."""


class Target(NamedTuple):
    has_int64: bool
    """If not, a 64-bit integer is a pair of words, on which arithmetic is still exact."""
    has_float64: bool
    """If not, kernels only move float64, and the host computes on it."""
    page_bytes: int
    """The largest buffer that a kernel can bind, and so the largest tensor."""
    deterministic: bool = False
    """Whether a scatter of floats has to combine them in a fixed order."""
