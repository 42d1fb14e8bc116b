"""A capture with named dimensions, and the static captures that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from ...ir.errors import GuardError, InvalidGraphError
from ...ir.ops.strided import Geometry
from ...ir.passes import bind_dims
from ...ir.sizes import bind
from ...ir.sizes.dimensions import Dimensions, choose, describe
from ..autodiff.captured import DifferentiableGraph
from ..binding.captured import CapturedGraph
from ..binding.guards import ambient_modes, mode_difference
from ..binding.slots import MismatchError
from ..binding.trees import Flattened, argument_difference


@dataclass(frozen=True, eq=False)
class Case:
    """One recording, and the sizes that it is right for."""

    captured: CapturedGraph
    dimensions: Dimensions
    views: Mapping[int, Geometry]
    """How it takes the arguments with named axes to lie in memory, by position."""

    def arguments(self, sizes: Mapping[str, int]) -> Any:
        """The structure of a call at these sizes."""
        positions = itertools.count()

        def resized(entry: Any) -> Any:
            if entry[0] == "container":
                return *entry[:2], list(map(resized, entry[2])), *entry[3:]
            if entry[0] == "tensor" and (view := self.views.get(next(positions))):
                return entry[0], torch.Size(bind(view.shape, sizes)), *entry[2:]
            return entry

        args, kwargs = self.captured.assumptions.arguments
        return list(map(resized, args)), [(name, resized(entry)) for name, entry in kwargs]

    def bind(self, sizes: Mapping[str, int]) -> CapturedGraph:
        captured, assumed = self.captured, self.captured.assumptions
        if isinstance(captured, DifferentiableGraph):
            backward = replace(captured.backward, ir=bind_dims(captured.backward.ir, sizes))
            captured = replace(captured, backward=backward)
        strides = [
            bind(self.views[position].strides, sizes) if position in self.views else fixed
            for position, fixed in enumerate(assumed.strides)
        ]
        return replace(
            captured,
            ir=bind_dims(captured.ir, sizes),
            tensors=[replace(x, traits=bind(x.traits, sizes)) for x in captured.tensors],
            recipes=[replace(x, view=bind(x.view, sizes)) for x in captured.recipes],
            assumptions=replace(
                assumed,
                arguments=self.arguments(sizes),
                strides=strides,
                conditions=bind_dims(assumed.conditions, sizes),
            ),
        )


class DynamicGraph(CapturedGraph):
    """Its own fields are those of the first case, which is the most general."""

    def __init__(self, cases: Sequence[Case], example_sizes: Mapping[str, int]) -> None:
        first = cases[0].captured
        super().__init__(
            **{field.name: getattr(first, field.name) for field in fields(CapturedGraph)}
        )
        self.cases, self.example_sizes = cases, example_sizes

    def bind(self, sizes: Mapping[str, int]) -> CapturedGraph:
        """The static capture for these sizes. Raises GuardError if there is none."""
        return _bound(self._case_for(sizes), sizes)

    def _case_for(self, sizes: Mapping[str, int]) -> Case:
        return self.cases[choose([case.dimensions for case in self.cases], sizes)[0]]

    def sizes_of(self, call: Flattened) -> dict[str, int]:
        try:
            return self.cases[0].dimensions.sizes([x.shape for x in call.tensors])
        except GuardError as error:
            raise MismatchError(str(error).removesuffix(".")) from None

    def fit(self, call: Flattened) -> CapturedGraph:
        """The static capture for this call, or MismatchError. Nothing is compiled in vain."""
        sizes = self.sizes_of(call)
        try:
            case = self._case_for(sizes)
            assumed = case.captured.assumptions
            if (arguments := case.arguments(sizes)) != call.structure:
                raise MismatchError(argument_difference(arguments, call.structure))
            if (modes := ambient_modes()) != assumed.modes:
                raise MismatchError(mode_difference(assumed.modes, modes))
            assumed.objects.require()
            bound = _bound(case, sizes)
        except GuardError as error:
            raise MismatchError(str(error).removesuffix(".")) from None
        strides = bound.assumptions.strides
        for position in case.views:
            tensor = call.tensors[position]
            steps = zip(tensor.shape, tensor.stride(), strides[position], strict=True)
            if all(size == 1 or found == expected for size, found, expected in steps):
                strides[position] = tensor.stride()
        if assumed.views_arguments and strides[: len(call.strides)] != call.strides:
            raise MismatchError("the strides of an argument changed")
        return bound

    def __str__(self) -> str:
        return "\n\n".join(f"{case.dimensions}\n{case.captured}".lstrip() for case in self.cases)


def _bound(case: Case, sizes: Mapping[str, int]) -> CapturedGraph:
    try:
        return case.bind(sizes)
    except InvalidGraphError as error:
        raise GuardError(f"{describe(sizes)}, for which the graph is not valid: {error}") from None
