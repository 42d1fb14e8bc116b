"""Names the sizes that are seen to change, with no word from the user."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager

from torch import Tensor

from ...ir.errors import CaptureError
from ...ir.program.origins import Fixed
from ...ir.program.program import Program
from ...ir.program.trees import Constant, TensorArgument
from ...ir.sizes import example_of, named_dim
from ...ir.sizes.dimensions import Dimensions, NamedAxis
from ...ir.sizes.expressions import compute
from ...ir.types import Shape
from ..binding.captured import CapturedGraph
from ..binding.trees import Flattened
from ..frames import raised_at
from ..recording.recorder import Recorder
from ..shapes.named_sizes import NamedSizes
from .cases import with_dimensions
from .graph import DynamicGraph, dimensions_of
from .observed import Observed, Place

logger = logging.getLogger("wholestep")
_KINDS_KEPT = 64
Record = Callable[[NamedSizes | None], CapturedGraph]


class AutomaticNames:
    """The dimensions that one function gets. Each of its captures goes through `capture`."""

    def __init__(self) -> None:
        self._observed: dict[Hashable, Observed] = {}
        self.obstacle = ""
        """Why a size that has changed is fixed in the latest capture, if one is."""

    def capture(self, call: Flattened, record: Record) -> CapturedGraph:
        """A `DynamicGraph` if a size has changed, and capture can carry a name for it."""
        observed = self._for_kind_of(call)
        shapes = (enumerate(x.shape) for x in call.tensors)
        given = ((Place(i, axis), size) for i, shape in enumerate(shapes) for axis, size in shape)
        if observed.has_slots or any(observed.is_to_be_named(*x) for x in given):
            captured, tied = _capture_named(observed, record)
        else:
            captured, tied = record(None), {}
        sizes = dict(_sizes_in(captured))
        observed.has_slots |= any(type(x.owner) is str for x in sizes.keys() - observed.given_up)
        observed.note(dict(_sizes_of_state(captured.program)) | sizes, tied)
        self.obstacle = next(iter(tied.values()), observed.obstacle)
        return captured

    def _for_kind_of(self, call: Flattened) -> Observed:
        kind = tuple((x.ndim, x.dtype) for x in call.tensors)
        if kind not in self._observed and len(self._observed) == _KINDS_KEPT:
            del self._observed[next(iter(self._observed))]
        return self._observed.setdefault(kind, Observed())


def _capture_named(observed: Observed, record: Record) -> tuple[CapturedGraph, dict[Place, str]]:
    """The capture, and the places whose names it has tied to one size."""
    naming = _Naming(observed)
    try:
        captured = record(naming)
        if not naming.example:
            return captured, {}
        graph = naming.finished(captured)
        return graph, naming.tied_by(dimensions_of(graph))
    except Exception as error:
        if not naming.example:
            raise
        logger.info("a named size could not be carried", exc_info=True)
        problem = str(error).partition("\n")[0]
        where = f" at {line}" if (line := raised_at(error)) else ""
        cause = f"a named size raised {type(error).__name__}{where}: {problem}"
    static = record(None)  # If the error is the step's own, this raises it too.
    observed.given_up.update(naming.names)
    observed.obstacle = cause
    return static, {}


def _sizes_of_state(program: Program) -> Iterator[tuple[Place, int]]:
    """Such a tensor may turn out to be one of many, as the first cache that a model is given."""
    for x in program.tensors:
        if isinstance(x.origin, Fixed) and type(x.origin.tensor) is Tensor:
            yield from ((Place(x.name, i), size) for i, size in enumerate(x.metadata.shape))


def _sizes_in(captured: CapturedGraph) -> Iterator[tuple[Place, int]]:
    signature = captured.program.signature
    tensors: list[tuple[int | str, TensorArgument]]
    tensors = [(x.position, x) for x in signature.tensor_arguments()]
    for slot, tree in signature.rebound:
        if isinstance(tree, TensorArgument):
            tensors.append((slot.label, tree))
        elif isinstance(tree, Constant) and tree.type is int:
            yield Place(slot.label, None), example_of(tree.value)
    for owner, tensor in tensors:
        yield from ((Place(owner, i), example_of(size)) for i, size in enumerate(tensor.shape))
    yield from ((Place(label, None), value) for label, value in captured.fixed_ints.items())


class _Naming(NamedSizes):
    """Gives out names as one recording meets the sizes, since it finds some only as it runs.

    A size that has kept its distance from one that has a name, as a mask is one longer than the
    cache that it is for, gets none of its own. Each further name would multiply the ranges.
    """

    def __init__(self, observed: Observed) -> None:
        super().__init__((), {}, ())
        self._observed = observed
        self.example: dict[str, int] = {}
        self.names: dict[Place, str] = {}
        """The dimension that each named size is computed from."""
        self._sources: dict[str, Place] = {}
        """The place at which each dimension was first met."""

    def active(self, recorder: Recorder) -> AbstractContextManager[None]:
        _Naming.__init__(self, self._observed)  # A capture may start again, with other arguments.
        return super().active(recorder)

    def shape_of(self, shape: Shape, owner: int | str, label: str) -> Shape:
        places = ((Place(owner, axis), size) for axis, size in enumerate(shape))
        return tuple(self._size(x, size, f"{label}.shape[{x.axis}]") for x, size in places)

    def number_of(self, value: int, label: str) -> int | None:
        place = Place(label, None)
        return self._size(place, value, label) if self._observed.knows(place) else None

    def _size(self, place: Place, size: int, label: str) -> int:
        if not self._observed.is_to_be_named(place, size):
            return size
        for name, source in self._sources.items():
            distance = size - self.example[name]
            if self._observed.keeps_distance(place, source, distance):
                break
        else:
            name, distance = label, 0
            while name in self.example:  # The tensors in one list have one label.
                name += "'"
            self._sources[name], self.example[name] = place, size
        self.names[place] = name
        named = named_dim(name, self.example[name]) + distance
        self.facts.decide(compute("le", 1, named))
        return named

    def finished(self, captured: CapturedGraph) -> DynamicGraph:
        case = with_dimensions(captured, self, [*self._axes_in(captured.program)], self.example)
        # As with fixed sizes, another order in memory gets its own capture, with eager's strides.
        return DynamicGraph([case], self.example, is_automatic=True, any_strides=self.has_gaps)

    def tied_by(self, dimensions: Dimensions) -> dict[Place, str]:
        fixed = {name for name, (low, high) in dimensions.limits().items() if low == high}
        last = {name: x for x in dimensions.constraints for name in x.condition.names}
        return {
            x: f"capture assumed {last[name]}" for x, name in self.names.items() if name in fixed
        }

    def _axes_in(self, program: Program) -> Iterator[NamedAxis]:
        """Only the source of each dimension. The signature ties the other sizes to it."""
        signature = program.signature
        shapes = {leaf.index: view.shape for leaf, view in self.views.items()}
        trees = [*signature.tensor_arguments(), *(x.tree for x in signature.rebound)]
        # Found by what they hold, since the slots of two objects may have one label.
        unread = {name: named_dim(name, size) for name, size in self.example.items()}
        for position, tree in enumerate(trees):
            number = (tree.value,) if isinstance(tree, Constant) else ()
            sizes = shapes.get(tree.position, ()) if isinstance(tree, TensorArgument) else number
            for axis, size in enumerate(sizes):
                if unread.get(name := str(size)) is size:
                    del unread[name]
                    yield NamedAxis(position, axis, name, name.partition(".shape")[0])
        if unread:
            raise CaptureError(f"the step reaches {min(unread)} by a way that no call looks up")
