"""The outer form of a `.wstep` file: a version, then named sections, each with a checksum."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from ...ir.errors import ArtifactError
from ...ir.program.file_form.text import MalformedError, NewerError, expect

# As in PNG: a transfer that drops the eighth bit or converts line ends changes it.
MAGIC = b"\x89WSTEP\r\n"
VERSION = 1
MAX_SECTIONS = 1024
_START = struct.Struct("<8sI")
_HEADER = struct.Struct("<16sQ")
_CHECKSUM = struct.Struct("<I")
_END = "end"
# Small enough that each piece is checksummed while it is still in the processor's cache.
_PIECE = 1 << 20


class Section(NamedTuple):
    name: str
    size: int
    pieces: Iterable[bytes | memoryview]


def require_writable(path: str) -> None:
    """Fails early, before long work, for a path that cannot be written."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ArtifactError(f"cannot write {path}: it is not a regular file. Name a file.")
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise ArtifactError(f"cannot write {path}: there is no folder {folder}. Create it first.")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    partial = os.path.join(folder, f".{os.urandom(6).hex()}.partial")
    try:
        require_writable(path)
        with open(partial, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except (OSError, MalformedError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArtifactError(
            f"cannot write {path}: {cause}. Any earlier file is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def write_sections(file: BinaryIO, sections: Iterable[Section]) -> None:
    file.write(_START.pack(MAGIC, VERSION))
    for name, size, pieces in (*sections, Section(_END, 0, [])):
        header = _HEADER.pack(name.encode(), size)
        checksum, end = zlib.crc32(header), file.tell() + len(header) + size
        file.write(header)
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
        expect(file.tell() == end, f"its section {name!r} changed while it was written")
        file.write(_CHECKSUM.pack(checksum))


class SectionReader:
    """Reads one section from start to end. Nothing read is to be trusted before `finish`."""

    def __init__(self, file: BinaryIO, name: str, start: int) -> None:
        file.seek(start)
        header = file.read(_HEADER.size)
        self._file, self._name, self._checksum = file, name, zlib.crc32(header)
        self.remaining: int = _HEADER.unpack(header)[1]

    def read_into(self, memory: memoryview) -> None:
        expect(len(memory) <= self.remaining, f"its section {self._name!r} is too short")
        self.remaining -= len(memory)
        for start in range(0, len(memory), _PIECE):
            piece = memory[start : start + _PIECE]
            expect(self._file.readinto(piece) == len(piece), "it is truncated")  # type: ignore[attr-defined]
            self._checksum = zlib.crc32(piece, self._checksum)

    def read(self, size: int) -> bytes:
        expect(size <= self.remaining, f"its section {self._name!r} is too short")
        data = self._file.read(size)
        self.remaining -= size
        self._checksum = zlib.crc32(data, self._checksum)
        return data

    def pieces(self) -> Iterator[bytes]:
        """Yields the rest of the section, and then calls `finish`."""
        while self.remaining:
            yield self.read(min(self.remaining, _PIECE))
        expect(
            self._file.read(_CHECKSUM.size) == _CHECKSUM.pack(self._checksum),
            f"it is altered or damaged, as the checksum of its section {self._name!r} shows",
        )

    def finish(self) -> None:
        for _ in self.pieces():
            pass


class Container:
    """An open file. Its outline is checked first, so that truncation is found at once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, length = file, os.fstat(file.fileno()).st_size
        start = file.read(_START.size)
        expect(start, "it is empty")
        expect(start[: len(MAGIC)] == MAGIC[: len(start)], f"it is {_foreign(start)}")
        expect(len(start) == _START.size, "it is truncated")
        self.version = version = _START.unpack(start)[1]
        expect(version, "its version is damaged")
        if version > VERSION:
            raise NewerError(
                f"it has version {version} of the format, which is newer than the version "
                f"{VERSION} that this release reads"
            )
        self._starts: dict[str, int] = {}
        self.sizes: dict[str, int] = {}
        position = _START.size
        while _END not in self.sizes:
            expect(
                len(self.sizes) < MAX_SECTIONS, f"it is over the limit of {MAX_SECTIONS} sections"
            )
            file.seek(position)
            header = file.read(_HEADER.size)
            expect(len(header) == _HEADER.size, "it is truncated")
            padded, size = _HEADER.unpack(header)
            name = padded.rstrip(b"\0").decode("latin-1")
            expect(name not in self.sizes, "it is damaged: a section appears twice")
            self._starts[name], self.sizes[name] = position, size
            position += _HEADER.size + size + _CHECKSUM.size
            expect(position <= length, "it is truncated, or a section's length is damaged")
        expect(position == length, "it is altered: something follows its end")
        self._unread = set(self.sizes)

    def open(self, name: str) -> SectionReader:
        expect(name in self.sizes, f"it is damaged: it has no section {name!r}")
        self._unread.discard(name)
        return SectionReader(self._file, name, self._starts[name])

    def read(self, name: str, limit: int) -> bytes:
        section = self.open(name)
        expect(
            section.remaining <= limit,
            f"its section {name!r} is over the limit of {limit >> 20} MiB",
        )
        data = section.read(section.remaining)
        section.finish()
        return data

    def check_the_rest(self) -> None:
        for name in sorted(self._unread):
            self.open(name).finish()


def _foreign(start: bytes) -> str:
    if start.startswith(b"PK"):
        return "a zip archive, such as a .pt, .pt2 or .npz file, and not a .wstep file"
    if start.startswith(MAGIC.rstrip()):
        return "damaged: its line ends were converted, as by a transfer in text mode"
    return stand_in_kind(start, "a .wstep file") or "not a .wstep file"


def stand_in_kind(start: bytes, wanted: str) -> str | None:
    """Names what a checkout or a download often leaves in a file's place, by its first 12 bytes."""
    if start.startswith(b"version http"):
        return f"a Git LFS pointer, and not {wanted}. Fetch the file with: git lfs pull"
    if start.startswith(b"\x1f\x8b\x08"):
        return f"compressed with gzip, and not {wanted}. Unpack it with: gunzip"
    if start.lower().startswith((b"<!doctype", b"<html")):
        return f"a web page, as a failed download leaves, and not {wanted}"
    return None
