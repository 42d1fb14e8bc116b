"""What a back end is. A plugin implements these same classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..ir.errors import DeviceError
from ..ir.graph import Graph
from ..ir.options import Options
from ..ir.source import Source
from ..ir.types import Array, Order
from ..ir.value import Value

if TYPE_CHECKING:
    from torch import Tensor

ArrayCall = Callable[[Sequence[Array], Sequence[float]], list[Array]]
"""`BoundExecutable.run` on NumPy arrays."""


class Launch(NamedTuple):
    """One kernel of a call."""

    name: str
    ops: tuple[str, ...]
    """The IR ops that it computes."""
    sources: tuple[Source, ...]
    """The user's lines that they came from, the costliest first."""
    flops: int
    bytes_moved: int
    library: bool = False
    """Whether it is a call of a vendor's library, and not generated code."""
    nodes: tuple[Value, ...] = ()
    """The nodes that it computes, in the graph as the back end's passes left it."""


class BoundExecutable(ABC):
    """Compiled code together with the state that it reads and updates."""

    @abstractmethod
    def run(self, arguments: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Updates the state in place, and returns contiguous tensors that nothing else refers to.

        Arguments may have any strides. They are not written, and do not overlap written state.
        """

    def wants_rebinding(self) -> bool:
        """Whether binding the same state again would now give a faster result."""
        return False


class Executable(ABC):
    fallbacks: Sequence[str] = ()
    """The ops that run on PyTorch's kernels."""
    launches: Sequence[Launch] = ()
    """In the order in which they run. Empty if the back end does not tell."""
    scratch_bytes: int | None = None
    """The memory that a call takes for its temporaries."""
    device_count: int = 1
    timed_sizes: Sequence[float] = ()
    """The last numbers for `time_launches`, if the graph takes sizes at run time."""

    @abstractmethod
    def bind(self, state: Sequence[Tensor], orders: Sequence[Order]) -> BoundExecutable:
        """The graph sees `tensor.permute(order)`. A tensor may be moved to other memory.

        The result is valid while each tensor keeps the address, shape and strides that it has when
        this returns.
        """

    def bind_arrays(self, state: Sequence[Array]) -> ArrayCall:
        """`bind` without torch. The arrays are C-contiguous, and calls update them in place."""
        raise DeviceError("this device runs only on torch tensors. For NumPy arrays, use 'cpu'.")

    def recycle_outputs(self, kind: str) -> None:
        """Says that its outputs, like those of all code of this kind, are freed in every step."""
        return

    def move_arrays(self, state: list[Array]) -> None:
        """May replace entries by copies in memory on which `bind_arrays` gives faster calls."""
        return

    def listing(self) -> str:
        """The generated code, for people to read."""
        return ""

    def time_launches(self) -> list[float] | None:
        """The seconds that each of `launches` takes, on data of its own."""
        return None

    def serialize(self) -> bytes | None:
        """What `Backend.deserialize` takes, or None if this code cannot be stored."""
        return None


class Store(ABC):
    """A loaded program's tensors, by name, wherever they stay between calls."""

    backend: Backend
    """The one whose executables can be bound to these tensors."""
    moves = 0
    """How often tensors have moved. Code that was bound before is then stale."""
    changing: Container[str] = ()
    """The tensors that some call writes. All others keep their contents."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """The tensor's present contents. The array must not be written."""

    def peek(self, name: str) -> Array:
        """`read`, for a small tensor that the host checks before every call."""
        return self.read(name)

    @abstractmethod
    def bind(self, executable: Executable, names: Sequence[str]) -> ArrayCall: ...


class Backend(ABC):
    tensor_devices: Sequence[str] = ("cpu",)
    """The types of torch device whose tensors it can reach."""
    is_thread_safe = False
    """Whether different bindings, even of one executable, may run at once and while it compiles."""
    takes_sizes = False
    """Whether it compiles the padded graphs of `lowering/ranges`, which serve a range of sizes."""
    makes_checks = False
    """Whether `compile` takes graphs with checks. If one fails, a run leaves the state as it was.

    Such a run's last result is the position of that check, or `ALL_PASSED`, on the host."""

    @abstractmethod
    def compile(self, graph: Graph) -> Executable:
        """Unless it `makes_checks`, the runtime has turned those into ordinary values."""

    def claims(self, node: Value) -> bool:
        """Whether a padded attention node gets a kernel of its own."""
        return False

    def computes_padding(self, node: Value) -> bool:
        """Whether it would run a costly node at its padded sizes, so that ranges must be narrow."""
        return False

    def remark(self, graph: Graph) -> str:
        """Anything about how it runs `graph` that a user would not expect. For reports."""
        return ""

    def tuned(self) -> Backend:
        """The back end for `Options(tune=True)`, which may take longer to find faster code."""
        return self

    def configured(self, options: Options) -> Backend:
        """The back end that follows these options."""
        return self.tuned() if options.tune else self

    def for_files(self) -> Backend:
        """The back end for a program that owns its weights, as a loaded one does."""
        return self

    def store(self, arrays: dict[str, Array]) -> Store | None:
        """May take a loaded program's tensors out of `arrays`, into memory of its own."""
        return None

    def code_version(self) -> str | None:
        """Stored code fits wherever this is equal. None if the back end stores no code."""
        return None

    def other_code_versions(self) -> Sequence[str]:
        """Those of more portable code that also runs here, the fastest first."""
        return ()

    def sized_for(self) -> str:
        """What `compile` adapts to besides the version. Code for another value runs, but slower."""
        return ""

    def code_for_file(self, graph: Graph, known: bytes | None) -> bytes | None:
        """The code to save, for any machine with this version. `known` is some that it has made."""
        return known or self.compile(graph).serialize()

    def deserialize(self, graph: Graph, code: bytes) -> Executable:
        """Gives what `compile(graph)` gave. `code` is trusted, and has this `code_version`."""
        return self.compile(graph)
