"""One module's forward pass, or one optimizer's step, within a call whose Python runs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..capture.frames import user_source
from ..capture.work import counter
from ..splits import NeedsEager, NotWhole, Split
from ..whole import Whole
from .race import Race
from .record import Record
from .routing import Args, Kwargs, eagerly
from .running import as_piece, call_whole


class Piece:
    def __init__(self, whole: Whole, owner: object) -> None:
        """`owner` is the module or the optimizer."""
        self.original, self.whole, self.owner = whole.function, whole, owner
        self.last_call = 0
        """The number of the latest call of the compiled function that ran it."""
        self._races: dict[Hashable, Race] = {}
        self._losses: dict[Race, Split] = {}
        self._was_refused = False
        settings = whole.settings
        # Eager would not keep the promises of these two.
        self._may_race = settings.autodiff is None and not settings.options.check_nan

    def run(self, record: Record, args: Args, kwargs: Kwargs) -> Any:
        """Runs it compiled. If it is refused its Python runs, and the modules in it are tried."""
        race = self._race_for(args, kwargs)
        if race.loss is not None:
            record.splits[self._loss_of(race)] = None
            return eagerly(self.original, args, kwargs)
        # The pieces inside a refused module go first, since it is timed with them.
        is_due = not race.is_over and race.is_due(self.last_call, 1 + self._was_refused)
        if not is_due or counter.running() is not None:
            return self._compiled_or_split(record, args, kwargs)
        record.was_timed = True
        if race.is_eagers_turn:
            return race.timed(lambda: eagerly(self.original, args, kwargs), is_eager=True)
        return race.timed(lambda: self._compiled_or_split(record, args, kwargs), is_eager=False)

    def never_time(self) -> None:
        """For a forward pass that is run twice, and has to go the same way both times."""
        self._may_race = False
        for race in self._races.values():
            race.is_over = True

    def _compiled_or_split(self, record: Record, args: Args, kwargs: Kwargs) -> Any:
        try:
            return as_piece(record, call_whole, self.whole, args, kwargs)
        except NotWhole as refusal:
            record.splits[refusal.split], needs_eager = None, isinstance(refusal, NeedsEager)
        self._was_refused = True
        if needs_eager:
            return eagerly(self.original, args, kwargs)
        return self.original(*args, **kwargs)

    def _race_for(self, args: Args, kwargs: Kwargs) -> Race:
        size = 0
        for value in args or kwargs.values():
            if type(value) is Tensor:
                size = value.numel().bit_length()
                break
        key = size, torch.is_grad_enabled(), getattr(self.owner, "training", None)
        if (race := self._races.get(key)) is None:
            race = self._races[key] = Race(self.last_call)
            race.is_over = not self._may_race
        return race

    def _loss_of(self, race: Race) -> Split:
        if race not in self._losses:
            self._losses[race] = Split(
                f"{self.whole.name} took {race.loss:.1f} times as long compiled, so it runs "
                "eagerly. Make the code around it one graph, or give it larger inputs.",
                user_source(),
            )
        return self._losses[race]
