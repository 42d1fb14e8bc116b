"""A graph that a server has compiled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ....ir.graph import Graph, Role
from ....ir.options import Options
from ....ir.types import UINT8, Array, TensorType
from .messages import encode_graph, head_of, number_format
from .session import Handle, Session

Call = Callable[[Sequence[Array], Sequence[float]], tuple[list[Array], list[Array]]]
"""From the state to put, the arguments and the numbers, to the outputs and the state to get."""


class ServerProgram(Handle):
    def __init__(self, session: Session, graph: Graph, options: Options) -> None:
        super().__init__(session)
        self._outputs = [value.type for value in graph.outputs]
        self._state = [value.type for value in graph.inputs_of(Role.STATE)]
        self._arguments = [value.type for value in graph.inputs_of(Role.ARGUMENT)]
        self._numbers = number_format(graph)
        chosen = dict(dataclasses.asdict(options).items() - dataclasses.asdict(Options()).items())
        request = {"do": "compile", "program": self.name, "options": chosen}
        self.facts = session.request(request, encode_graph(graph)).header

    def prepare(self, state: Sequence[str], put: Sequence[int], get: Sequence[int]) -> Call:
        """A call on the server's tensors that `state` names. `put` and `get` index `state`."""
        header = {
            "do": "run",
            "program": self.name,
            "state": state,
            "put": [state[position] for position in put],
            "get": [state[position] for position in get],
        }
        packed, count = TensorType(UINT8, (self._numbers.size,)), len(self._outputs)
        head = head_of(header, [*(self._state[i] for i in put), *self._arguments, packed])
        gives = [*self._outputs, *(self._state[position] for position in get)]

        def call(arrays: Sequence[Array], numbers: Sequence[float]) -> tuple[Any, Any]:
            sent = [*arrays, np.frombuffer(self._numbers.pack(*numbers), UINT8)]
            results = self.session.request(header, sent, gives, head).arrays
            return results[:count], results[count:]

        return call

    @functools.cached_property
    def description(self) -> Mapping[str, Any]:
        """What only a report needs."""
        return self.session.request({"do": "describe", "program": self.name}).header

    def time_launches(self) -> list[float] | None:
        return self.session.request({"do": "time", "program": self.name}).header["seconds"]
