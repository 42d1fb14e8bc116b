"""Autotuning: picks the fastest form of each product."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch
import triton

from ....ir.passes.checks import ALL_PASSED
from ....ir.types import INT64
from ....lowering.fusion.kernels import Space
from ....lowering.triton.pipeline import Program
from ....lowering.triton.program import Call, Choice, KernelCall, with_bodies
from ...cache.disk import DiskCache
from .frame import Frame, tables_of
from .host_pack import HostPack

_LARGE = 1 << 15


def time_calls(frame: Frame, calls: Sequence[Call]) -> float:
    """Times the calls on zeros. Any data will do, since kernels clamp computed indices.

    Whole numbers are large instead, so that sizes at run time are the greatest of their range.
    """
    for slot in {place[:2] for call in with_bodies(calls) for place in call.places}:
        if slot[0] is Space.ROW:
            continue
        if slot[0] is Space.STATUS:  # A failed check would cut the kernels short.
            frame.put(slot, frame.empty(slot).fill_(ALL_PASSED))
        elif slot not in frame.tensors:
            is_size = slot[0] is Space.NUMBER and frame.types[slot].dtype == INT64
            frame.put(slot, frame.empty(slot).fill_(_LARGE * is_size))
    HostPack(frame, tables_of(calls)).upload()

    def run() -> None:
        for call in calls:
            frame.issue(call)

    return frame.machine.time(run)


def pick_forms(program: Program, frame: Frame) -> dict[str, str]:
    """The fastest form of each choice, by its key. Each is timed once, and then kept on disk."""
    machine, cache, picks = frame.machine, DiskCache(), {}
    unknown: dict[str, Choice] = {}
    for choice in {x.key: x for x in program.steps if isinstance(x, Choice)}.values():
        versions = machine.identity, triton.__version__, torch.__version__
        described = *versions, choice.key, *choice.forms
        entry = hashlib.sha256(repr(described).encode()).hexdigest()
        if (name := ((cache.limit and cache.get(entry)) or b"").decode()) in choice.forms:
            picks[choice.key] = name
        else:
            unknown[entry] = choice
    calls = [call for choice in unknown.values() for form in choice.forms.values() for call in form]
    frame.kernels = machine.load(x.code for x in calls if isinstance(x, KernelCall))
    with machine.session():
        for entry, choice in unknown.items():
            times = {name: time_calls(frame, form) for name, form in choice.forms.items()}
            picks[choice.key] = min(times, key=times.__getitem__)
            cache.put(entry, picks[choice.key].encode())
    return picks
