"""Reads and writes a .wstep file's sections by docs/file_format.md alone, with no product code."""

import json
import struct
import zlib

HEADER = b"\x89WSTEP\r\n" + struct.pack("<I", 1)
_SECTION_HEAD = struct.Struct("<16sQ")
_CHECKSUM = struct.Struct("<I")


def read_sections(path):
    data, offset, sections = path.read_bytes(), len(HEADER), {}
    assert data.startswith(HEADER)
    while offset < len(data):
        name, length = _SECTION_HEAD.unpack_from(data, offset)
        end = offset + _SECTION_HEAD.size + length
        assert _CHECKSUM.unpack_from(data, end) == (zlib.crc32(data[offset:end]),)
        sections[name.rstrip(b"\0").decode()] = data[end - length : end]
        offset = end + _CHECKSUM.size
    return sections


def write_sections(path, sections):
    parts = [_SECTION_HEAD.pack(name.encode(), len(data)) + data for name, data in sections.items()]
    path.write_bytes(HEADER + b"".join(x + _CHECKSUM.pack(zlib.crc32(x)) for x in parts))


def read_manifest(path):
    return json.loads(read_sections(path)["program"])
