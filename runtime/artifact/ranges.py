"""The code that a file stores for the range of each named dimension."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ...ir.errors import ArtifactError, GuardError, InvalidGraphError
from ...ir.graph import Graph
from ...ir.program.file_form.contents import Contents
from ...ir.program.file_form.manifest import verified_at
from ...ir.sizes.dimensions import Ranges, choose, describe
from ...lowering.ranges.buckets import describe_ranges, end_of_range, samples
from ...lowering.ranges.ops import UnservedError
from ..cache.ranges import RangeCode
from ..cache.versions import code_version
from .container import MAX_SECTIONS
from .file import Code, ranges_of
from .targets import STABLEHLO, backend_for, compile_targets

logger = logging.getLogger("wholestep")
_MAX_PIECES = MAX_SECTIONS // 4
# So many sizes may need code of their own: in a default range, and in one that the user states.
_MAX_ODD_SIZES = 4, 16


def code_for_ranges(
    contents: Contents, stated: Any, targets: Sequence[str], known: Sequence[Code]
) -> list[Code]:
    """All that each target needs to compile for no size in the ranges. `known` code is reused."""
    ranges, found = _chosen(contents, stated, ranges_of(known)), dict[str, Code]()
    for target in targets if ranges else ():
        try:
            if target != STABLEHLO and code_version(backend_for(target)) is not None:
                own = _code_for(contents, ranges, target, known, _MAX_ODD_SIZES[bool(stated)])
                found |= {code.key: code._replace(ranges=ranges) for code in own}
        except UnservedError as error:
            if stated:
                raise ArtifactError(
                    f"no stored code can serve {describe_ranges(ranges)}: {error}. Save without "
                    "sizes, and each new size is compiled at its first call."
                ) from None
            logger.info("the file has no range of sizes: %s", error)
    return list(found.values())


def _chosen(contents: Contents, stated: Any, earlier: Ranges) -> Ranges:
    """Those that `ws.save` was given. Any other dimension keeps its range, or gets the default."""
    if stated is not None and not isinstance(stated, Mapping):
        raise _bad_sizes(f"sizes is {stated!r:.80}")
    limits = [case.dimensions.limits() for case in contents.cases if case.dimensions]
    ranges, allowed = dict(earlier), {}
    for name, size in contents.traced_sizes.items():
        low, high = min(x[name][0] for x in limits), max(x[name][1] for x in limits)
        ranges.setdefault(name, (low, min(end_of_range(size), high)))
        allowed[name] = low, high
    for name, ends in (stated or {}).items():
        if name not in allowed:
            names = ", ".join(map(repr, allowed)) or "none. Name them with ws.trace's dynamic="
            raise ArtifactError(f"{name!r:.80} is not a named dimension. The program has {names}.")
        is_pair = isinstance(ends, tuple | list) and [*map(type, ends)] == [int, int]
        if not is_pair or not 1 <= ends[0] <= ends[1]:
            raise _bad_sizes(f"the range of '{name}' is {ends!r:.80}")
        (low, high), ranges[name] = allowed[name], (ends[0], ends[1])
        if ends[0] < low or ends[1] > high:
            limit = f"at least {low}" if ends[0] < low else f"at most {high}"
            raise ArtifactError(
                f"the range of '{name}' is {ends[0]} to {ends[1]}, but capture assumed that it is "
                f"{limit}. Narrow the range, or trace with an example from the rest of it."
            )
    return ranges


def _bad_sizes(problem: str) -> ArtifactError:
    return ArtifactError(
        f"{problem}. Give each dimension's least and greatest size: sizes={{'length': (1, 512)}}."
    )


def _code_for(
    contents: Contents, ranges: Ranges, target: str, known: Sequence[Code], most_odd: int
) -> list[Code]:
    backend, found, odd = backend_for(target), list[Code](), []
    dimensions = [case.dimensions for case in contents.cases if case.dimensions]
    built = [
        RangeCode[None](case.graph, own, ranges)
        for case, own in zip(contents.cases, dimensions, strict=True)
    ]

    def store(graph: Graph) -> None:
        if len(found) == _MAX_PIECES:
            raise ArtifactError(f"the ranges need over {_MAX_PIECES} pieces of code. Narrow them.")
        found.extend(compile_targets(graph, [target], known))

    for sizes in samples(ranges):
        try:
            index, _ = choose(dimensions, sizes)
            built[index].at(contents.cases[index].graph, sizes, backend, store)
        except GuardError:  # A call of these sizes is refused, and so needs no code.
            continue
        except UnservedError as error:
            odd.append((contents.cases[index], sizes))
            if len(odd) > most_odd:
                raise UnservedError(f"where {describe(sizes)} on '{target}', {error}") from None
    for case, sizes in odd:
        with contextlib.suppress(InvalidGraphError):
            store(verified_at(case, sizes).graph)
    return found
