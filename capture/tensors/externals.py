"""The tensors from outside that a step reaches. They become the graph's inputs."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.ops import strided
from ...ir.program import turns
from ...ir.program.origins import Origin
from .. import internals
from ..binding.aliasing import Span, SpanIndex
from ..frames import user_source
from .cells import External


class Externals:
    """All externals of one capture. Keeps those that share memory consistent with each other."""

    def __init__(self) -> None:
        self.all: list[External] = []
        self.offset_matters: set[External] = set()
        """Those whose storage offset the graph depends on, so that it has to be guarded."""
        self.strides_matter = False
        """Whether the step has asked for the strides of one."""
        self._spans: SpanIndex[External] = SpanIndex()
        self._by_id: dict[int, External] = {}
        self._autograd_state: list[tuple[Tensor, int | None, bool]] = []

    def find(self, tensor: Tensor) -> External | None:
        """The external for a real tensor that the step has used directly."""
        return self._by_id.get(id(tensor))

    def within(self, array: np.ndarray) -> list[External]:
        return self._spans.overlapping(Span(*np.lib.array_utils.byte_bounds(array)))

    def add(self, external: External) -> External:
        self.all.append(external)
        if external.span is not None:
            for other in self._spans.overlapping(external.span):
                if other.written:
                    propagate_write(other, external)
            self._spans.add(external.span, external)
        return external

    def add_real(self, tensor: Tensor, origin: Origin) -> External:
        turns.watch(tensor)
        external = self._by_id[id(tensor)] = self.add(External.of(tensor, origin))
        self._autograd_state.append((tensor, internals.version(tensor), tensor.grad_fn is None))
        return external

    def note_write(self, external: External) -> list[External]:
        """Marks `external` as written, and returns the other externals that share its memory."""
        if external.read_only:
            raise CaptureError(
                "the step writes to a tensor whose elements overlap in memory, such as an "
                "expanded one. Pass a .clone() of it instead.",
                user_source(),
            )
        external.written = True
        sharing = [] if external.span is None else self._spans.overlapping(external.span)
        return [other for other in sharing if other is not external]

    def running_statistics(self) -> set[External]:
        """Those that only batch norm has written, which does not raise their version counters.

        Eager saves them for backward, and would take a raised counter for a forbidden write.
        """
        found = set()
        for tensor, version, _ in self._autograd_state:
            external = self._by_id[id(tensor)]
            source = external.cell.contents.source if external.written else None
            if source and "batch_norm" in source.op and internals.version(tensor) == version:
                found.add(external)
        return found

    def restore(self) -> None:
        """Undoes the version bumps and `grad_fn`s of in-place ops, which never really ran."""
        for tensor, version, had_no_history in reversed(self._autograd_state):
            if had_no_history and tensor.grad_fn is not None and not internals.is_view(tensor):
                tensor.detach_()
            if version is not None:
                internals.set_version(tensor, version)


def propagate_write(written: External, other: External) -> None:
    """Makes `other` hold what was stored in the memory that it shares with `written`."""
    assert written.span is not None and other.span is not None
    dtype = written.home.dtype
    distance, misaligned = divmod(written.span.start - other.span.start, dtype.itemsize)
    if other.home.dtype != dtype or misaligned:
        raise CaptureError(
            "the step writes to memory that it also reaches as a tensor of another type. "
            "Pass in only one of the two, and take the other view inside the step.",
            user_source(),
        )
    theirs = other.view._replace(offset=max(-distance, 0))
    ours = written.view._replace(offset=max(distance, 0))
    value = written.home.read()
    if theirs != ours:
        size = max(view.offset + view.span for view in (ours, theirs))
        shared = strided.write(ops.full((size,), 0, dtype), theirs, other.home.read())
        value = strided.read(strided.write(shared, ours, value), theirs)
    other.cell.write(other.home.view, value)
