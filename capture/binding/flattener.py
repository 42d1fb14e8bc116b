"""Recognizes the usual call, whose arguments are tensors like the last call's, in one C++ check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .. import internals
from .trees import Flattened, LooselyFlattened


class _Usual(NamedTuple):
    positional: int
    keywords: list[str]
    fits: Callable[..., bool]
    """Whether tensors have the usual metadata, and none is given twice."""
    structure: Any
    strides: list[tuple[int, ...]]


class Flattener:
    """Gives what `Flattened(args, kwargs)` gives. Safe without a lock, and keeps no tensor."""

    def __init__(self) -> None:
        self._usual: _Usual | None = None
        self._last: Any = None
        self.loose: set[int] = set()
        """The parts of the arguments that have been seen to vary."""

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flattened:
        tensors = [*args, *kwargs.values()] if kwargs else [*args]
        if self._usual is not None:
            positional, keywords, fits, structure, strides = self._usual
            if (
                len(args) == positional
                and [*kwargs] == keywords
                and fits(*tensors)
                and not any(map(vars, tensors))
            ):
                return Flattened.of_tensors(tensors, structure, strides)
        call = LooselyFlattened(args, kwargs, self.loose) if self.loose else Flattened(args, kwargs)
        if len(call.tensors) == len(tensors) and all(map(_is_data, tensors)):
            seen = call.structure, call.strides
            if seen == self._last:  # Making the check would not pay if the shapes keep changing.
                self._usual = _Usual(len(args), [*kwargs], internals.metadata_check(tensors), *seen)
            self._last = seen
        return call


def _is_data(value: Any) -> bool:
    return type(value) is Tensor and not value.requires_grad and not vars(value)
