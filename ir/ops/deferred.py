"""Builders that compute with their sizes in NumPy, and so have to wait until those are bound."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..registry import define, require
from ..sizes import names_in
from ..traits import DEFERRED
from ..types import TensorType
from ..value import Value, apply

Builder = Callable[..., Any]


def deferred(infer: Callable[..., Any]) -> Callable[[Builder], Builder]:
    """Decorates `build(x, **attrs)`. With a named size, a call builds an op typed by `infer`."""

    def register(build: Builder) -> Builder:
        name = build.__name__

        def expand(x: Value, **attrs: Any) -> Value:
            built = build(x, **attrs)
            require(built.type == infer(x.type, **attrs), f"{name} has another type once bound")
            return built

        @functools.wraps(build)
        def now_or_later(x: Value, **attrs: Any) -> Value:
            is_named = names_in((x.shape, *attrs.values()))
            return apply(name, x, **attrs) if is_named else build(x, **attrs)

        define(name, infer, expand=expand, traits=[DEFERRED])
        return now_or_later

    return register


def of_shape(x: TensorType, *, shape: tuple[int, ...], **_: Any) -> TensorType:
    return TensorType(x.dtype, shape)
