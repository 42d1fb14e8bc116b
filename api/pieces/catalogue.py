"""The pieces that one compiled function has met."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..capture.binding.captured import CapturedGraph
from ..capture.context import active
from ..capture.frames import user_source
from ..capture.tracing.code_kinds import relay
from ..capture.tracking.trackers import current_trackers
from ..ir.program.origins import Seed
from ..runtime.call.caller import Caller
from ..splits import NotWhole, Split
from ..whole import Whole
from .piece import Piece
from .routing import Args, Function, Kwargs, RoutedForward

_CALLS_THAT_BRING_MODULES = 3
_MODULES_OF_A_CLASS = 512
_SIGHTINGS = 8
_IDLE_CALLS = 1024


class _Drawless(Whole):
    """Is refused for good once a capture draws random numbers."""

    _split: Split | None = None

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if self._split is not None:
            raise NotWhole(self._split)
        return super().call(args, kwargs)

    def compiled(self, captured: CapturedGraph, any_strides: bool) -> Caller:
        if any(isinstance(number, Seed) for number in captured.program.numbers):
            self._split = Split(
                f"{self.name} draws random numbers inside a custom autograd function, which may "
                "run it again. For checkpoint, pass use_reentrant=False.",
                user_source(),
            )
            raise NotWhole(self._split)
        return super().compiled(captured, any_strides)


class Catalogue:
    def __init__(self, whole: Whole) -> None:
        """`whole` is the compiled function's. Equal layers share code through its compiler."""
        self._compiler = whole.compiler
        self._settings = whole.settings
        if self._settings.dynamic:  # It names axes of the function's own arguments.
            self._settings = replace(self._settings, dynamic=None)
        self.calls = 0
        self.pieces: dict[Hashable, Piece] = {}
        self.called_directly: dict[int, RoutedForward] = {}
        """For the modules whose `forward` the function calls by that name, by their ids."""
        self._arrivals: dict[type, list[int]] = collections.defaultdict(list)
        """The call in which each module of a class was first met."""
        self._sightings = WeakIdKeyDictionary()

    def start_from(self, other: Catalogue) -> None:
        """Takes over its variants, and adds none to it."""
        for key, piece in other.pieces.items():
            copy = self._add(key, piece.original, piece.owner, piece.whole.name, type(piece.whole))
            share_variants(piece.whole, copy.whole)
        self.called_directly |= other.called_directly

    def for_forward(self, module: nn.Module, forward: Function, may_draw: bool) -> Piece | None:
        """None for a module that may well be gone after this call."""
        key = forward if type(forward) is types.MethodType else id(forward), may_draw
        if (piece := self.pieces.get(key)) is None:
            if self._may_be_fleeting(module, forward):
                return None
            kind = Whole if may_draw else _Drawless
            piece = self._add(key, forward, module, type(module).__name__, kind)
        piece.last_call = self.calls
        return piece

    def for_step(self, optimizer: Optimizer, step: Function) -> Piece | None:
        key = bound = types.MethodType(step, optimizer)
        if (piece := self.pieces.get(key)) is None:
            if self._may_be_fleeting(optimizer, bound):
                return None
            recorded = types.MethodType(_recorded(step), optimizer)
            piece = self._add(key, recorded, optimizer, f"{type(optimizer).__name__}.step")
        piece.last_call = self.calls
        return piece

    def _add(
        self, key: Hashable, function: Function, owner: object, name: str, kind: type[Whole] = Whole
    ) -> Piece:
        # A piece keeps its module alive, so those that the program has replaced have to go.
        for old, idle in list(self.pieces.items()):
            if self.calls - idle.last_call > _IDLE_CALLS:
                self.pieces.pop(old, None)
                self.called_directly.pop(id(idle.owner), None)
        self._arrivals[type(owner)].append(self.calls)
        whole = kind(function, name, self._settings, self._compiler, is_piece=True)
        return self.pieces.setdefault(key, Piece(whole, owner))

    def _may_be_fleeting(self, owner: object, function: Function) -> bool:
        """If the function keeps making new ones of this class, each has to show that it lasts."""
        arrivals = self._arrivals[type(owner)]
        are_few = len({*arrivals, self.calls}) <= _CALLS_THAT_BRING_MODULES
        if are_few and len(arrivals) < _MODULES_OF_A_CLASS:
            return False
        # By identity alone: holding a bound method would keep its module alive.
        identity = id(getattr(function, "__func__", function))
        seen, calls = self._sightings.get(owner, (None, []))
        calls = [*calls, self.calls] if seen == identity else [self.calls]
        self._sightings[owner] = identity, calls
        return len(set(calls)) < 2 and len(calls) < _SIGHTINGS

    def find_direct_calls(self, outermost: types.FrameType, routed: types.CodeType) -> None:
        """Notes each module whose `forward` is running, and was not called by `routed`."""
        frame: types.FrameType | None = sys._getframe(1)
        running: dict[int, nn.Module] = {}
        known = set()
        while frame is not None and frame is not outermost:
            code = frame.f_code
            if code is routed:
                known.add(id(frame.f_locals["module"]))
            elif code.co_name == "forward" and code.co_argcount:
                module = frame.f_locals.get(code.co_varnames[0])
                if isinstance(module, nn.Module):
                    running[id(module)] = module
            frame = frame.f_back
        for key in running.keys() - known - self.called_directly.keys():
            if len(self.called_directly) < _MODULES_OF_A_CLASS:
                self.called_directly[key] = RoutedForward(running[key])


def share_variants(source: Whole, copy: Whole) -> None:
    copy.device = source.device
    copy.variants.callers = list(source.variants.callers)
    copy.variants.templates = source.variants.templates


def _recorded(step: Function) -> Function:
    @relay
    def recorded_step(optimizer: Optimizer) -> Any:
        if active.recorder is None:
            return step(optimizer)
        return current_trackers().optimizers.step_without_hooks(optimizer, step)

    return recorded_step
