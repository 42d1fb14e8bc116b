"""The tensors that user code handles during capture."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import internals
from ..context import StandIn, active, outside_scope
from ..recording.host_values import no_value
from ..recording.recorder import Recorder
from .cells import Place

_OUR_ATTRIBUTES = ("place", "recorder", "capture_id", "made_at")


class CapturedTensor(StandIn):
    """Has eager's shape, strides, type and device, takes part in autograd, and holds no data."""

    place: Place
    recorder: Recorder
    capture_id: int

    __torch_function__ = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(map(internals.is_wrapper, types)):
            return NotImplemented  # The wrapper comes next, and runs ops on its plain tensors.
        # During its capture the dispatch mode takes every other op, so this is outside it.
        raise outside_scope(next((x.made_at for x in args if isinstance(x, cls)), None))

    def _unreadable(self, *_: Any, **__: Any) -> Any:
        raise no_value(self.capture_id, self.made_at)

    numpy = data_ptr = __array__ = __dlpack__ = __reduce_ex__ = _unreadable

    def noted(self) -> dict[str, Any]:
        """The attributes that Python code has put on it."""
        return {name: x for name, x in vars(self).items() if name not in _OUR_ATTRIBUTES}

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self.recorder.shows_values:
            self._unreadable()
        return (
            f"CapturedTensor({self.capture_id}, shape={self.place.view.shape}, dtype={self.dtype})"
        )

    def __format__(self, spec: str) -> str:
        return self._unreadable() if spec else repr(self)


def _readable_in_its_scope(name: str) -> Any:
    def read(tensor: CapturedTensor) -> Any:
        if active.recorder is not tensor.recorder:
            raise no_value(tensor.capture_id, tensor.made_at)
        return getattr(Tensor, name)(tensor)

    return read


for _name in ("item", "tolist", "__bool__", "__float__", "__int__", "__complex__", "__index__"):
    setattr(CapturedTensor, _name, _readable_in_its_scope(_name))
