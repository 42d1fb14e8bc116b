"""Takes the work on frozen weights out of a plan's steps, and groups it into jobs."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from ....ir.graph import Graph, Role
from ....ir.types import Shape
from ...fusion.expr import Expr, roots_of, walk
from ...fusion.kernels import Buffer, Job, Loops, Place, Plan, Product, Space, Step, Work
from ...fusion.printer import format_kernel
from ..machine import Machine
from .panels import Packing, Panels

# So small a buffer, such as a batch norm's folded scales, is kept whatever memory is spare.
_NEGLIGIBLE_BYTES = 16 << 10
_NO_WORK = Work((), (), 0, 0, ())


def freeze(plan: Plan, graph: Graph, machine: Machine, spare: float) -> Plan:
    """What replaces a weight is free. All else that is kept may take `spare` times their bytes."""
    state, written = graph.inputs_of(Role.STATE), graph.updated_positions()
    frozen = set(range(len(state))).difference(written)
    freezer = _Freezer(frozen, spare * sum(state[number].type.nbytes for number in frozen))
    steps = freezer.pack_weights(freezer.hoist(plan.steps), machine)
    jobs = [freezer.job(members, plan) for members in freezer.connected_steps()]
    return dataclasses.replace(plan, steps=steps, setup=freezer.setup, jobs=jobs)


def _slot(buffer: Buffer) -> tuple[Space, int]:
    assert buffer.place is not None
    return buffer.place[:2]


def _written(step: Step) -> list[Buffer]:
    return [x for x, own in zip(step.buffers, step.kernel.parameters, strict=True) if own.written]


def _loaded(roots: Iterable[Expr]) -> set[int]:
    return {x.attr.buffer for x in walk(roots) if x.op == "load"}


def _read(step: Step) -> set[Buffer]:
    """A product keeps the parameter of a weight that is now packed, and leaves it alone."""
    if not isinstance(kernel := step.kernel, Product):
        return {*step.buffers}
    roots = *kernel.elements, *roots_of(kernel.stores), *(x.value for x in kernel.extents)
    return {step.buffers[number] for number in _loaded(roots)}


class _Freezer:
    def __init__(self, frozen: set[int], spare_bytes: float) -> None:
        self._frozen, self._spare_bytes = frozen, spare_bytes
        self.setup: list[Step] = []
        self._kept: list[Buffer] = []
        self._read_by_calls: set[Buffer] = set()
        self._copies: dict[tuple[Place, Loops], Buffer] = {}
        self._rearranged: dict[Buffer, tuple[Shape, Shape]] = {}

    def _is_frozen(self, buffer: Buffer) -> bool:
        space, number = _slot(buffer)
        is_weight = space is Space.STATE and number in self._frozen
        return is_weight or space in (Space.CONSTANT, Space.KEPT)

    def _keep(self, buffer: Buffer) -> Buffer:
        buffer.place = Place(Space.KEPT, len(self._kept))
        self._kept.append(buffer)
        return buffer

    def hoist(self, steps: Sequence[Step]) -> list[Step]:
        """Moves the steps that read nothing else to the set-up, and gives the others."""
        # A step stays if one that stays writes into its buffer too, as a scatter does.
        banned: set[Buffer] = set()
        while True:
            hoisted, kept, spare_bytes = self._hoistable(steps, banned)
            others = (x for n, step in enumerate(steps) if n not in hoisted for x in _written(step))
            if not (shared := kept.keys() & others):
                break
            banned |= shared
        self._spare_bytes, starts = spare_bytes, {x: x.place for x in kept}
        for buffer in kept:
            self._keep(buffer)

        def moved(buffer: Buffer, place: Place) -> Place:
            start = starts.get(buffer)
            return place if start is None else Place(*_slot(buffer), place.offset - start.offset)

        steps = [x._replace(places=tuple(map(moved, x.buffers, x.places))) for x in steps]
        self.setup += [step for number, step in enumerate(steps) if number in hoisted]
        return [step for number, step in enumerate(steps) if number not in hoisted]

    def _hoistable(
        self, steps: Sequence[Step], banned: set[Buffer]
    ) -> tuple[set[int], dict[Buffer, None], float]:
        hoisted, kept, spare_bytes = set(), dict[Buffer, None](), self._spare_bytes
        for number, step in enumerate(steps):
            written = _written(step)
            cost = sum(x.nbytes for x in written if x not in kept and x.nbytes > _NEGLIGIBLE_BYTES)
            if (
                isinstance(step.kernel, Loops | Product)
                and all(_slot(x)[0] is Space.SCRATCH and x not in banned for x in written)
                and all(x in kept or x in written or self._is_frozen(x) for x in step.buffers)
                and cost <= spare_bytes
            ):
                hoisted.add(number)
                kept |= dict.fromkeys(written)
                spare_bytes -= cost
        return hoisted, kept, spare_bytes

    def pack_weights(self, steps: Sequence[Step], machine: Machine) -> list[Step]:
        sides = [self._weight_side(step, machine) for step in steps]
        readers = Counter(x for step in steps for x in step.buffers)
        for step, side in zip(steps, sides, strict=True):
            readers.subtract(step.buffers[n] for n in (side[1] if side else ()))
        replaceable = {x for x, others in readers.items() if not others}
        packed = [
            step if side is None else self._packed(step, side[0], replaceable)
            for step, side in zip(steps, sides, strict=True)
        ]
        self._read_by_calls = {x for step in packed for x in _read(step)}
        return packed

    def _weight_side(self, step: Step, machine: Machine) -> tuple[Packing, set[int]] | None:
        """The operand to pack, if any, and the parameters that it alone reads."""
        if isinstance(kernel := step.kernel, Product):
            for side in (1, 0):
                own = _loaded([kernel.elements[side]])
                others = _loaded([kernel.elements[1 - side], *roots_of(kernel.stores)])
                is_frozen = all(self._is_frozen(step.buffers[number]) for number in own)
                if is_frozen and Packing.suits(kernel, side, machine):
                    return Packing(kernel, side, machine), own - others
        return None

    def _packed(self, step: Step, packing: Packing, replaceable: set[Buffer]) -> Step:
        for narrows in (True, False):
            arrays = packing.arrays(narrows)
            cost = sum(self._cost(step, x, replaceable) for x in arrays.values())
            if arrays and cost <= self._spare_bytes:
                break
        else:
            return step
        self._spare_bytes -= cost
        replaceable -= {step.buffers[x.source] for x in arrays.values()}
        copies = [self._copy(step, x) for x in arrays.values()]
        kernel = packing.reading({x: len(step.buffers) + n for n, x in enumerate(arrays)})
        places = *step.places, *(Place(*_slot(x)) for x in copies)
        step = step._replace(kernel=kernel, places=places, buffers=(*step.buffers, *copies))
        # What a call no longer reads may be freed, so no parameter points to it.
        used = _read(step).union(_written(step))
        pairs = zip(step.buffers, places, strict=True)
        return step._replace(places=tuple(at if x in used else places[-1] for x, at in pairs))

    def _cost(self, step: Step, panels: Panels, replaceable: set[Buffer]) -> float:
        source, size = step.buffers[panels.source], math.prod(panels.shape)
        if size > source.size:  # The product reads overlapping windows of it.
            return math.inf
        can_go = _slot(source)[0] is Space.KEPT or panels.strides_in(source.size) is not None
        is_there = (step.places[panels.source], panels.copy) in self._copies
        nbytes = size * panels.copy.parameters[1].dtype.itemsize
        is_free = is_there or (can_go and source in replaceable) or nbytes <= _NEGLIGIBLE_BYTES
        return 0 if is_free else nbytes

    def _copy(self, step: Step, panels: Panels) -> Buffer:
        source, place = step.buffers[panels.source], step.places[panels.source]
        if (key := (place, panels.copy)) not in self._copies:
            dtype = panels.copy.parameters[1].dtype
            copy = self._copies[key] = self._keep(Buffer(dtype, math.prod(panels.shape)))
            places = place, Place(*_slot(copy))
            self.setup.append(Step(panels.copy, places, (source, copy), (), _NO_WORK))
            if place.space is Space.STATE and (strides := panels.strides_in(source.size)):
                self._rearranged[copy] = panels.shape, strides
        return self._copies[key]

    def connected_steps(self) -> list[list[int]]:
        """The set-up's steps, in groups that share no kept buffer."""
        first_use: dict[Buffer, int] = {}
        groups: dict[int, frozenset[int]] = {}
        for number, step in enumerate(self.setup):
            kept = (x for x in step.buffers if _slot(x)[0] is Space.KEPT)
            others = (groups.get(first_use.setdefault(x, number), ()) for x in kept)
            joined = frozenset([number]).union(*others)
            groups |= dict.fromkeys(joined, joined)
        return sorted(map(sorted, set(groups.values())))

    def job(self, members: list[int], plan: Plan) -> Job:
        steps = [self.setup[number] for number in members]
        buffers = [*dict.fromkeys(x for step in steps for x in step.buffers)]
        digest = hashlib.sha256()
        for step in steps:
            where = [
                (buffers.index(x), at.offset)
                for x, at in zip(step.buffers, step.places, strict=True)
            ]
            digest.update(f"{format_kernel(step.kernel)} {where}".encode())
        for buffer in buffers:
            space, number = _slot(buffer)
            is_result = space is Space.KEPT and buffer in self._read_by_calls
            digest.update(f"{space} {buffer.size} {is_result}".encode())
            digest.update(plan.constants[number].tobytes() if space is Space.CONSTANT else b"")
        sources = [number for space, number in map(_slot, buffers) if space is Space.STATE]
        kept = [x for x in buffers if _slot(x)[0] is Space.KEPT]
        results = [(_slot(x)[1], x.nbytes, x in self._read_by_calls) for x in kept]
        return Job(
            digest.hexdigest()[:32], members, sources, results, self._rearranged.get(kept[0])
        )
