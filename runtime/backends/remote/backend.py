"""The `remote` back end: a server compiles each graph, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ....ir import ops
from ....ir.errors import UnsupportedOpError
from ....ir.graph import Graph
from ....ir.options import Options
from ....ir.program.file_form.graphs import encode_source
from ....ir.types import Array, Order
from ...backend import Backend, BoundExecutable, Executable, Launch, Store
from .endpoint import Address, Endpoint
from .live import LiveBinding, LiveProgram
from .messages import encode_graph
from .program import ServerProgram
from .session import Session, shared_session
from .store import ServerStore

if TYPE_CHECKING:
    from torch import Tensor


class RemoteBackend(Backend):
    """It connects only when it is first given a graph or a loaded program."""

    def __init__(self, address: Address, options: Options, session: Session | None = None) -> None:
        """`session` is that of a loaded program, which no other can replace."""
        self._address, self._options, self._own_session = address, options, session
        self.is_thread_safe = session is not None

    def _session(self) -> Session:
        return self._own_session or shared_session(Endpoint.from_environment(self._address))

    def compile(self, graph: Graph) -> Executable:
        for node in ops.foreign_nodes(graph.nodes):
            raise UnsupportedOpError(
                f"{node.attrs['target']} has no lowering, and a server calls no PyTorch kernel or "
                "custom op for a client. Write it with other ops, or use device='flex' here.",
                node.source,
            )
        return RemoteExecutable(graph, self._options, self._session)

    def configured(self, options: Options) -> Backend:
        return RemoteBackend(self._address, options, self._own_session)

    def store(self, arrays: dict[str, Array]) -> Store:
        # A session of its own, so that no other graph's failure can take this state with it.
        session = Session(Endpoint.from_environment(self._address))
        return ServerStore(arrays, session, RemoteBackend(self._address, self._options, session))

    def remark(self, graph: Graph) -> str:
        session = self._session()
        own = session.request({"do": "remark"}, encode_graph(graph)).header["remark"]
        where = f"the server at {self._address} runs this graph on '{session.device}'"
        return f"{where}; {own}" if own else where


class _Compiled:
    """Gives the graph on the server. If its session has ended, it is sent again in a new one."""

    def __init__(self, graph: Graph, options: Options, session: Callable[[], Session]) -> None:
        self._graph, self._options, self._session = graph, options, session
        self.latest = ServerProgram(session(), graph, options)

    def __call__(self) -> ServerProgram:
        if not self.latest.session.is_open():
            self.latest = ServerProgram(self._session(), self._graph, self._options)
        return self.latest


class RemoteExecutable(Executable):
    def __init__(self, graph: Graph, options: Options, session: Callable[[], Session]) -> None:
        self.graph, self.program = graph, _Compiled(graph, options, session)
        self._live = LiveProgram(graph, self.program, options.frozen)
        facts = self.program.latest.facts
        self.fallbacks, self.scratch_bytes = facts["fallbacks"], facts["scratch_bytes"]

    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        return LiveBinding(self._live, state, orders)

    @functools.cached_property
    def launches(self) -> Sequence[Launch]:  # type: ignore[override]
        # The server knows a line only by its file's name, without the folder.
        lines = {(*encode_source(x.source),): x.source for x in self.graph.nodes if x.source}
        found = []
        for name, kinds, sources, *costs in self.program().description["launches"]:
            known = [lines[x] for x in map(tuple, sources) if x in lines]
            found.append(Launch(name, tuple(kinds), tuple(known), *costs))
        return found

    def listing(self) -> str:
        return self.program().description["listing"]

    def time_launches(self) -> list[float] | None:
        return self.program().time_launches()


def create(name: str) -> Backend:
    return RemoteBackend(Address.parse(name.removeprefix("remote:")), Options())
