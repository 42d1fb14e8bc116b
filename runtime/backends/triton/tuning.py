"""Times calls on data of their own, and picks the fastest form of each product."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence

import torch
import triton
from torch import Tensor

from ....ir.types import TensorType
from ....lowering.fusion.kernels import Slot
from ....lowering.triton.program import Call, Choice, KernelCall, Program
from ...cache.disk import DiskCache
from .frame import Frame, empty, tables_of
from .library import Library
from .machine import Machine


class Bench:
    """Buffers of zeros. Any data will do, since kernels clamp the indices that they compute."""

    def __init__(self, frame: Frame, machine: Machine, types: Mapping[Slot, TensorType]) -> None:
        self._frame, self._machine, self._types = frame, machine, types

    def action(self, calls: Sequence[Call]) -> Callable[[], None]:
        frame = self._frame
        for slot in {place[:2] for call in calls for place in call.places} - frame.tensors.keys():
            frame.put(slot, empty(self._types[slot], self._machine).zero_())
        frame.fill_tables(tables_of(calls))

        def run() -> None:
            for call in calls:
                frame.issue(call)

        return run


def pick_forms(
    program: Program,
    machine: Machine,
    types: Mapping[Slot, TensorType],
    constants: Mapping[Slot, Tensor],
    library: Library,
) -> dict[str, str]:
    """The fastest form of each choice, by its key. Each is timed once, and then kept on disk."""
    cache, picks = DiskCache(), {}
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
    kernels = machine.load(x.code for x in calls if isinstance(x, KernelCall))
    bench = Bench(Frame(machine, kernels, library, constants), machine, types)
    with machine.session():
        for entry, choice in unknown.items():
            times = {name: machine.time(bench.action(form)) for name, form in choice.forms.items()}
            picks[choice.key] = min(times, key=times.__getitem__)
            cache.put(entry, picks[choice.key].encode())
    return picks
