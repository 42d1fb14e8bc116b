"""What a server allows each client."""

from __future__ import annotations

from typing import NamedTuple


class Limits(NamedTuple):
    """Each field is the option of `wholestep serve` that has its name."""

    max_clients: int
    max_graph_mb: int
    max_memory_mb: int
    max_seconds: int

    @property
    def memory(self) -> str:
        return f"the limit of {self.max_memory_mb} MB for each client (--max-memory-mb)"
