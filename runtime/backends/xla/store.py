"""A loaded program's tensors, which stay on an accelerator between calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ....ir.errors import StateLostError
from ....ir.types import Array
from ...backend import ArrayCall, Backend, Store
from . import dlpack


class AcceleratorStore(Store):
    def __init__(self, arrays: dict[str, Array], device: Any, backend: Backend) -> None:
        """`backend` donates written state, so that XLA updates it in place."""
        self.backend, self._is_lost = backend, False
        with jax.enable_x64(True):
            self._held = jax.device_put(arrays, device, may_alias=False)
        jax.block_until_ready(self._held)  # The file may be unmapped after this.
        arrays.clear()

    def _require_state(self) -> None:
        if self._is_lost:
            raise _state_lost()

    def read(self, name: str) -> Array:
        self._require_state()
        return np.array(self._held[name])

    def bind(self, executable: Any, names: Sequence[str]) -> ArrayCall:
        """`executable` is one that `backend` has compiled."""
        held, written = self._held, [names[number] for number in executable.written]

        def call(arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
            self._require_state()
            state = [held[name] for name in names]
            try:
                # A fault shows only in the results, and has to be found before they become state.
                results = jax.block_until_ready(executable.call([*arguments, *state], numbers))
            except Exception as error:
                self._is_lost = any(held[name].is_deleted() for name in written)
                if self._is_lost:
                    raise _state_lost() from error
                raise
            held.update(zip(written, results, strict=False))
            outputs = results[len(written) :]
            if any(map(dlpack.is_on_gpu, arguments)):
                return dlpack.copy_out([], outputs)
            return [*map(np.array, jax.device_get(outputs))]

        return call


def _state_lost() -> StateLostError:
    return StateLostError(
        "the accelerator failed in the middle of a step, and this program's state is lost, since "
        "it was being updated in place. Load the program again."
    )
