"""Autotuning: picks the fastest form of each product."""

from __future__ import annotations

import hashlib

import torch
import triton

from ....lowering.triton.program import Choice, KernelCall, Program
from ...cache.disk import DiskCache
from .frame import Frame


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
            times = {name: frame.time(form) for name, form in choice.forms.items()}
            picks[choice.key] = min(times, key=times.__getitem__)
            cache.put(entry, picks[choice.key].encode())
    return picks
