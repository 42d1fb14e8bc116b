"""The source of one kernel: its body, the helpers that it calls, and its access to memory."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..lines import Lines
from .target import WORKGROUP

_DEFINITION = re.compile(r"^(?://.*\n)*fn (\w+)\(.*\n(?:(?: .*\n)+\}\n)?", re.MULTILINE)
_CALL = re.compile(r"\b(\w+)\(")
_ACCESSORS = {
    "get": "fn get{n}(i: i32) -> u32 {{ return {load}; }}",
    "put": "fn put{n}(i: i32, word: u32) {{ {store}; }}",
    "put_bits": """\
fn put_bits{n}(i: i32, mask: u32, bits: u32) {{
    atomicAnd(&{word}, ~mask);
    atomicOr(&{word}, bits & mask);
}}""",
    "add": "fn add{n}(i: i32, word: u32) -> u32 {{ return atomicAdd(&{word}, word); }}",
    "swap": """\
fn swap{n}(i: i32, old: u32, word: u32) -> bool {{
    return atomicCompareExchangeWeak(&{word}, old, word).exchanged;
}}""",
}
_ACCESS = re.compile(rf"\b({'|'.join(_ACCESSORS)})(\d+)\(")


class Code(NamedTuple):
    """A kernel whose parameter `n` starts at element `table.pn` of a page of 32-bit words.

    WebGPU lets a kernel bind only a few buffers, and none twice. So tensors share pages, and the
    body reaches parameter `n` through functions such as `getn` and `putn`, which `module` adds.
    """

    name: str
    parameter_count: int
    declarations: str
    body: str
    workgroups: int

    def function(self) -> str:
        return (
            f"{self.declarations}@compute @workgroup_size({WORKGROUP})\nfn {self.name}(\n"
            "    @builtin(workgroup_id) id: vec3u,\n"
            "    @builtin(num_workgroups) grid: vec3u,\n"
            "    @builtin(local_invocation_index) local: u32,\n"
            ") {\n    zero = table.zero;\n"
            "    let group = i32(id.y * grid.x + id.x);\n    let lane = i32(local);\n"
            f"{self.body}}}\n"
        )

    def module(self, pages: Sequence[int]) -> str:
        """The whole source, given each parameter's page. Page `k` is bound at `k + 1`."""
        used = sorted({(kind, int(number)) for kind, number in _ACCESS.findall(self.body)})
        atomic = {pages[number] for kind, number in used if kind not in ("get", "put")}
        fields = "".join(f", p{number}: i32" for number in range(self.parameter_count))
        lines = [
            f"struct Table {{ zero: u32{fields} }}",
            "@group(0) @binding(0) var<uniform> table: Table;",
            "var<private> zero: u32;",
        ]
        for page in sorted(set(pages)):
            element = "atomic<u32>" if page in atomic else "u32"
            binding = f"@group(0) @binding({page + 1})"
            lines.append(f"{binding} var<storage, read_write> m{page}: array<{element}>;")
        for kind, number in used:
            word, is_atomic = f"m{pages[number]}[i]", pages[number] in atomic
            load = f"atomicLoad(&{word})" if is_atomic else word
            store = f"atomicStore(&{word}, word)" if is_atomic else f"{word} = word"
            lines.append(_ACCESSORS[kind].format(n=number, word=word, load=load, store=store))
        return "\n".join([*lines, *helpers_of(self.body), self.function()])


@functools.cache
def _library() -> dict[str, str]:
    files = sorted((Path(__file__).parent / "library").glob("*.wgsl"))
    return {found[1]: found[0] for x in files for found in _DEFINITION.finditer(x.read_text())}


def helpers_of(text: str) -> list[str]:
    """The functions of `library/` that `text` calls, directly or not."""
    library, found, pending = _library(), dict[str, str](), [text]
    while pending:
        for name in _CALL.findall(pending.pop()):
            if name in library and name not in found:
                found[name] = library[name]
                pending.append(library[name])
    return list(found.values())


class Writer(Lines):
    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self(f"{opening} {{")
        with self.indented():
            yield
        self("}")

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)
