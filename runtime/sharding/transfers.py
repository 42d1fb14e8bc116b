"""Moves arrays between host memory and the devices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...ir.types import Array
from .cluster import Cluster
from .layout import Layout

# What one all-gather may put on a device, unless a single tensor is larger.
_GATHERED_BYTES = 16 << 20


def scatter(contents: Array, layout: Layout, cluster: Cluster, lasting: bool) -> Any:
    """Gives each of this process's devices its piece. Unless `lasting`, it may share memory."""
    sharding = cluster.split_along(layout.axis)
    shape = sharding.shard_shape(layout.stored)

    def piece(index: Any) -> Array:
        found = _part(contents, index)
        if found.shape == shape and not lasting:
            return found
        padded = np.zeros(shape, contents.dtype)
        _part(padded, map(slice, found.shape))[...] = found
        return padded

    return jax.make_array_from_callback(layout.stored, sharding, piece, contents.dtype)


def gather(arrays: Sequence[Any], targets: Sequence[Array], cluster: Cluster) -> None:
    """Fills each target with the whole of its array, less any padding."""
    remote = []
    for array, target in zip(arrays, targets, strict=True):
        if _is_plain_memory(array, cluster):
            target[...] = _part(np.asarray(array), map(slice, target.shape))
        elif array.is_fully_addressable or array.is_fully_replicated:
            _copy_pieces(array, target)
        else:
            remote.append((array, target))
    for group in _groups(remote):
        wholes = cluster.replicate([array for array, _ in group])
        for whole, (_, target) in zip(wholes, group, strict=True):
            _copy_pieces(whole, target)


def _is_plain_memory(array: Any, cluster: Cluster) -> bool:
    """Whether NumPy can view it directly, which is quicker than asking for its shards."""
    return cluster.is_one_cpu_each and array.is_fully_replicated


def fresh_handle(array: Any, cluster: Cluster) -> Any:
    """The same array without its cached shards, which `jax.live_arrays` would count twice."""
    if _is_plain_memory(array, cluster):
        return array
    pieces = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, pieces)


def _copy_pieces(array: Any, target: Array) -> None:
    if array.is_fully_replicated:
        pieces = [((), array.addressable_data(0))]
    else:
        pieces = [(shard.index, shard.data) for shard in array.addressable_shards]
    for index, piece in pieces:
        place = _part(target, index)
        place[...] = _part(np.asarray(piece), map(slice, place.shape))


def _part(array: Array, slices: Iterable[slice]) -> Array:
    """A view, also of an array with no axes."""
    index: Any = (*slices, ...)
    return array[index]


def _groups(pairs: Sequence[tuple[Any, Array]]) -> Iterator[list[tuple[Any, Array]]]:
    group: list[tuple[Any, Array]] = []
    nbytes = 0
    for array, target in pairs:
        if group and nbytes + target.nbytes > _GATHERED_BYTES:
            yield group
            group, nbytes = [], 0
        group.append((array, target))
        nbytes += target.nbytes
    if group:
        yield group
