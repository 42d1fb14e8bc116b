"""Which modules a step belongs to, and so which keys its saved `state_dict()` has."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..internals import MODULE_TABLES, is_wrapper, version

*_TENSOR_TABLES, _SUBMODULES = MODULE_TABLES


def outermost_modules(
    seen: Mapping[int, Any], labels: Mapping[int, str], used: Iterable[Any]
) -> list[tuple[str, nn.Module]]:
    """The modules in `seen` that hold a `used` tensor and are no other's child, with names."""
    modules = [x for x in seen.values() if isinstance(x, nn.Module) and _SUBMODULES in vars(x)]
    inner, ids = {id(child) for x in modules for child in x.children()}, set(map(id, used))
    return [
        (labels[id(x)], x) for x in modules if id(x) not in inner and not ids.isdisjoint(_ids(x))
    ]


def _ids(module: nn.Module) -> set[int]:
    # Not by `parameters()`, which a subclass may have given another meaning.
    tables = (vars(x)[name] for x in nn.Module.modules(module) for name in _TENSOR_TABLES)
    held = (x for table in tables for x in plain_tensors(table))
    return {id(tensor) for _, tensor in held}


def wrappers_by_part(objects: Iterable[Any]) -> dict[int, list[Tensor]]:
    """By the id of each tensor inside one of these objects, the wrappers that hold it."""
    found: dict[int, list[Tensor]] = {}
    for wrapper in objects:
        if is_wrapper(type(wrapper)) and version(wrapper) is not None:
            for _, part in plain_tensors({"": wrapper}):
                found.setdefault(id(part), []).append(wrapper)
    return found


def checkpoint(modules: Sequence[tuple[str, nn.Module]]) -> dict[str, Tensor]:
    """The model's `state_dict()`. With several models, each key starts with its model's name."""
    kept: list[tuple[str, nn.Module]] = []
    # A loss that has only class weights is no model, and nor is a regrouping of another's layers.
    trainable = [(name, x) for name, x in modules if any(True for _ in nn.Module.parameters(x))]
    for name, module in sorted(trainable or modules, key=lambda pair: -len(_ids(pair[1]))):
        if not any(_ids(module) <= _ids(other) for _, other in kept):
            taken = sum(other.partition("#")[0] == name for other, _ in kept)
            kept.append((f"{name}#{taken + 1}" if taken else name, module))
    return {
        f"{name}.{key}" if len(kept) > 1 else key: tensor
        for name, module in kept
        for key, tensor in plain_tensors(module.state_dict(keep_vars=True))
    }


def plain_tensors(entries: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A tensor that wraps others, as a quantized weight does, gives those under longer keys."""
    for key, entry in entries.items():
        if is_wrapper(type(entry)):
            names, _ = entry.__tensor_flatten__()
            yield from plain_tensors({f"{key}.{name}": getattr(entry, name) for name in names})
        elif isinstance(entry, Tensor):
            yield key, entry
