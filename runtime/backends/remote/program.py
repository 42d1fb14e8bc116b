"""A graph that a server has compiled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.graph import Graph, Role
from ....ir.options import Options
from ....ir.program.file_form.text import encode_plain
from ....ir.types import Array, is_float
from .messages import encode_graph
from .session import Handle, Session


class ServerProgram(Handle):
    def __init__(self, session: Session, graph: Graph, options: Options) -> None:
        super().__init__(session)
        self._outputs = [value.type for value in graph.outputs]
        self._state = [value.type for value in graph.inputs_of(Role.STATE)]
        self._numbers = [float if is_float(x.dtype) else int for x in graph.inputs_of(Role.NUMBER)]
        chosen = dict(dataclasses.asdict(options).items() - dataclasses.asdict(Options()).items())
        request = {"do": "compile", "program": self.name, "options": chosen}
        self.facts = session.request(request, encode_graph(graph)).header

    def run(
        self,
        arguments: Sequence[Array],
        numbers: Sequence[float],
        state: Sequence[str],
        put: Mapping[str, Array],
        get: Sequence[int],
    ) -> tuple[list[Array], list[Array]]:
        """Stores `put`, and calls the graph on the server's tensors that `state` names.

        Gives the outputs, and the new contents of the state at the positions `get`.
        """
        request = {
            "do": "run",
            "program": self.name,
            "numbers": [encode_plain(f(x)) for f, x in zip(self._numbers, numbers, strict=True)],
            "state": state,
            "put": list(put),
            "get": [state[position] for position in get],
        }
        gives = [*self._outputs, *(self._state[position] for position in get)]
        arrays = list(self.session.request(request, [*put.values(), *arguments], gives).arrays)
        return arrays[: len(self._outputs)], arrays[len(self._outputs) :]

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """What only a report needs."""
        return self.session.request({"do": "describe", "program": self.name}).header

    def time_launches(self) -> list[float] | None:
        return self.session.request({"do": "time", "program": self.name}).header["seconds"]
