"""The first level: a call as one graph, whose Python runs only at capture."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any

from .budget import Budget, Refusal
from .capture.binding.captured import CapturedGraph
from .capture.binding.trees import Flattened
from .capture.dynamic.automatic import AutomaticNames
from .capture.dynamic.cases import capture_dynamic
from .capture.dynamic.graph import DynamicGraph
from .capture.frames import raised_at, user_source
from .capture.function import capture_call
from .capture.recording.recorder import Probe
from .capture.rollback import Rollback
from .capture.session import Adaptation, Session
from .capture.tracing.history import History
from .capture.tracking.python_state import reads_so_far
from .compilation import MAX_CAPTURES_KEPT, MAX_SHAPES_KEPT, Compilation
from .handlers import Handlers, WouldCatch
from .ir import collector
from .ir.errors import (
    CaptureError,
    CheckFailedError,
    IndexOutOfRangeError,
    WholestepError,
    WholestepWarning,
)
from .ir.graph import BeyondGraphError
from .ir.program.guards import Guard, MismatchError
from .ir.program.trees import TensorArgument, leaves_of
from .ir.source import Source
from .runtime.backends.torch.tch import interpret
from .runtime.cache.compiler import Compiler
from .runtime.call.caller import Caller
from .runtime.call.lock import compiling
from .runtime.progress import progress
from .runtime.releases import moved_names_explained
from .settings import Settings
from .splits import Doubtful, NotWhole, Split

logger = logging.getLogger("wholestep")
CAPTURES_BEFORE_WARNING = 12
_FAILED_CHECKS = (CheckFailedError, IndexOutOfRangeError)
_ATTEMPTS = 3
"""Another thread may change what a capture has read before its first call, but hardly each time."""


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
        self.history = History(loose_arguments=self.loose_arguments)
        is_automatic = settings.names_sizes and settings.shard is None
        self._automatic = AutomaticNames() if is_automatic else None
        self._budget = Budget(is_piece)
        self._branches_on_data = not settings.is_whole
        self._wasted = 0
        self._is_caught: dict[Source | None, bool] = {}
        """For each line at which a check has failed, whether the step catches that error."""
        self._handlers = Handlers()

    def refuse_if_settled(self) -> Split | None:
        """Counts a call and tells why it splits, if that is not worth asking again."""
        variants = self.variants
        return None if variants.callers or variants.templates else self._budget.take_settled()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of the call. Or raises NotWhole, having changed nothing."""
        if (split := self.refuse_if_settled()) is not None:
            raise NotWhole(split)
        self._budget.calls += 1
        variants = self.variants
        if variants.wasted != self._wasted:
            self._judge_branches()
        try:
            call, tried = self.flatten(args, kwargs), variants.callers
            try:
                return variants.call_compiled(call)
            except MismatchError as mismatch:
                cause = str(mismatch)
            if not variants.templates:
                self._require_budget(cause, call)
            with compiling():
                try:
                    if variants.callers is not tried:  # Another thread has been compiling.
                        return variants.call(call, self.specialize)
                    return variants.call_specialized(call, self.specialize, cause)
                except MismatchError as mismatch:
                    cause = str(mismatch)
                if variants.templates:  # They have been tried first, and cost no capture.
                    self._require_budget(cause, call)
                return self._capture_and_call(args, kwargs, cause, call)
        except _FAILED_CHECKS as failed:
            if failed.follows_sending:
                raise
            needs_python = self.is_piece or isinstance(failed, BeyondGraphError)
            if self.settings.is_whole or not (needs_python or self._catches(failed, args, kwargs)):
                raise
            raise NotWhole(Split.of(failed)) from None
        except CaptureError as refusal:  # An argument that no graph takes.
            if self.settings.is_whole:
                raise
            raise NotWhole(Split.of(refusal)) from None

    def specialize(self, graph: DynamicGraph, call: Flattened) -> Caller:
        caller = super().specialize(graph, call)
        # Where each shape is a compilation, as on XLA, it costs about as much as a capture did.
        if self.settings.dynamic is None and not caller.executable.sizing.numbers:
            self._budget.note_capture(is_new_shape=True)
            if not (self.settings.is_whole or self._budget.allows(is_new_shape=True)):
                self.variants.templates = [x for x in self.variants.templates if x is not graph]
        return caller

    def _is_new_shape(self, call: Flattened) -> bool:
        shapes = _shapes(call.structure)
        return all(_shapes(x.environment.structure) != shapes for x in self.variants.callers)

    def _require_budget(self, cause: str, call: Flattened) -> None:
        if not self.settings.is_whole:
            split = self._budget.split_for(cause, call.structure, self._is_new_shape(call))
            if split is not None:
                raise NotWhole(split)

    def _judge_branches(self) -> None:
        """A run whose branch is not taken is lost. If that is common, Python has to branch."""
        variants = self.variants
        self._wasted = variants.wasted
        if self._budget.is_wasteful(variants.wasted):
            with compiling():
                self._branches_on_data = False
                variants.callers = [x for x in variants.callers if not x.program.graph.has_branches]
                variants.templates = [x for x in variants.templates if not x.ir.has_branches]

    def _capture_and_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str, call: Flattened
    ) -> Any:
        logger.info("capturing %s: %s", self.name, cause)
        if self.captures + 1 == CAPTURES_BEFORE_WARNING and not self.is_piece:
            warnings.warn(
                f"{self.name} is being captured for the {CAPTURES_BEFORE_WARNING}th time, now "
                f"because {cause}. Pad inputs to a few shapes, and keep what changes in tensors. "
                "ws.explain lists every cause.",
                WholestepWarning,
                stacklevel=5 if self.settings.shard is None else 6,
            )
        self._budget.note_capture(self._is_new_shape(call))
        for _ in range(_ATTEMPTS):
            kept, templates = self.variants.callers, self.variants.templates
            try:
                with collector.paused():
                    captured = self._captured(args, kwargs, cause, call)
                    if isinstance(captured, DynamicGraph):
                        caller = super().specialize(captured, self.flatten(args, kwargs))
                        if not captured.is_tied:  # It serves no other size.
                            self.variants.templates = [captured, *templates][:MAX_CAPTURES_KEPT]
                        self.variants.limit = MAX_SHAPES_KEPT
                    else:
                        caller = self.compiled(captured, any_strides=False)
                self.variants.add(caller)
                obstacle = self._automatic and self._automatic.obstacle
                is_news = obstacle and obstacle not in cause
                self.count_capture(f"{cause}, and {obstacle}" if is_news else cause)
                return caller.call(self.flatten(args, kwargs))
            except MismatchError as mismatch:
                self.variants.callers, self.variants.templates = kept, templates
                problem = str(mismatch)
        changed = CaptureError(
            f"what the graph of {self.name} depends on changes before it can run: {problem}. "
            "Keep that in a tensor, or out of the step.",
            user_source(),
        )
        raise self._refused(changed, cause, call, None)

    def _captured(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], cause: str, call: Flattened
    ) -> CapturedGraph:
        failure, history = _Failure(), self.history
        pinned = set(history.pinned)
        while True:
            try:
                with moved_names_explained():
                    return self._record_for_calls(args, kwargs, failure.note)
            except (MismatchError, *_FAILED_CHECKS):
                raise
            except WholestepError as refusal:
                if history.generalize_less():
                    continue
                history.pinned = pinned
                if self.settings.is_whole:
                    raise
                raise self._refused(refusal, cause, call, failure.reads) from None
            except Exception as error:
                # It may be one that only a symbolic number causes.
                if history.generalize_less() or history.pin_numbers():
                    continue
                history.pinned = pinned
                if self.settings.is_whole:
                    raise
                raise self._doubted(error, cause, call, failure) from None

    def _record_for_calls(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_failure: Callable[[Session], None]
    ) -> CapturedGraph:
        if self.settings.is_whole or self.is_piece:
            return self._record(args, kwargs, on_failure, (lambda: True) if self.is_piece else None)
        return self._handlers.capture(
            functools.partial(self._record, args, kwargs, on_failure),
            lambda fail: self._record(args, kwargs, would_catch=fail, probe=Probe(None)),
        )

    def _record(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_failure: Callable[[Session], None] = lambda _: None,
        would_catch: WouldCatch | None = None,
        probe: Probe | None = None,
    ) -> CapturedGraph:
        evaluates = self._branches_on_data or probe is not None
        adaptation = Adaptation(
            self.history, interpret if evaluates else None, probe, on_failure, would_catch
        )
        what = self.function, args, kwargs, self.settings.options.max_nodes
        record = functools.partial(capture_call, *what, True, adaptation=adaptation)
        with progress(f"capturing {self.name}"):
            if probe is None and self.settings.dynamic is not None:
                return capture_dynamic(*what, self.settings.dynamic, False, True, adaptation)
            if probe is None and self._automatic is not None:
                return self._automatic.capture(self.flatten(args, kwargs), record)
            return record()

    def _catches(self, failed: WholestepError, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the step would handle the error that eager raises where this check has failed."""
        line = getattr(failed, "source", None)
        if line is not None and line not in self._is_caught and not self.settings.options.check_nan:
            probe, escaped = Probe(line), False
            try:
                with compiling():
                    self._record(args, kwargs, probe=probe)
            except Exception as error:  # A handler may be refused, or raise an error of its own.
                escaped = error is probe
            self._is_caught[line] = probe.was_raised and not escaped
        return self._is_caught.get(line, False)

    def _refused(
        self, refusal: WholestepError, cause: str, call: Flattened, reads: Guard | None
    ) -> Exception:
        if self.settings.is_whole:
            return refusal
        self._budget.note_refusal(cause, Refusal(Split.of(refusal), call.structure, reads))
        return NotWhole(Split.of(refusal))

    def _doubted(
        self, error: Exception, cause: str, call: Flattened, failure: _Failure
    ) -> NotWhole:
        """For an error that may be the step's own. Only running the step eagerly can tell."""
        line = raised_at(error)
        refusal = CaptureError(
            f"its capture raised {error!r}, where eager does not. Run that line outside the step.",
            line,
        )
        if self.is_piece or failure.rollback is None:
            return self._refused(refusal, cause, call, failure.reads)  # type: ignore[return-value]
        rollback = failure.rollback
        rollback.prepare()

        def settle(raised: BaseException | None) -> bool:
            if not (is_own := raised is not None and raised_at(raised) == line):
                self._refused(refusal, cause, call, failure.reads)
            elif rollback.is_wanted:
                rollback.apply()
            return is_own

        return Doubtful(Split.of(refusal), settle)


class _Failure:
    """What is kept of a capture that has raised."""

    reads: Guard | None = None
    rollback: Rollback | None = None

    def note(self, session: Session) -> None:
        self.rollback = Rollback(session)
        recorder = session.recorder
        if not (recorder.has_branched or recorder.host_values.has_decided_by_state):
            self.reads = reads_so_far(session.tracer.state)


def _shapes(structure: Any) -> list[Any]:
    positional, keywords = structure
    trees = (*positional, *(tree for _, tree in keywords))
    return [x.shape for tree in trees for x in leaves_of(tree) if isinstance(x, TensorArgument)]
