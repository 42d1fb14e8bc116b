"""The user's settings for one compilation."""

from __future__ import annotations

from dataclasses import dataclass

from .errors import WholestepError


@dataclass(frozen=True, kw_only=True)
class Options:
    max_nodes: int = 200_000
    """How many PyTorch operations a capture may record before it is refused as a runaway loop."""
    whole: bool = False
    """Whether a call that cannot be one graph raises the cause, and does not run in pieces."""
    tune: bool = False
    """Whether a back end may time several forms of a kernel, and keep the fastest."""
    check_nan: bool = False
    """Whether a call raises, naming the op, when an op first produces a NaN or an infinity."""
    frozen: bool = False
    """A promise that tensors which the step only reads change only with their version counters."""
    winograd: bool = True
    """Whether a convolution may use Winograd's algorithm, which is faster but less exact."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_nodes, int) or self.max_nodes < 1:
            raise WholestepError(f"max_nodes is {self.max_nodes!r}. Give a positive integer.")
        for name in ("whole", "tune", "check_nan", "frozen", "winograd"):
            if not isinstance(flag := getattr(self, name), bool):
                raise WholestepError(f"{name} is {flag!r}. Give True or False.")
