"""Records a function for all sizes of its named dimensions, in as few recordings as it can."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...ir.errors import CaptureError, GuardError, WholestepWarning
from ...ir.passes.bind_dims import with_sizes
from ...ir.sizes import named_dim
from ...ir.sizes.dimensions import Constraint, Dimensions, NamedAxis
from ...ir.sizes.expressions import compute
from ..binding.captured import CapturedGraph
from ..binding.trees import Flattened
from ..frames import raised_at, user_source
from ..function import capture_call
from ..session import Adaptation
from ..shapes.named_sizes import NamedSizes
from .declaration import Declaration, named_axes
from .graph import DynamicGraph, dimensions_of

logger = logging.getLogger("wholestep")
MAX_CASES = 16


def capture_dynamic(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    max_nodes: int,
    dynamic: Declaration,
    strict: bool = True,
    differentiable: bool = False,
    adaptation: Adaptation | None = None,
) -> DynamicGraph:
    call = Flattened(args, kwargs)
    axes = named_axes(dynamic, function, args, kwargs, call, strict)
    if not strict:  # Empty tensors need a graph of their own, so a size of 0 stays unnamed.
        empty = {x.name for x in axes if call.tensors[x.position].shape[x.axis] == 0}
        axes = [x for x in axes if x.name not in empty]
    try:
        example = Dimensions(axes, {}).sizes([x.shape for x in call.tensors])
    except GuardError as error:
        raise CaptureError(str(error), user_source()) from None
    search = _Search(
        functools.partial(
            capture_call, function, args, kwargs, max_nodes, differentiable, adaptation=adaptation
        ),
        axes,
    )
    cases = search.cases(example)
    _warn_if_fixed(cases, example)
    return DynamicGraph(cases, example)


def with_dimensions(
    captured: CapturedGraph,
    named: NamedSizes,
    axes: Sequence[NamedAxis],
    sizes: Mapping[str, int],
    given: Sequence[Constraint] = (),
) -> CapturedGraph:
    """Puts into the program what its recording has assumed of the named sizes."""
    program, views = captured.program, {leaf.index: x for leaf, x in named.views.items()}
    writes = any(x.written and x.per_call for x in program.tensors)
    needs_strides = program.signature.needs_strides or writes or named.layout_matters
    if needs_strides and named.has_gaps:
        raise CaptureError(
            "an argument has gaps, and the step writes to it, returns a view of it or reads strides"
        )
    found = [Constraint(*x) for x in named.facts.constraints.items()]
    with_sizes(captured.ir, sizes)
    shapes = {position: view.shape for position, view in views.items()}
    signature = program.signature.with_shapes(lambda x: shapes.get(x.position, x.shape))
    strides = [views[i].strides if i in views else x for i, x in enumerate(signature.strides)]
    signature = replace(signature, strides=strides, needs_strides=needs_strides)
    dimensions = Dimensions(axes, sizes, [*given, *found])
    return replace(captured, program=replace(program, signature=signature, dimensions=dimensions))


class _Search:
    def __init__(self, record: Callable[[NamedSizes], Any], axes: list[NamedAxis]) -> None:
        self._record, self._axes = record, axes
        self._cases: list[CapturedGraph] = []

    def cases(self, example: dict[str, int]) -> list[CapturedGraph]:
        # PyTorch treats a size of 1 specially, so first record the general case at size 2.
        if 1 in example.values():
            self._try({name: max(size, 2) for name, size in example.items()})
        if not self._serves(example):
            self._cases.append(self._for_example(example))
        for case in self._cases:  # `_try` appends to this list as it goes.
            for name in example:
                one, two = ({**dimensions_of(case).example, name: size} for size in (1, 2))
                is_about_one = not dimensions_of(case).broken(two) and not self._serves(one)
                if is_about_one and len(self._cases) < MAX_CASES:
                    self._try(one)
        return self._cases

    def _serves(self, sizes: Mapping[str, int]) -> bool:
        return any(not dimensions_of(case).broken(sizes) for case in self._cases)

    def _try(self, sizes: dict[str, int]) -> None:
        """Records at sizes that the user did not give, so an error only means one case fewer."""
        try:
            self._cases.append(self._case(sizes))
        except Exception as error:
            logger.info("no capture for %s: %s", sizes, error)

    def _for_example(self, sizes: dict[str, int]) -> CapturedGraph:
        """Records at the example's sizes. If a named size raises, fixes it and tries again."""
        try:
            return self._case(sizes)
        except Exception as error:
            if all(size == 1 for size in sizes.values()):
                raise
            logger.info("a named size could not be carried", exc_info=True)
            cause, source = str(error).partition("\n")[0], raised_at(error)
        static = self._case(sizes, sizes, cause, source)  # What this raises, eager raises too.
        for name in sizes if len(sizes) > 1 else ():
            try:
                return self._case(sizes, [name], cause, source)
            except Exception as error:
                logger.info("fixing '%s' is not enough: %s", name, error)
        return static

    def _case(
        self,
        sizes: dict[str, int],
        fixed: Collection[str] = (),
        cause: str = "",
        source: Any = None,
    ) -> CapturedGraph:
        given = {name: ("", None) for name, size in sizes.items() if size == 1}
        given = dict.fromkeys(fixed, (f"a named size raised: {cause}", source)) | given
        named = NamedSizes(self._axes, sizes, given)
        constraints = [
            Constraint(compute("eq", named_dim(name, sizes[name]), sizes[name]), where, why)
            for name, (why, where) in given.items()
        ]
        return with_dimensions(self._record(named), named, self._axes, sizes, constraints)


def _warn_if_fixed(cases: list[CapturedGraph], example: dict[str, int]) -> None:
    for name, size in example.items():
        others = {1, 2, size - 1, size + 1, size + 2, size * 2, size * 3} - {0, size}
        broken = [
            dimensions_of(case).broken({**example, name: n}) for case in cases for n in others
        ]
        if all(broken) and all(x.condition.names == {name} for x, *_ in broken):
            warnings.warn(
                f"the dimension '{name}' can only be {size}: capture assumed {broken[-1][0]}.",
                WholestepWarning,
                stacklevel=4,
            )
