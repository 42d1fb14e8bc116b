"""The source of one kernel, and a writer for it."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...ir.source import Source
from ...ir.types import BOOL, DType, short_name
from ..lines import Lines

_IMPORTS = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_HELPERS = {
    "nan_max(a, b)": "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "nan_min(a, b)": "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "plus(a, b)": "a + b",
    "times(a, b)": "a * b",
    # Adding half of the last kept bit could turn a NaN into a zero.
    "nearest_tf32(a)": "tl.where(a == a, ((a.to(tl.int32, bitcast=True) + 4096) & -8192)"
    ".to(tl.float32, bitcast=True), a)",
}
_MAX_LINES_NAMED = 12


@dataclass(frozen=True)
class Code:
    """A Triton function. Each parameter is a pointer."""

    name: str
    parameters: tuple[tuple[str, DType], ...]
    body: str
    warps: int = 4
    stages: int = 1
    unaligned: tuple[str, ...] = ()
    """The parameters that may not be multiples of 16 bytes."""
    sources: tuple[Source, ...] = ()

    def text(self) -> str:
        names = ", ".join(name for name, _ in self.parameters)
        lines = list(dict.fromkeys(map(comment, self.sources)))[:_MAX_LINES_NAMED]
        body = "".join(f"    {line}\n" for line in lines) + self.body
        return f"@triton.jit\ndef {self.name}({names}):\n{body}"

    @property
    def signature(self) -> dict[str, str]:
        return {name: f"*{_signature_name(dtype)}" for name, dtype in self.parameters}

    @cached_property
    def digest(self) -> str:
        """Equal for code that differs only in its name and its `sources`."""
        described = self.body, self.signature, self.warps, self.stages, self.unaligned
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def definitions(codes: Sequence[Code]) -> str:
    """The source of the kernels, preceded by the helpers that they call."""
    helpers = [
        f"@triton.jit\ndef {head}:\n    return {result}\n"
        for head, result in _HELPERS.items()
        if any(re.search(rf"\b{head.partition('(')[0]}\b", code.body) for code in codes)
    ]
    return "\n\n".join([*helpers, *(code.text() for code in codes)])


def module_text(codes: Sequence[Code]) -> str:
    return f"{_IMPORTS}\n\n{definitions(codes)}"


def _signature_name(dtype: DType) -> str:
    return "i8" if dtype == BOOL else re.sub(r"^f", "fp", short_name(dtype))


def comment(source: Source) -> str:
    """A file's name is the user's text. Escaped, no character of it can end the comment."""
    return f"# {ascii(str(source))[1:-1]}"


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def all_of(conditions: Iterable[str | None]) -> str | None:
    """The conjunction of masks, where None stands for a mask that always holds."""
    terms = list(dict.fromkeys(term for term in conditions if term))
    if len(terms) < 2:
        return next(iter(terms), None)
    return " & ".join(term if term.isidentifier() else f"({term})" for term in terms)


def linear(terms: Mapping[str, int]) -> str:
    parts = [
        name if factor == 1 else f"{name} * {factor}" for name, factor in terms.items() if factor
    ]
    return " + ".join(parts) or "0"


def dot(left: str, right: str, *total: str, tf32: bool) -> str:
    """Tensor cores cut off the bits that TF32 lacks, which would shrink every product."""
    factors = (f"nearest_tf32({x})" if tf32 else x for x in (left, right))
    precision = "tf32" if tf32 else "ieee"
    return f'tl.dot({", ".join([*factors, *total])}, input_precision="{precision}")'


def load(address: str, mask: str | None) -> str:
    return f"tl.load({address}, {mask}, other=0)" if mask else f"tl.load({address})"


def store(address: str, value: str, mask: str | None) -> str:
    return f"tl.store({address}, {value}, {mask})" if mask else f"tl.store({address}, {value})"


class Writer(Lines):
    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self(f"{opening}:")
        with self.indented():
            yield

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)
