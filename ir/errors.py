"""Every exception class. They live in the lowest layer so that all layers can raise them."""

from __future__ import annotations

from .source import Source


class WholestepError(Exception):
    """The base of all of wholestep's errors. `source` is the user's line, where there is one."""

    follows_sending = False
    """Whether the call that raised it has made collectives, and so must not be made again."""

    def __init__(self, message: str, source: Source | None = None) -> None:
        super().__init__(message if source is None else f"{message}\n{source.quote()}")
        self.source = source


class CaptureError(WholestepError):
    """The program cannot be recorded as written."""


class OutsideScopeError(CaptureError):
    """A captured value was used outside the scope that made it."""


class UninitializedValueError(CaptureError):
    """Python asked for the contents of a value that only exists when the program runs."""


class SeedingError(CaptureError):
    """The random generator was seeded during capture."""


class UncapturedRandomnessError(CaptureError):
    """A random draw came from a generator that the graph cannot replay."""


class ScopeActiveError(CaptureError):
    """A scope was opened while another was active on that device or thread."""


class ScopeCompletedError(CaptureError):
    """A scope was used after `complete`."""


class ScopeIncompleteError(CaptureError):
    """A scope was left without `complete`."""


class UnknownValueError(CaptureError):
    """`complete` was given an input or output that does not belong to the scope."""


class RepeatedValueError(CaptureError):
    """`complete` was given one input or output twice."""


class ComputedInputError(CaptureError):
    """A computed tensor was declared as an input."""


class UndeclaredInputError(CaptureError):
    """The graph reads an input that `complete` was not given."""


class PythonWriteError(CaptureError):
    """The step changes a Python object in a way that later calls could not repeat."""


class SideEffectError(CaptureError):
    """The step does something, such as printing or reading a clock, that no graph can repeat."""


class DataDependentShapeError(CaptureError):
    """An op's result has a shape that depends on the contents of a tensor."""


class NodeLimitError(CaptureError):
    """The capture grew past `Options.max_nodes`."""


class GuardError(WholestepError):
    """Something that a compiled graph assumed has changed, and it cannot be captured again."""


class DeviceError(WholestepError):
    """The device cannot be selected, or cannot run this program."""


class StateLostError(DeviceError):
    """The device failed while it was updating state in place."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The memory for a program's temporaries cannot be had."""


class UnsupportedOpError(WholestepError):
    """The back end has no lowering for an op."""


class ArtifactError(WholestepError):
    """A program cannot be saved, or a file cannot be read."""


class InvalidGraphError(WholestepError):
    """A graph breaks the IR's rules. From a captured program, this is a bug in wholestep."""


class IndexOutOfRangeError(WholestepError, IndexError):
    """A compiled program met an index outside its dimension. No state was changed."""


class CheckFailedError(WholestepError, RuntimeError):
    """A compiled program met values for which PyTorch raises. No state was changed."""


class WholestepWarning(UserWarning):
    """The program is right, but slower than it could be."""
