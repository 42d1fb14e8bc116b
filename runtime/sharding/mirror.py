"""The devices' copy of a state tensor.

The torch tensor stays the state: each call ends by writing to it, so whatever reads it needs no
extra call. Its copy stays on the devices, and is sent again only if the tensor has changed. A
digest tells that, since a write through `.data` or NumPy bumps no version counter.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xxhash

from ...ir.types import Array
from ...ir.value import Value
from ..arrays import bytes_of
from .cluster import Cluster
from .layout import Layout


def digest_of(contents: Array) -> bytes:
    return xxhash.xxh3_128_digest(bytes_of(np.ascontiguousarray(contents)))


class Mirror:
    array: Any = None
    digest: bytes | None = None
    """The digest of the contents of `array`, or None while `array` is not to be used."""


# Programs share them, or each capture of a step would keep the whole model on the devices again.
_mirrors: weakref.WeakValueDictionary[Hashable, Mirror] = weakref.WeakValueDictionary()


def mirrors_for(
    state: Mapping[Value, Array], layouts: Mapping[Value, Layout], cluster: Cluster
) -> dict[Value, Mirror]:
    mirrors, taken = {}, set()
    for value, contents in state.items():
        key = contents.ctypes.data, contents.dtype, layouts[value], cluster
        # A buffer that is donated to a call cannot also be another of its inputs.
        mirrors[value] = Mirror() if key in taken else _mirrors.setdefault(key, Mirror())
        taken.add(key)
    return mirrors
