"""The first level: a call as one graph, whose Python runs only at capture."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from typing import Any

from .capture.binding.trees import Flattened
from .capture.dynamic.cases import capture_dynamic
from .capture.frames import raised_at, user_source
from .capture.function import capture_call
from .compilation import MAX_CAPTURES_KEPT, Compilation
from .ir.errors import (
    CaptureError,
    CheckFailedError,
    IndexOutOfRangeError,
    UnsupportedOpError,
    WholestepError,
    WholestepWarning,
)
from .ir.program.guards import MismatchError
from .runtime.cache.compiler import Compiler
from .runtime.call.lock import compiling
from .runtime.progress import progress
from .settings import Settings
from .splits import NotWhole, Split

logger = logging.getLogger("wholestep")
CAPTURES_BEFORE_WARNING = 12


class Whole(Compilation):
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        settings: Settings,
        compiler: Compiler | None = None,
        is_piece: bool = False,
    ) -> None:
        """A piece is part of a call whose Python runs, where any error is left to eager."""
        super().__init__(name, settings, settings.dynamic is not None, compiler)
        self.function, self.is_piece = function, is_piece
        self._refusal: Split | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the call. Or raises NotWhole, having changed nothing."""
        try:
            return self._call(args, kwargs)
        except (CheckFailedError, IndexOutOfRangeError) as failed:
            if not self.is_piece:
                raise
            raise NotWhole(Split.of(failed)) from None

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            call = self.flatten(args, kwargs)
        except CaptureError as refusal:
            raise self._not_whole(refusal) from None
        try:
            return self.variants.call_compiled(call)
        except MismatchError:
            if self._refusal is not None and not self.variants.templates:
                raise NotWhole(self._refusal) from None
        with compiling():  # Another thread may have compiled the variant meanwhile.
            try:
                return self.variants.call(call, self.specialize)
            except MismatchError as mismatch:
                cause = str(mismatch)
            if self._refusal is not None:
                raise NotWhole(self._refusal)
            return self._capture_and_call(args, kwargs, cause)

    def _capture_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str) -> Any:
        name, variants = self.name, self.variants
        logger.info("capturing %s: %s", name, cause)
        if self.captures + 1 == CAPTURES_BEFORE_WARNING and not self.is_piece:
            warnings.warn(
                f"{name} is being captured for the {CAPTURES_BEFORE_WARNING}th time, now because "
                f"{cause}. Pad inputs to a few shapes, and pass changing numbers as tensors. "
                "ws.explain lists every cause.",
                WholestepWarning,
                stacklevel=6 if self.settings.shard is None else 7,
            )
        what = self.function, args, kwargs, self.settings.options.max_nodes
        dynamic = self.settings.dynamic
        try:
            try:
                with progress(f"capturing {name}"):
                    if dynamic is None:
                        captured = capture_call(*what, differentiable=True)
                    else:
                        graph = capture_dynamic(*what, dynamic, strict=False, differentiable=True)
                        variants.templates = [graph, *variants.templates[: MAX_CAPTURES_KEPT - 1]]
                        captured = graph.fit(Flattened(args, kwargs))
            except (CaptureError, UnsupportedOpError) as refusal:
                if self.settings.is_whole:
                    raise
                raise self._given_up(refusal) from None
            except Exception as error:
                if not self.is_piece:
                    raise
                failure = CaptureError(f"capture raised {error!r}.", raised_at(error))
                raise self._given_up(failure) from None
            caller = variants.add(self.compiled(captured, any_strides=dynamic is not None))
            self.count_capture(cause)
            return caller.call(Flattened(args, kwargs))
        except MismatchError as mismatch:
            changed = CaptureError(
                f"capturing {name} changed what its own graph depends on: {mismatch}. "
                "Make that change before the step.",
                user_source(),
            )
            raise self._given_up(changed) from None

    def _not_whole(self, refusal: WholestepError) -> Exception:
        return refusal if self.settings.is_whole else NotWhole(Split.of(refusal))

    def _given_up(self, refusal: WholestepError) -> Exception:
        """What to raise for a refused capture. Later calls are not captured."""
        if isinstance(error := self._not_whole(refusal), NotWhole):
            self._refusal = error.split
        return error
