"""The user's `dynamic=`: argument -> axis -> name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from ...ir.errors import CaptureError
from ...ir.sizes.dimensions import NamedAxis
from ..binding.trees import Flattened, split
from ..frames import user_source
from ..function import parameter_names

Declaration: TypeAlias = Mapping[Any, Mapping[Any, Any]]


def _error(problem: str) -> CaptureError:
    return CaptureError(
        f"{problem}. Write dynamic= as argument -> axis -> name, as in "
        "dynamic={0: {0: 'batch'}, 'mask': {0: 'batch', 1: 'length'}}.",
        user_source(),
    )


def checked(dynamic: Any) -> Declaration | None:
    """Validates `dynamic=` and returns a deep copy of it, or None if it names nothing."""
    if dynamic is None:
        return None
    if not isinstance(dynamic, Mapping) or not all(
        isinstance(x, Mapping) for x in dynamic.values()
    ):
        raise _error(f"dynamic is {dynamic!r}")
    return _copied(dynamic) or None


def _copied(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    copy: dict[Any, Any] = {}
    for key, value in entries.items():
        if isinstance(value, Mapping) and type(key) in (int, str):
            copy |= {key: inner} if (inner := _copied(value)) else {}
        elif type(key) is int and isinstance(value, str) and value.isidentifier():
            copy[key] = value
        else:
            raise _error(f"dynamic has {key!r}: {value!r}, which is not an axis and an identifier")
    return copy


def named_axes(
    dynamic: Declaration,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    call: Flattened,
    strict: bool,
) -> list[NamedAxis]:
    """Unless `strict`, a call may leave out a parameter that is named, or give None for it."""
    numbers = [key for key in dynamic if isinstance(key, int)]
    names = parameter_names(function, max(len(args), *(key + 1 for key in numbers), 0))
    given = dict(zip(names, args, strict=False)) | kwargs
    axes: dict[tuple[int, int], NamedAxis] = {}
    for key, entries in dynamic.items():
        name = names[key] if isinstance(key, int) and key >= 0 else key
        if given.get(name) is None:
            if not strict and (name in given or name in parameter_names(function)):
                continue
            raise _error(f"dynamic names the argument {key!r}, which this call does not have")
        for tensor, axis, dimension, label in _within(given[name], entries, f"argument '{name}'"):
            found = NamedAxis(call.position(tensor), axis, dimension, label)
            if (first := axes.setdefault(found[:2], found)).name != dimension:
                raise _error(f"axis {axis} of {label} is both '{first.name}' and '{dimension}'")
    return list(axes.values())


def _within(
    value: Any, entries: Mapping[Any, Any], label: str
) -> Iterator[tuple[Tensor, int, str, str]]:
    """An axis applies to every tensor in a container. A nested mapping picks one of its items."""
    for key, entry in entries.items():
        if isinstance(entry, Mapping):
            yield from _within(_item(value, key, label), entry, f"{label}[{key!r}]")
            continue
        tensors = [x for x in Flattened((value,), {}).tensors if -x.ndim <= key < x.ndim]
        if not tensors:
            raise _error(f"{label} has no tensor with an axis {key} for the dimension '{entry}'")
        yield from ((x, key % x.ndim, entry, label) for x in tensors)


def _item(container: Any, key: Any, label: str) -> Any:
    try:
        if not isinstance(container, Tensor) and split(container) is not None:
            is_field = isinstance(key, str) and not isinstance(container, Mapping)
            return getattr(container, key) if is_field else container[key]
    except (LookupError, AttributeError, TypeError):
        pass
    raise _error(f"{label} has no item {key!r}")
