"""Lines that go before a kernel's own, so that one recording of the calls serves every call.

A recording fixes which kernels run and the addresses that they are given. These lines leave both to
the GPU's memory: whether to write state, and where this call's arguments and results lie.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from ...ir.passes.checks import ALL_PASSED
from ...ir.types import INT32, INT64, DType, round_up
from ..fusion.kernels import Place, Slot, Space
from .code import Writer
from .copies import copies
from .program import (
    ALIGNMENT,
    EARLY_STATUS,
    PER_CALL,
    SCRATCH_ALIGNMENT,
    Call,
    KernelCall,
    LibraryCall,
    Offset,
    Repeat,
    Table,
)

_Roots = Mapping[Slot, Slot]
"""The slot in which each row of a loop lies."""
_Change = Callable[[KernelCall | LibraryCall, _Roots], Sequence[Call]]


def _root(place: Place, roots: _Roots) -> Slot:
    return roots.get(place[:2], place[:2])


def _each(calls: Sequence[Call], change: _Change, roots: _Roots) -> Iterator[Call]:
    for call in calls:
        if isinstance(call, Repeat):
            rows = {row[:2]: _root(start, roots) for row, start, _ in call.rows}
            yield call._replace(calls=[*_each(call.calls, change, {**roots, **rows})])
        else:
            yield from change(call, roots)


def _begun_with(
    call: KernelCall, write: Writer, name: str, dtype: DType, argument: Place | Table
) -> KernelCall:
    """The call with these lines first, and one more parameter for them."""
    parameters = *call.code.parameters, (name, dtype)
    code = replace(call.code, parameters=parameters, body=write.text() + call.code.body)
    return call._replace(code=code, arguments=(*call.arguments, argument))


def unless_a_check_failed(calls: Sequence[Call], planned_bytes: int) -> list[Call]:
    """Makes each kernel that writes state return at once if one of the early checks has failed.

    Selecting between the old and the new state would read every gradient's old contents, and copy
    a whole cache to write one row of it.
    """
    spare = round_up(max((call.workspace for call in calls), default=0), SCRATCH_ALIGNMENT)
    held = Place(Space.SCRATCH, 0, planned_bytes + spare)
    write = Writer()
    with write.block(f"if tl.load(failed_check) != {ALL_PASSED}"):
        write("return")

    def gated(call: KernelCall) -> KernelCall:
        return _begun_with(call, write, "failed_check", INT32, Place(*EARLY_STATUS))

    def change(call: KernelCall | LibraryCall, roots: _Roots) -> Sequence[Call]:
        if not any(_root(place, roots)[0] is Space.STATE for place in call.written):
            return [call]
        if isinstance(call, KernelCall):
            return [gated(call)]
        if call.is_host_call:  # The runtime knows the outcome by then.
            return [call]
        # A library cannot be told to stop, so its result takes a detour.
        (result,) = call.results
        detour = result._replace(place=held)
        library = call._replace(results=(detour,), workspace=spare + result.nbytes)
        return [library, *map(gated, copies(result, detour, call.work.sources))]

    return [*_each(calls, change, {})]


def with_moving_addresses(calls: Sequence[Call]) -> list[Call]:
    """Makes kernels look up where arguments and results lie, so that no replay copies them."""
    # By a kernel's digest, the parameters that move in any of its calls. So layers still share it.
    moving: defaultdict[str, set[int]] = defaultdict(set)

    def note(call: KernelCall | LibraryCall, roots: _Roots) -> Sequence[Call]:
        def moves(x: Place | Table) -> bool:
            return isinstance(x, Place) and _root(x, roots)[0] in PER_CALL

        if isinstance(call, LibraryCall):
            return [call._replace(moves=any(map(moves, call.places)))]
        moving[call.code.digest].update(n for n, x in enumerate(call.arguments) if moves(x))
        return [call]

    def change(call: KernelCall | LibraryCall, roots: _Roots) -> Sequence[Call]:
        if isinstance(call, LibraryCall) or not moving[call.code.digest]:
            return [call]
        write, arguments, bases = Writer(), list(call.arguments), list[Place]()
        for number in sorted(moving[call.code.digest]):
            (name, _), place = call.code.parameters[number], arguments[number]
            assert isinstance(place, Place)
            pointer = f"(tl.load(bases + {len(bases)}) + {name}.to(tl.int64)).to({name}.dtype)"
            if name not in call.code.unaligned:
                pointer = f"tl.multiple_of({pointer}, {ALIGNMENT})"
            write(f"{name} = {pointer}")
            arguments[number] = Offset(*place)
            bases.append(Place(*_root(place, roots)))
        call = call._replace(arguments=tuple(arguments))
        return [_begun_with(call, write, "bases", INT64, Table(bases))]

    return [*_each([*_each(calls, note, {})], change, {})]
