"""A capture with named dimensions, and its form for the sizes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir.errors import GuardError
from ...ir.options import Options
from ...ir.program.guards import MismatchError
from ...ir.program.program import invalid_sizes_refused
from ...ir.program.signature import ArgumentMismatchError
from ...ir.program.sized import Sizer
from ...ir.sizes.dimensions import Dimensions, choose
from ..binding.captured import CapturedGraph
from ..binding.trees import Flattened


def dimensions_of(case: CapturedGraph) -> Dimensions:
    assert case.program.dimensions is not None
    return case.program.dimensions


class DynamicGraph(CapturedGraph):
    """Has a capture for each case of the sizes, and stands for the first, most general, one."""

    def __init__(self, cases: Sequence[CapturedGraph], example_sizes: Mapping[str, int]) -> None:
        super().__init__(cases[0].program, cases[0].batched_guards, cases[0].modules)
        self.cases, self.example_sizes = cases, example_sizes
        self._dimensions = [*map(dimensions_of, cases)]
        self._sizers = [Sizer(case.program) for case in cases]

    def with_options(self, options: Options) -> DynamicGraph:
        return DynamicGraph([x.with_options(options) for x in self.cases], self.example_sizes)

    def at(self, sizes: Mapping[str, int]) -> CapturedGraph:
        """The capture for these sizes. Raises GuardError if there is none."""
        return self._case_at(choose(self._dimensions, sizes)[0], sizes)

    def fit(self, call: Flattened) -> CapturedGraph:
        """The capture for this call, or MismatchError. Nothing is compiled in vain."""
        try:
            index, sizes = choose(self._dimensions, [x.shape for x in call.tensors])
            case = self.cases[index]
            if (structure := case.program.signature_at(sizes).structure) != call.structure:
                raise ArgumentMismatchError(structure, call.structure)
            case.require_modes_and_objects()
            static = self._case_at(index, sizes)
        except GuardError as error:
            raise MismatchError(str(error).removesuffix(".")) from None
        signature = static.program.signature
        strides = list(signature.strides)
        for position in {axis.position for axis in self._dimensions[index].axes}:
            # The stride of an axis of size 1 says nothing about where the elements lie.
            tensor = call.tensors[position]
            steps = zip(tensor.shape, tensor.stride(), strides[position], strict=True)
            if all(size == 1 or found == expected for size, found, expected in steps):
                strides[position] = tensor.stride()
        if signature.needs_strides and strides[: len(call.strides)] != call.strides:
            raise MismatchError("the strides of an argument changed")
        static.program = replace(static.program, signature=replace(signature, strides=strides))
        return static

    def _case_at(self, index: int, sizes: Mapping[str, int]) -> CapturedGraph:
        with invalid_sizes_refused(sizes):
            return replace(self.cases[index], program=self._sizers[index].at(sizes))

    def __str__(self) -> str:
        return "\n\n".join(f"{dimensions_of(case)}\n{case}".lstrip() for case in self.cases)
