"""Named dimensions for the tensors and ints that a step finds in objects, such as a cache's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ir.errors import CaptureError
from ..ir.program.origins import Field, Found, Leaf, Slot
from ..ir.program.signature import Rebound, Signature
from ..ir.program.trees import Constant, TensorArgument, TensorAt
from ..ir.sizes import names_in
from .binding.fields import ITSELF
from .binding.trees import plain_attributes
from .context import suspended
from .session import Session
from .shapes.named_sizes import NamedSizes
from .tracing.outer import Outer


class SizedSlots:
    """A real tensor tells its real shape, so the step gets a stand-in, as for an argument."""

    def __init__(
        self, session: Session, named: NamedSizes, argument: Callable[[Tensor, Leaf, str], Tensor]
    ) -> None:
        self._session, self._named, self._argument = session, named, argument
        self.numbers: dict[tuple[Outer, Any], int] = {}
        self.arguments: list[Rebound] = []
        self.leaves: dict[int, Leaf] = {}
        self._stand_ins: dict[int, Tensor] = {}

    def seen(self, outer: Outer, key: Any, value: Any) -> Any:
        if type(value) is int and not (type(key) is Field and key.is_computed):
            size = self._named.number_of(value, outer.label_of(key))
            if size is not None:
                self.numbers[outer, key] = size
                return self._named.for_python(size)
        elif type(value) is Tensor:
            if id(value) not in self._session.tracer.state.known:
                with suspended():
                    self._add(value, outer.label_of(key))
            return self._stand_ins.get(id(value))
        return None

    def int_argument(self, value: Any, place: Found) -> Any:
        """What the step gets for an int among its arguments. None if that is no size."""
        size = self._named.number_of(value, place.label) if type(value) is int else None
        if size is None:
            return None
        self.arguments.append(Rebound(Slot(place, ITSELF, place.label), Constant(int, size)))
        return self._named.for_python(size)

    def _add(self, tensor: Tensor, label: str) -> None:
        # A stand-in would lack the tensor's place in autograd, and the objects noted on it.
        is_data = not tensor.requires_grad and vars(tensor).keys() <= {*plain_attributes(tensor)}
        if is_data and names_in(self._named.shape_of(tuple(tensor.shape), label, label)):
            leaf = self.leaves[id(tensor)] = Leaf(-1)
            self._stand_ins[id(tensor)] = self._argument(tensor, leaf, label)

    def require_one_route(self, signature: Signature) -> None:
        """Raises if the step has also had the real tensor, whose sizes it takes to be fixed."""
        tracer, externals = self._session.tracer, self._session.memory.externals
        trees = (x.tree for x in signature.rebound)
        in_slots = {x.position for x in trees if isinstance(x, TensorArgument | TensorAt)}
        for leaf, real in tracer.arguments.values():
            is_used = externals.find(real) or id(real) in tracer.containers.touched_tensors
            is_twice = leaf.index < 0 or (is_used and leaf.index in in_slots)
            if is_twice and leaf in self._named.views:
                name = tracer.state.label_of(real)
                raise CaptureError(f"the step reaches {name} in two ways")
