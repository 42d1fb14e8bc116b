"""Reads and writes a whole `.wstep` file. Reading runs nothing that the file holds."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

from ...ir.errors import ArtifactError, InvalidGraphError, OutOfMemoryError, WholestepError
from ...ir.interrupts import Abandonable
from ...ir.program.file_form import manifest
from ...ir.program.file_form.contents import Contents
from ...ir.program.file_form.dimensions import decode_ranges
from ...ir.program.file_form.text import (
    MAX_TEXT_BYTES,
    MalformedError,
    NewerError,
    dump,
    expect,
    label,
    parse,
)
from ...ir.program.program import Program
from ...ir.sizes.dimensions import Ranges
from ...ir.types import Array
from . import weights
from .container import Container, Section, write_sections

MAX_BINARY_BYTES = 2 << 30


class Code(NamedTuple):
    """What one target's compiler made of the graph, at one set or range of sizes."""

    target: str
    version: str
    key: str
    data: bytes = b""
    ranges: Ranges = MappingProxyType({})
    """The sizes that it serves together with the other code for its target."""


@dataclass(frozen=True, eq=False)
class Artifact:
    contents: Contents
    traced: Program
    """The program at the sizes that were traced."""
    version: int
    written_by: str
    code: Sequence[Code]
    tensors: dict[str, Array]
    section_sizes: dict[str, int]


def ranges_of(code: Iterable[Code]) -> Ranges:
    """Those of the first code that has any. A file lists its newest code first."""
    return next((x.ranges for x in code if x.ranges), {})


@contextlib.contextmanager
def faults_reported(doing: str, remedy: str = "") -> Iterator[None]:
    """Turns any exception into an ArtifactError, since a malformed file can cause any."""
    with Abandonable(), _as_artifact_errors(doing, remedy):
        yield


@contextlib.contextmanager
def _as_artifact_errors(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArtifactError(f"{doing}: {error.strerror or error}.") from error
    except OutOfMemoryError as error:
        raise ArtifactError(f"{doing}: {error}") from error
    except MemoryError as error:
        raise ArtifactError(f"{doing}: there is not enough memory for it.") from error
    except NewerError as error:
        raise ArtifactError(f"{doing}: {error}. Upgrade wholestep.") from None
    except MalformedError as error:
        raise ArtifactError(f"{doing}: {error}.{remedy}") from None
    except Exception as error:
        if isinstance(error, WholestepError) and not isinstance(error, InvalidGraphError):
            raise
        detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise ArtifactError(f"{doing}: it is malformed ({detail!r}).{remedy}") from error


@contextlib.contextmanager
def opened(path: str, remedy: str = "") -> Iterator[BinaryIO]:
    """Reports any fault in reading. A pipe or a device is refused, as it could block for ever."""
    with faults_reported(f"cannot read {path}", remedy):
        expect(stat.S_ISREG(os.stat(path).st_mode), "it is not a regular file")
        expect(sys.byteorder == "little", "this machine is big-endian")
        with open(path, "rb") as file:
            yield file


def read(path: str, with_tensors: bool = True, with_code: bool = True) -> Artifact:
    """Tensors and code that are not asked for are still checked against their checksums."""
    remedy = " Copy it again from where it came, or make it with ws.save."
    with opened(path, remedy) as file:
        container = Container(file)
        described = parse(container.read("program", MAX_TEXT_BYTES))
        contents = manifest.decode(described, container.read("constants", MAX_BINARY_BYTES))
        traced = manifest.traced_program(contents)
        code = []
        for index, entry in enumerate(described["code"]):
            name, fields = f"code.{index}", [label(entry[key]) for key in Code._fields[:3]]
            expect(name in container.sizes, f"it is damaged: it has no section {name!r}")
            data = container.read(name, MAX_BINARY_BYTES) if with_code else b""
            ranges = decode_ranges(entry.get("ranges", {}), contents.traced_sizes)
            code.append(Code(fields[0], fields[1], fields[2], data, ranges))
        tensors = _tensors(container, contents, with_tensors)
        container.check_the_rest()
        written_by = label(described["written_by"])
    version, sizes = container.version, container.sizes
    return Artifact(contents, traced, version, written_by, code, tensors, sizes)


def _tensors(container: Container, contents: Contents, wanted: bool) -> dict[str, Array]:
    section = container.open("weights")
    stored = weights.read_types(section)
    declared = {name: weights.as_stored(type) for name, type in contents.tensors.items()}
    expect(stored == declared, "it is altered or damaged: its weights do not fit its graph")
    tensors = {
        name: weights.read_tensor(section, contents.tensors[name]) for name in stored if wanted
    }
    section.finish()
    return tensors


def as_it_will_be_read(contents: Contents) -> Contents:
    """Encodes and decodes it. Stored code is keyed by the graph that a reader will have."""
    described, constants = manifest.encode(contents)
    return manifest.decode(parse(dump(described)), constants)


def write(
    file: BinaryIO,
    contents: Contents,
    tensor: Callable[[str], Array],
    code: Sequence[Code],
    written_by: str,
) -> None:
    described, constants = manifest.encode(contents)
    listed: list[Any] = [
        {"target": x.target, "version": x.version, "key": x.key}
        | ({"ranges": x.ranges} if x.ranges else {})
        for x in code
    ]
    text = dump({"written_by": written_by, "code": listed, **described})
    binaries = {"constants": constants} | {f"code.{i}": x.data for i, x in enumerate(code)}
    expect(
        len(text) <= MAX_TEXT_BYTES, f"its graph is over the limit of {MAX_TEXT_BYTES >> 20} MiB"
    )
    for name, data in binaries.items():
        expect(len(data) <= MAX_BINARY_BYTES, f"its section {name!r} is over the limit of 2 GiB")
    sections = [Section(name, len(x), [x]) for name, x in {"program": text, **binaries}.items()]
    write_sections(
        file, [*sections, Section("weights", *weights.serialized(contents.tensors, tensor))]
    )
