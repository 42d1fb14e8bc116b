"""A case's named dimensions as JSON and back."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from ... import sizes
from ...sizes.dimensions import Constraint, Dimensions, NamedAxis, Ranges
from .graphs import decode_source, encode_source
from .text import MalformedError, expect, label


def encode_dimensions(dimensions: Dimensions) -> dict[str, Any]:
    constraints = [
        [sizes.encode(condition), source and encode_source(source), " ".join(reason.split())]
        for condition, source, reason in dimensions.constraints
    ]
    axes = list(map(list, dimensions.axes))
    return {"axes": axes, "example": dict(dimensions.example), "constraints": constraints}


def decode_dimensions(data: Any) -> Dimensions:
    match data:
        case {"axes": list(axes), "example": dict(example), "constraints": list(constraints)}:
            found = Dimensions([*map(_axis, axes)], example, [*map(_constraint, constraints)])
            used = {name for x in found.constraints for name in x.condition.names}
            positive = all(type(size) is int and size > 0 for size in example.values())
            if positive and used <= example.keys() == {axis.name for axis in found.axes}:
                return found
    raise MalformedError("its named dimensions are malformed")


def decode_ranges(data: Any, names: Container[str]) -> Ranges:
    for name, (low, high) in data.items():
        is_whole = type(low) is type(high) is int and 0 < low <= high
        expect(is_whole and name in names, "a range of sizes is malformed")
    return {name: (low, high) for name, (low, high) in data.items()}


def _axis(data: Any) -> NamedAxis:
    match data:
        case [int(position), int(axis), name, argument] if min(position, axis) >= 0:
            return NamedAxis(position, axis, label(name), label(argument))
    raise MalformedError("a named axis is malformed")


def _constraint(data: Any) -> Constraint:
    encoded, source, reason = data
    condition = sizes.decode(encoded)
    expect(isinstance(condition, sizes.Formula), "a constraint is malformed")
    return Constraint(condition, None if source is None else decode_source(source), label(reason))
