"""A loaded program's tensors, of which the server has the only copy."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ....ir.types import Array
from ...backend import ArrayCall, Backend, Store
from .messages import type_of
from .program import Call
from .session import Session

_TENSOR = "tensor "
"""Keeps a file's names apart from the numbers that name programs."""


class ServerStore(Store):
    def __init__(self, arrays: dict[str, Array], session: Session, backend: Backend) -> None:
        self.backend, self._session = backend, session
        self._types = {name: type_of(array) for name, array in arrays.items()}
        self._mirrors: dict[str, Array] = {}
        """The tensors that the host checks. A call that writes one brings it back."""
        names = [_TENSOR + name for name in arrays]
        session.request({"do": "put", "put": names}, list(arrays.values()))
        session.holds_state = True
        arrays.clear()

    def read(self, name: str) -> Array:
        request = {"do": "get", "get": [_TENSOR + name]}
        return self._session.request(request, gives=[self._types[name]]).arrays[0]

    def peek(self, name: str) -> Array:
        self._session.require_open()
        if name not in self._mirrors:
            self._mirrors[name] = self.read(name)
        return self._mirrors[name]

    def bind(self, executable: Any, names: Sequence[str]) -> ArrayCall:
        """`executable` is one that `backend` has compiled."""
        program, mirrors = executable.program.latest, self._mirrors
        written = {names[position]: position for position in executable.graph.updated_positions()}
        state = [_TENSOR + name for name in names]

        @functools.cache
        def prepared(*watched: str) -> Call:
            return program.prepare(state, (), [written[name] for name in watched])

        def call(arguments: Sequence[Array], numbers: Sequence[float]) -> list[Array]:
            watched = [name for name in list(mirrors) if name in written]
            for name in watched:
                del mirrors[name]
            outputs, updates = prepared(*watched)(arguments, numbers)
            mirrors.update(zip(watched, updates, strict=True))
            return outputs

        return call
