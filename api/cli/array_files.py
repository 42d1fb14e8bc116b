"""Arrays in .npy, .npz and safetensors files. Nothing is unpickled."""

from __future__ import annotations

import io
import math
import os
import re
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from ..ir.errors import ArtifactError
from ..ir.program.file_form.graphs import require_valid_elements
from ..ir.program.file_form.text import MalformedError, expect
from ..ir.types import BFLOAT16, COMPLEX128, DTYPES, Array, short_name
from ..runtime.artifact.container import MAGIC, replacing, stand_in_kind
from ..runtime.artifact.file import opened
from ..runtime.devices import is_installed

MAX_ARRAYS = 10_000
MAX_UNPACKED_BYTES = 4 << 30
_MAX_HEADER_BYTES = 1 << 16
_SAFETENSORS_START = re.compile(rb".{4}\0{4}[{\s]", re.DOTALL)
_SAFETENSORS_DTYPES = {short_name(dtype).upper(): dtype for dtype in DTYPES.values()}


def read_arrays(path: str) -> dict[str, Array]:
    """The arrays by name ("" in a .npy file). The format is told by content, not by suffix."""
    remedy = " Give a file from numpy.save, numpy.savez or safetensors."
    with opened(path, remedy) as file:
        start, size = file.read(12), os.fstat(file.fileno()).st_size
        file.seek(0)
        # This comes first, since its header's length can spell "PK", as a zip archive starts.
        if _SAFETENSORS_START.match(start):
            return _read_safetensors(path, file)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return {"": _read_npy(file, size)}
        if start.startswith(MAGIC):
            raise ArtifactError(f"{path} is a program. Name it first, and then its inputs.")
        if kind := stand_in_kind(start, "a file of arrays"):
            raise MalformedError(f"it is {kind}")
        expect(start.startswith(b"PK"), "it is empty" if not start else "it holds no arrays")
        expect(zipfile.is_zipfile(file), "it is truncated")
        return _read_npz(file)


def _safetensors(path: str) -> Any:
    if not is_installed("safetensors"):
        raise ArtifactError(f"{path} needs a package: pip install safetensors. Or use .npz files.")
    import safetensors.numpy

    return safetensors


def _read_safetensors(path: str, file: IO[bytes]) -> dict[str, Array]:
    """Not `safetensors.numpy.load`, which has no bfloat16."""
    safetensors, arrays = _safetensors(path), {}
    try:
        tensors = safetensors.deserialize(file.read())
    except safetensors.SafetensorError as error:
        raise MalformedError(f"it is truncated or damaged ({str(error)!r:.200})") from None
    for name, tensor in sorted(tensors, key=lambda pair: pair[0]):
        dtype = _SAFETENSORS_DTYPES.get(tensor["dtype"])
        expect(dtype is not None, f"no program takes {tensor['dtype']}, the type of {name!r:.80}")
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
        require_valid_elements(arrays[name])
    return arrays


def _read_npy(file: IO[bytes], size: int) -> Array:
    """The header is believed only as far as the file's length bears it out."""
    start = io.BytesIO(file.read(_MAX_HEADER_BYTES))  # NumPy would allocate any stated length.
    is_first = np.lib.format.read_magic(start) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(start)
    expect(not dtype.hasobject, "it holds pickled Python objects, which are never loaded")
    expect(dtype != "V2", "its elements have no type, as when NumPy saves bfloat16")
    nbytes = math.prod(shape) * dtype.itemsize
    expect(nbytes <= size - start.tell(), "it is truncated")
    expect(nbytes == size - start.tell(), "something follows its array")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        expect(len(members) <= MAX_ARRAYS, f"it is over the limit of {MAX_ARRAYS} arrays")
        is_npz = all(member.filename.endswith(".npy") for member in members)
        expect(is_npz, "it is a zip archive of other things than arrays, as torch.save writes")
        packed = sum(x.file_size for x in members if x.compress_type != zipfile.ZIP_STORED)
        expect(packed <= MAX_UNPACKED_BYTES, "it is over the limit of 4 GiB for compressed arrays")
        for member in members:
            name = member.filename.removesuffix(".npy")
            expect(name and name not in arrays, "two of its arrays have one name, or one has none")
            with archive.open(member) as stream:
                arrays[name] = _read_npy(stream, member.file_size)
    return arrays


def write_arrays(path: str, arrays: Mapping[str, Array]) -> None:
    """Writes the format that the suffix names. NumPy's formats get bfloat16 as float32."""
    is_npy, is_npz = path.lower().endswith(".npy"), path.lower().endswith(".npz")
    if is_npy and len(arrays) != 1:
        raise ArtifactError(
            f"a .npy file holds one array, and the program gives {len(arrays)}: "
            f"{', '.join(arrays)}. Name a .npz or a .safetensors file."
        )
    wide = {name: x.astype("f") if x.dtype == BFLOAT16 else x for name, x in arrays.items()}
    with replacing(path) as file:
        if is_npy:
            np.lib.format.write_array(file, next(iter(wide.values())), allow_pickle=False)
        elif is_npz:
            # Not `savez`, to which an array called "file" would be an option.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in wide.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
        else:
            dense = {name: _for_safetensors(array) for name, array in arrays.items()}
            file.write(_safetensors(path).numpy.save(dense))


def _for_safetensors(array: Array) -> Array:
    """The format has no complex128, which becomes float64 with a last axis of 2."""
    array = np.asarray(array, order="C")
    return array[..., None].view(np.float64) if array.dtype == COMPLEX128 else array
