"""The files of arrays that `wholestep run` reads and writes."""

import json
import struct
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import wholestep as ws
from wholestep.cli import main
from wholestep.cli.array_files import read_arrays, write_arrays
from wholestep.errors import ArtifactError
from wholestep.ir.types import COMPLEX128, DTYPES
from wholestep.runtime.arrays import new_tensor


def with_header(length, dtype="F32"):
    table = {"x": {"dtype": dtype, "shape": [1], "data_offsets": [0, 4 if dtype == "F32" else 1]}}
    data = struct.pack("<f", 1.5)[: table["x"]["data_offsets"][1]]
    return struct.pack("<Q", length) + json.dumps(table).encode().ljust(length) + data


@pytest.mark.parametrize("start", [b"PK\0\0", b"PK\3\0", b"\x93N\0\0", b"\x89W\0\0", b"\n\1\0\0"])
def test_a_header_length_that_spells_another_format(tmp_path, start):
    (path := tmp_path / "x").write_bytes(with_header(*struct.unpack("<I", start)))
    assert {name: x.tolist() for name, x in read_arrays(str(path)).items()} == {"x": [1.5]}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (with_header(80)[:-1], "it is truncated or damaged"),
        (with_header(0x4B50)[:500], "it is truncated or damaged"),
        (with_header(80, "F8_E4M3"), "no program takes F8_E4M3, the type of 'x'"),
        (b"PK\3\4\x14\0\0\0\0\0", "it is truncated"),
        (b"1,2,3\n4,5,6\n", "it holds no arrays"),
        (b"version https://git-lfs", "it is a Git LFS pointer"),
    ],
    ids=["data", "header", "type", "zip", "text", "pointer"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, contents, message):
    (path := tmp_path / "x").write_bytes(contents)
    with pytest.raises(ArtifactError, match=f"cannot read .*x: {message}"):
        read_arrays(str(path))


def test_bfloat16_from_numpy_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(2, DTYPES["bfloat16"]))
    with pytest.raises(ArtifactError, match="no type, as when NumPy saves bfloat16"):
        read_arrays(str(tmp_path / "x.npy"))


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 2)], ids=str)
def test_each_element_type_goes_to_torch_and_comes_back(tmp_path, shape):
    values, path = np.arange(np.prod(shape)).reshape(shape[::-1]).T + 1, str(tmp_path / "x")
    arrays = {name: np.asarray(values, dtype) for name, dtype in DTYPES.items()}
    write_arrays(path, arrays)
    tensors = safetensors.torch.load_file(path)
    tensors[COMPLEX128.name] = torch.view_as_complex(tensors[COMPLEX128.name])
    torch.testing.assert_close(tensors, {name: new_tensor(x) for name, x in arrays.items()})
    del tensors[COMPLEX128.name]
    safetensors.torch.save_file(tensors, path + "2")
    found = read_arrays(path + "2")
    assert found.keys() == tensors.keys()
    for name, array in found.items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


@pytest.mark.parametrize("output", ["O.NPY", "o.Npz", "O.SAFETENSORS"])
def test_suffixes_in_any_case(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    x = torch.tensor([1 + 2j, 3j])
    ws.save(ws.trace(lambda x: x * 2j, x), "F.WSTEP", targets=[])
    safetensors.torch.save_file({"x": x}, "X.SAFETENSORS")
    assert main(["compile", "F.WSTEP", "--target", "ndarray"]) == 0
    assert main(["run", "F.WSTEP", "X.SAFETENSORS", "-o", output, "--device", "ndarray"]) == 0
    found = safetensors.torch.load_file(output) if "SAFE" in output else np.load(output)
    (result,) = [found] if output == "O.NPY" else found.values()
    assert result.tolist() == [-4 + 2j, -6]


def test_a_small_install_is_told_what_to_add(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ArtifactError, match="pip install safetensors"):
        write_arrays(str(tmp_path / "o.safetensors"), {"x": np.ones(1)})
    assert not list(tmp_path.iterdir())
