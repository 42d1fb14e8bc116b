"""The arguments of one call of a loaded program."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.errors import GuardError
from ...ir.program.tensors import TensorInput
from ..arrays import to_array
from .conversion import from_array, from_tensor, is_tensor, shares_memory
from .signature import Given, mismatch
from .state import SavedState


class ArrayArguments:
    """`given` has the user's own values, and `tensors` has them as the graph takes them."""

    containers = ()
    outputs: Sequence[Any] = ()
    """The graph's, once it has run."""

    def __init__(
        self,
        given: Sequence[Any],
        repeated: Sequence[Given],
        declared: Sequence[TensorInput],
        state: SavedState,
    ) -> None:
        self.given, self._repeated, self._declared, self._state = given, repeated, declared, state
        self.wants_tensors = not given and sys.modules.get("torch") is not None
        """Whether the results are to be torch's. They are if any argument is."""
        self.tensors = arrays = [*map(self._converted, range(len(given)), given)]
        self.structure = [array.shape for array in arrays]
        for other in repeated:
            pair = arrays[other.position], self._converted(other.position, other.value)
            if not np.array_equal(to_array(pair[0]), to_array(pair[1]), equal_nan=True):
                raise not_one_tensor(declared[other.position], other)

    def _converted(self, position: int, value: Any) -> Any:
        declared = self._declared[position]
        dtype, name = declared.metadata.dtype, declared.name
        if type(value) is np.ndarray or not is_tensor(value):
            return from_array(value, dtype, name)
        self.wants_tensors = True
        converted = from_tensor(value, dtype, name, position in self._state.contents.differentiated)
        if not value.is_cpu:
            self._state.require_reachable(value, name)
        return converted

    def require_writable(self, position: int) -> None:
        """The program writes to this argument, so no other may show the same memory."""
        written, value = self._declared[position], self.given[position]
        dtype = written.metadata.dtype
        is_array = isinstance(value, np.ndarray) and value.dtype.name == dtype.name
        if not (is_array and value.flags.writeable) and not is_tensor(value):
            raise GuardError(
                f"the program writes to argument {written.name}. Pass a writable array of {dtype}."
            )
        for repeat in self._repeated:
            if repeat.position == position:
                raise not_one_tensor(written, repeat)
        for declared, other in zip(self._declared, self.given, strict=True):
            if declared is not written and shares_memory(value, other):
                raise mismatch(
                    f"argument {written.name} is written, and now overlaps {declared.name}"
                )


def not_one_tensor(first: TensorInput, other: Given) -> GuardError:
    return mismatch(
        f"arguments {first.name} and {other.path} were one tensor at capture, and now differ"
    )
