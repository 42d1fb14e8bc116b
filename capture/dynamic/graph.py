"""A capture with named dimensions, and its form for the sizes of one call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...ir.errors import GuardError
from ...ir.options import Options
from ...ir.program.guards import MismatchError
from ...ir.program.program import invalid_sizes_refused
from ...ir.program.signature import ArgumentMismatchError
from ...ir.program.sized import Sizer
from ...ir.program.trees import ObjectAt, TensorArgument
from ...ir.sizes import names_in
from ...ir.sizes.dimensions import Dimensions, choose
from ...ir.types import Shape
from ..binding.captured import CapturedGraph
from ..binding.environment import with_slots
from ..binding.trees import Flattened


def dimensions_of(case: CapturedGraph) -> Dimensions:
    assert case.program.dimensions is not None
    return case.program.dimensions


def _named_tensors(case: CapturedGraph) -> set[int]:
    """The positions of the call's tensors that have named axes, even ones that are fixed."""
    signature = case.program.signature
    given = [*signature.tensor_arguments()]
    found = [x.tree for x in signature.rebound if isinstance(x.tree, TensorArgument)]
    named = {x.position for x in (*given, *found) if names_in(tuple(x.shape))}
    return named | {x.position for x in dimensions_of(case).axes if x.position < len(given)}


class DynamicGraph(CapturedGraph):
    """Has a capture for each case of the sizes, and stands for the first, most general, one."""

    def __init__(
        self,
        cases: Sequence[CapturedGraph],
        example_sizes: Mapping[str, int],
        is_automatic: bool = False,
        any_strides: bool = True,
    ) -> None:
        first = cases[0]
        super().__init__(
            first.program, first.batched_guards, first.modules, fixed_ints=first.fixed_ints
        )
        self.cases, self.example_sizes, self._is_automatic = cases, example_sizes, is_automatic
        self.any_strides = any_strides
        self._dimensions = [*map(dimensions_of, cases)]
        last = max((x.position for x in self._dimensions[0].axes), default=0)
        self._arguments = arguments = sum(1 for _ in self.program.signature.tensor_arguments())
        self._slots = self.program.signature.rebound[: max(last + 1 - arguments, 0)]
        """Those that a call has to read to know its sizes. An axis's position counts them too."""
        self._named = [*map(_named_tensors, cases)]
        self._sizers = [Sizer(case.program) for case in cases]

    @property
    def is_tied(self) -> bool:
        """Whether it has named its sizes by itself, and has then had to fix them all."""
        limits = self._dimensions[0].limits().values()
        return self._is_automatic and all(low == high for low, high in limits)

    def with_options(self, options: Options) -> DynamicGraph:
        return DynamicGraph([x.with_options(options) for x in self.cases], self.example_sizes)

    def at(self, sizes: Mapping[str, int]) -> CapturedGraph:
        """The capture for these sizes. Raises GuardError if there is none."""
        return self._case_at(choose(self._dimensions, sizes)[0], sizes)

    def slot_shapes(self, call: Flattened) -> tuple[Callable[[Any], object], object] | None:
        """What tells the variant for this call from those for other sizes in the slots."""
        return (self._shapes_in_slots, self._shapes_in_slots(call)) if self._slots else None

    def _shapes_in_slots(self, call: Flattened) -> list[Shape]:
        """As much of each slot's shape as tells the sizes. An int stands for an axis."""
        call, shapes = call.fork(), list[Shape]()
        for slot, expected in self._slots:
            value = slot.fetch(call.tensors)
            found = (call.find if type(expected) is ObjectAt else call.describe)(value)
            if type(found) is not type(expected) or found[0] != expected[0]:  # type: ignore[index]
                break  # Later slots may lie in objects that this call does not have.
            is_tensor = type(found) is TensorArgument
            shapes.append(
                value.shape if is_tensor else (max(value, 0),) if type(value) is int else ()
            )
        return shapes

    def fit(self, call: Flattened) -> CapturedGraph:
        """The capture for this call, or MismatchError. Nothing is compiled in vain."""
        try:
            shapes: list[Shape] = [x.shape for x in call.tensors]
            if self._slots or (self._is_automatic and len(shapes) != self._arguments):
                self._require_same_but_for_shapes(call)
                shapes += (found := self._shapes_in_slots(call))
                if len(found) < len(self._slots):
                    label = self._slots[len(found)].slot.label
                    raise MismatchError(f"{label} holds another kind of value")
            index, sizes = choose(self._dimensions, shapes)
            case = self.cases[index]
            static = self._case_at(index, sizes)
        except GuardError as error:
            # The remedy that follows the first sentence is for those who have named the axes.
            problem = str(error).partition(". ")[0] if self._is_automatic else str(error)
            raise MismatchError(problem.removesuffix(".")) from None
        signature = static.program.signature
        if signature.structure != call.structure:
            raise ArgumentMismatchError(signature.structure, call.structure)
        case.require_modes_and_objects()
        call = with_slots(call, signature) if signature.rebound else call
        strides = list(signature.strides)
        for position in self._named[index]:
            # The stride of an axis of size 1 says nothing about where the elements lie.
            tensor = call.tensors[position]
            steps = zip(tensor.shape, tensor.stride(), strides[position], strict=True)
            if all(size == 1 or found == expected for size, found, expected in steps):
                strides[position] = tensor.stride()
        signature = replace(signature, strides=strides)
        signature.require_strides(call.tensors, call.strides, self.any_strides)
        static.program = replace(static.program, signature=signature)
        return static

    def _require_same_but_for_shapes(self, call: Flattened) -> None:
        """Slots are found through the arguments, so those have to be of the same kinds."""
        shapes = dict(enumerate(x.shape for x in call.tensors))
        given = replace(self.program.signature, rebound=())
        expected = given.with_shapes(lambda x: shapes.get(x.position, ())).structure
        if expected != call.structure:
            raise ArgumentMismatchError(expected, call.structure)

    def _case_at(self, index: int, sizes: Mapping[str, int]) -> CapturedGraph:
        with invalid_sizes_refused(sizes):
            return replace(self.cases[index], program=self._sizers[index].at(sizes))

    def __str__(self) -> str:
        return "\n\n".join(f"{dimensions_of(case)}\n{case}".lstrip() for case in self.cases)
