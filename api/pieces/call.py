"""One call of a function that is not one graph."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import torch
from torch import nn

from ..budget import SETTLED_AFTER
from ..capture.autodiff.internals import any_saved_tensor_hooks, backward_pass_id
from ..capture.frames import user_source
from ..capture.work import counter
from ..ir.temporary import temporarily
from ..splits import Split
from ..whole import Whole
from . import internals
from .catalogue import Catalogue
from .record import Record, Shares
from .routing import Args, Function, Kwargs, eagerly, thread
from .running import enclosing


class Pieces:
    """The second level of one compiled function."""

    def __init__(self, whole: Whole) -> None:
        self.catalogue, self.shares = Catalogue(whole), Shares()
        self.last: Record | None = None
        """That of the last call. None if it was one graph."""
        self._function = whole.function
        self._idle_calls = 0
        """How many calls in a row have run nothing compiled."""

    @property
    def are_idle(self) -> bool:
        """Whether so many calls have run nothing compiled that routing would only cost time."""
        return self._idle_calls >= SETTLED_AFTER

    def call(self, split: Split, args: Args, kwargs: Kwargs, needs_eager: bool) -> Any:
        record, outer = Record(split), (enclosing.record, thread.router)
        try:
            enclosing.record, thread.router = record, None
            if needs_eager:
                return self._function(*args, **kwargs)
            return self._in_pieces(record, args, kwargs)
        finally:
            (enclosing.record, thread.router), self.last = outer, record
            is_idle = not (record.ran or record.was_timed or needs_eager)
            self._idle_calls = self._idle_calls + 1 if is_idle else 0
            if enclosing.record is not None:
                enclosing.record.absorb(record)

    def _in_pieces(self, record: Record, args: Args, kwargs: Kwargs) -> Any:
        catalogue = self.catalogue
        catalogue.calls += 1
        directs = list(catalogue.called_directly.values())
        call = thread.router = _Call(catalogue, record, self._function, sys._getframe())
        try:
            for direct in directs:
                direct.insert()
            if self.shares.is_wanted:
                return self._counted(call, args, kwargs)
            result = self._function(*args, **kwargs)
            self.shares.uncounted(record)
            return result
        finally:
            call.frame = None
            for direct in directs:
                direct.remove()

    def _counted(self, call: _Call, args: Args, kwargs: Kwargs) -> Any:
        if (work := counter.running()) is None:  # Otherwise an enclosing call is counting too.
            work = call.work = counter.WorkCounter()
            work.start()
        compiled, eager = work.compiled, work.eager
        try:
            result = self._function(*args, **kwargs)
        finally:
            call.stop_counting()
        self.shares.counted(call.record, work.compiled - compiled, work.eager - eager)
        return result


class _Call:
    """Decides how each module and optimizer runs, while the function's Python is running."""

    def __init__(
        self, catalogue: Catalogue, record: Record, function: Function, frame: types.FrameType
    ) -> None:
        self._catalogue, self.record, self._function = catalogue, record, function
        self.frame: types.FrameType | None = frame
        self.work: counter.WorkCounter | None = None
        self._backward_pass = backward_pass_id()
        self._in_function = internals.in_custom_function()

    def stop_counting(self) -> None:
        if self.work is not None:
            self.work.stop()
            self.work = None

    def forward(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        is_refused = module is self._function and internals.only_calls_forward(module)
        if is_refused or _is_one_op(module):
            return forward(*args, **kwargs)
        in_function, in_backward = internals.in_custom_function(), backward_pass_id()
        is_hooked = any_saved_tensor_hooks()
        if is_hooked and in_backward != self._backward_pass:
            return eagerly(forward, args, kwargs)  # It repeats a `checkpoint` that ran eagerly.
        if is_hooked:
            self._follow_checkpoints()
        # A custom function's backward pass may run the module again, with the same random state,
        # and after this call has returned. Only eager's draws would be the same both times.
        may_draw = in_function == self._in_function and in_backward == self._backward_pass
        if self.work is not None and self.work.is_full and self.work is counter.running():
            self.stop_counting()
        catalogue = self._catalogue
        known = len(catalogue.pieces)
        if (piece := catalogue.for_forward(module, forward, may_draw)) is None:
            self._note_fleeting(module)
            return eagerly(forward, args, kwargs)
        if len(catalogue.pieces) != known and self.frame is not None:
            catalogue.find_direct_calls(self.frame, _Call.forward.__code__)
            catalogue.called_directly.pop(id(getattr(self._function, "__self__", None)), None)
        if is_hooked:
            piece.never_time()
        return piece.run(self.record, args, kwargs)

    def step(self, step: Function, args: Args, kwargs: Kwargs) -> Any:
        optimizer, *others = *args, *kwargs.values()
        closure = others[0] if len(others) == 1 and kwargs.keys() <= {"closure"} else None
        has_plain_closure = closure is not None and _calls_closure_first(optimizer, step)
        if any(x is not None for x in others) and not has_plain_closure:
            self._note(
                f"{type(optimizer).__name__}.step runs eagerly, around compiled modules, since it "
                "decides when to call its closure. Nothing needs to change."
            )
            return step(*args, **kwargs)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (piece := self._catalogue.for_step(optimizer, step)) is None:
            self._note_fleeting(optimizer)
            result = step(optimizer)
        else:
            result = piece.run(self.record, (), {})
        return result if closure is None else loss

    def _follow_checkpoints(self) -> None:
        """Has each enclosing `checkpoint` recompute in pieces too."""
        frame: types.FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.frame:
            saved = internals.checkpoint_in(frame)
            if saved and type(saved.recompute_fn) is not functools.partial:
                saved.recompute_fn = functools.partial(self._recompute, saved.recompute_fn)
            frame = frame.f_back

    def _recompute(self, recompute: Function, *args: Any) -> Any:
        """It runs in a backward pass, which may come after this call has returned."""
        call = _Call(self._catalogue, self.record, self._function, sys._getframe())
        try:
            with temporarily(thread, "router", call):
                return recompute(*args)
        finally:
            call.frame = None

    def _note_fleeting(self, owner: object) -> None:
        self._note(
            f"the function keeps meeting a new {type(owner).__name__}, which runs eagerly. Make it "
            "once, outside the function."
        )

    def _note(self, cause: str) -> None:
        self.record.splits[Split(cause, user_source())] = None


def _is_one_op(module: nn.Module) -> bool:
    """Whether it is an activation, a loss or the like of torch's own, with nothing to fuse."""
    parameters, _, children = internals.parts_of(module)
    return not (parameters or children) and type(module).__module__.startswith("torch.nn.")


def _calls_closure_first(optimizer: object, step: Function) -> bool:
    """torch's optimizers call it once, before all else, and return what it has returned."""
    is_torchs = step.__module__.startswith("torch.optim.")
    return is_torchs and not isinstance(optimizer, torch.optim.LBFGS)
