"""What a function's captures have shown of its sizes: which change, and which go together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_CAPTURES_REMEMBERED = 8


class Place(NamedTuple):
    """Where a call has a size."""

    owner: int | str
    """The position of a tensor among the arguments, or the label of a slot that the step reads."""
    axis: int | None
    """None for an int that the step uses as a size."""


class Observed:
    def __init__(self) -> None:
        self._count = 0
        self._sizes: dict[Place, dict[int, int]] = {}
        """By the number of each recent capture that had the place."""
        self._changed: set[Place] = set()
        self.given_up: set[Place] = set()
        """The places that stay fixed though they change, for the reason `obstacle`."""
        self.obstacle = ""
        self.has_slots = False
        """Whether a capture has looked up a tensor or a size, which only recording finds again."""
        self._tied: Mapping[Place, str] = {}

    def note(self, sizes: Mapping[Place, int], tied: Mapping[Place, str]) -> None:
        """`tied` has the places whose names this capture has tied to one size, each with why.

        Such a name only slows the next captures. But what it was tied to may get a name too, once
        that is seen to change, so it takes two captures in a row with no new place to give it up.
        """
        self._count += 1
        if sizes.keys() <= self._sizes.keys():
            for place in tied.keys() & self._tied.keys():
                self.given_up.add(place)
                self.obstacle = tied[place]
            self._tied = tied
        for place, size in sizes.items():
            earlier = self._sizes.setdefault(place, {})
            if any(x != size for x in earlier.values()):
                self._changed.add(place)
            earlier[self._count] = size
            if len(earlier) > _CAPTURES_REMEMBERED:
                del earlier[min(earlier)]

    def knows(self, place: Place) -> bool:
        return place in self._sizes and place not in self.given_up

    def is_to_be_named(self, place: Place, size: int) -> bool:
        """PyTorch treats the sizes 0 and 1 specially, so they get captures of their own."""
        if size < 2 or place in self.given_up:
            return False
        return place in self._changed or any(x != size for x in self._sizes.get(place, {}).values())

    def keeps_distance(self, a: Place, b: Place, distance: int) -> bool:
        """Whether `a` has been larger than `b` by this much in each capture that had both."""
        ours, theirs = self._sizes[a], self._sizes[b]
        common = ours.keys() & theirs.keys()
        return all(ours[x] - theirs[x] == distance for x in common) if common else not distance
