"""Joins the parts of a batch that the processes feed, in the order of their ranks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir.errors import DeviceError
from ..arrays import as_array, bytes_of

if TYPE_CHECKING:
    from .peers import Peers


class Joined(NamedTuple):
    whole: Tensor
    own_rows: slice


class _Described(NamedTuple):
    dtype: str
    shape: list[int]
    in_batch: bool
    """Whether its first axis is the batch, as far as the process that holds it can tell."""
    nbytes: int

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


def join_batch(tensors: Sequence[Tensor], peers: Peers) -> dict[int, Joined]:
    """By position, those of a call's tensors whose first axis is the batch in every process."""
    candidates = [x.ndim > 0 and not isinstance(x, torch.nn.Parameter) for x in tensors]
    size = len(tensors[candidates.index(True)]) if any(candidates) else None
    mine = [
        _Described(str(x.dtype), list(x.shape), candidate and len(x) == size, x.nbytes)
        for x, candidate in zip(tensors, candidates, strict=True)
    ]
    batch = [x for x, described in zip(tensors, mine, strict=True) if described.in_batch]
    parts = [bytes_of(np.ascontiguousarray(as_array(x))) for x in batch]
    header = json.dumps(mine).encode()
    message = b"".join([len(header).to_bytes(4), header, *parts])
    described, contents = zip(*map(_parsed, peers.exchange("batch", message)), strict=True)
    _require_alike(described)

    joined = {}
    for position, tensor in enumerate(tensors):
        if all(theirs[position].in_batch for theirs in described):
            sizes = [theirs[position].shape[0] for theirs in described]
            whole = torch.empty((sum(sizes), *tensor.shape[1:]), dtype=tensor.dtype, device="cpu")
            rows = [np.frombuffer(theirs[position], np.uint8) for theirs in contents]
            np.concatenate(rows, out=as_array(whole).reshape(-1).view(np.uint8))
            start = sum(sizes[: peers.rank])
            joined[position] = Joined(whole, slice(start, start + len(tensor)))
    return joined


def _parsed(message: memoryview) -> tuple[list[_Described], dict[int, memoryview]]:
    start = 4 + int.from_bytes(message[:4])
    described = [_Described(*fields) for fields in json.loads(bytes(message[4:start]))]
    contents = {}
    for position, tensor in enumerate(described):
        if tensor.in_batch:
            contents[position] = message[start : start + tensor.nbytes]
            start += tensor.nbytes
    return described, contents


def _require_alike(described: Sequence[list[_Described]]) -> None:
    def alike(a: _Described, b: _Described) -> bool:
        first = int(a.in_batch and b.in_batch)
        return (a.dtype, a.shape[first:]) == (b.dtype, b.shape[first:])

    for rank, theirs in enumerate(described):
        if len(theirs) != len(described[0]) or not all(map(alike, described[0], theirs)):
            ours, others = (", ".join(map(str, x)) or "no tensor" for x in (described[0], theirs))
            raise DeviceError(
                f"the parts of the batch do not fit together: process 0 gives {ours}, and process "
                f"{rank} gives {others}. They may differ only in the batch size, which is the "
                "first axis. Pad the other axes to one length. The call changed no state."
            )
