"""Why a call is not one graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .ir.errors import UninitializedValueError, WholestepError
from .ir.source import Source

_NEEDS_A_VALUE = (
    "Python needs a tensor's value here, to print it, convert it or branch on it. To compile the "
    "step whole, return the tensor or its .item(), or choose by data with torch.where."
)


class Split(NamedTuple):
    """A graph break: something that capture cannot account for, so that Python has to run."""

    cause: str
    """What happened, and then the remedy."""
    source: Source | None
    """The user's line."""

    @classmethod
    def of(cls, refusal: WholestepError) -> Split:
        message, source = str(refusal), refusal.source
        if isinstance(refusal, UninitializedValueError):  # Its own words say that nothing can run.
            return cls(_NEEDS_A_VALUE, source)
        return cls(message.removesuffix(f"\n{source.quote()}") if source else message, source)

    def __str__(self) -> str:
        return self.cause if self.source is None else f"{self.cause}\n{self.source.quote()}"


class NotWhole(Exception):
    """This call cannot be one graph, and has changed nothing. It never reaches the user."""

    def __init__(self, split: Split) -> None:
        self.split = split


class NeedsEager(NotWhole):
    """Nor can any part of this call run compiled."""


class Doubtful(NotWhole):
    """Its capture has raised an error that may be the step's own, which an eager run will show."""

    def __init__(self, split: Split, settle: Callable[[BaseException | None], bool]) -> None:
        """`settle` takes that run's error. If it is the same, it undoes the run and gives True."""
        self.split, self.settle = split, settle
