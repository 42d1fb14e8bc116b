"""The file itself: its stored code, its checks, and saving that cannot leave half of one."""

import gzip
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import wholestep as ws
from support import assert_close, batch, small_model, trainer
from wholestep.errors import ArtifactError, DeviceError, WholestepWarning
from wholestep.runtime.artifact import container, file
from wholestep.runtime.backends.xla.backend import XlaBackend
from wholestep.runtime.cache import versions


@pytest.fixture
def path(tmp_path):
    """A small file with no code."""
    weight = torch.arange(3.0)
    ws.save(ws.trace(lambda x: x * weight + 2, torch.ones(3)), tmp_path / "small.wstep", targets=[])
    return tmp_path / "small.wstep"


def sections_of(path):
    with open(path, "rb") as opened:
        found = container.Container(opened)
        return {name: found.read(name, 1 << 30) for name in found.sizes if name != "end"}


def rewrite(path, **changed):
    """With right checksums, as another writer would."""
    sections = [container.Section(x, len(y), [y]) for x, y in (sections_of(path) | changed).items()]
    with open(path, "wb") as opened:
        container.write_sections(opened, sections)


def python(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_stored_code_trains_in_a_process_that_has_neither_torch_nor_jax(tmp_path):
    eager, (x, y) = trainer(), batch()
    ws.save(ws.trace(trainer().step, x, y), tmp_path / "step.wstep")
    np.savez(tmp_path / "batch.npz", x=x, y=y)
    script = """
import sys, warnings
for name in ("torch", "jax", "jaxlib", "scipy", "networkx", "safetensors", "tqdm", "xxhash"):
    sys.modules[name] = None
warnings.simplefilter("error")
import numpy as np, wholestep as ws
step = ws.load("step.wstep")
losses = [float(step(**np.load("batch.npz"))) for _ in range(2)]
assert type(step.state_dict()["0.weight"]) is np.ndarray
ws.save(step, "step.wstep")
print([*losses, step.compiler.compilations])
"""
    done = python(script, cwd=tmp_path)
    assert done.stderr == ""
    assert json.loads(done.stdout) == pytest.approx([*(eager.step(x, y).item() for _ in "12"), 0])
    later = ws.load(tmp_path / "step.wstep")
    assert_close(later(x, y), eager.step(x, y))
    assert later.compiler.compilations == 0


def test_without_llvmlite_the_interpreter_is_chosen_with_a_notice(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    with pytest.warns(WholestepWarning, match="slow 'ndarray'.*pip install llvmlite"):
        assert ws.load(path)(np.ones(3, "f")).tolist() == [2, 3, 4]


def test_code_that_does_not_fit_is_rebuilt_with_a_notice(tmp_path, monkeypatch):
    path, x = tmp_path / "code.wstep", np.ones(2, "f")
    ws.save(ws.trace(lambda x: x + 1, torch.ones(2)), path, targets=["xla:cpu"])
    with monkeypatch.context() as patch:
        patch.setattr(XlaBackend, "deserialize", lambda *_: pytest.fail("stored code was loaded"))
        assert ws.load(path, "xla:cpu", native=False)(x).tolist() == [2, 2]
        patch.setattr(versions, "compiler_digest", lambda: "another release")
        with pytest.warns(WholestepWarning, match="rebuilt from its IR.*another release") as caught:
            assert ws.load(path, "xla:cpu")(x).tolist() == [2, 2]
        assert caught[0].filename == __file__
    rewrite(path, **{"code.0": b"[]\nnot what XLA wrote"})
    with pytest.warns(WholestepWarning, match="rebuilt from its IR"):
        assert ws.load(path, "xla:cpu")(x).tolist() == [2, 2]


def test_the_weights_are_safetensors_with_tied_ones_once(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5), nn.Linear(5, 1).bfloat16())
    model[1].weight = model[0].weight
    ws.save(
        ws.trace(lambda x: model[:2](x), torch.tensor([1])), tmp_path / "tied.wstep", targets=[]
    )
    expected = {key: x for key, x in model.state_dict().items() if key != "1.weight"}
    assert_close(safetensors.torch.load(sections_of(tmp_path / "tied.wstep")["weights"]), expected)
    assert str(Path(__file__).parent).encode() not in (tmp_path / "tied.wstep").read_bytes()


def test_an_error_names_its_line_and_quotes_no_file_of_this_machine(reloaded, monkeypatch):
    program = reloaded(ws.trace(lambda rows: torch.ones(2)[rows], torch.tensor([0])))
    monkeypatch.chdir(Path(__file__).parent)
    with pytest.raises(IndexError, match=r"at test_files.py:\d+$"):
        program(np.array([2]))


def test_every_cut_and_every_changed_byte_is_found(path):
    whole = path.read_bytes()
    flipped = (whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole)))
    for damaged in (*flipped, *(whole[:i] for i in range(len(whole))), whole + b"\0"):
        path.unlink()  # Some file systems flush a file that is emptied and written again.
        path.write_bytes(damaged)
        with pytest.raises(ArtifactError, match=r"^cannot read .*small\.wstep"):
            file.read(str(path))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_other_files_are_named_for_what_they_are(path, tmp_path):
    whole = path.read_bytes()
    torch.save(small_model().state_dict(), tmp_path / "model.pt")
    for contents, message in [
        (b"", "it is empty"),
        (whole[:-30], "it is truncated"),
        (whole.replace(b"\r\n", b"\n"), "its line ends were converted"),
        (gzip.compress(whole), "Unpack it with: gunzip"),
        (b"<!DOCTYPE html>", "it is a web page"),
        (pickle.dumps(Trap()), "it is not a .wstep file"),
        ((tmp_path / "model.pt").read_bytes(), "it is a zip archive"),
        (b"version https://git-lfs", "git lfs pull"),
        (whole[:8] + b"\2\0\0\0 and anything", "version 2 of the format.*Upgrade wholestep"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ArtifactError, match=message):
            ws.load(path)
    os.mkfifo(tmp_path / "pipe")
    for name, message in [
        ("pipe", "not a regular"),
        (".", "not a regular"),
        ("no", "No such file"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            ws.load(tmp_path / name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"random_state":null', '"random_state":' + "[" * 101 + "]" * 101, "limit of 100"),
        ('"random_state":null', '"random_state":' + " " * (32 << 20), "limit of 32 MiB"),
        ('"random_state":null', '"random_state":[' + "[]," * 4_000_000, "limit of 4000000"),
        ('["float32",3]', '["float32",1099511627776]', "limit of 1 TiB"),
        ('["float32",3]', '["float32"' + ",1" * 33 + "]", "limit of 32 axes"),
        ('["float32",3]', '["object",3]', "element type is unknown"),
        ('["mul"', '["teleport"', "the op 'teleport', which this release.*Upgrade wholestep.$"),
        ('["mul"', '["foreign"', "the op 'foreign'"),
        ('["mul"', '["host_call"', "the op 'host_call', which no file may hold"),
        ('["mul",[0,1]', '["mul",[0,-1]', "index is out of range"),
        ('["mul"', '["lt"', "is declared as"),
        ('{"shape":[3]}', '{"shape":"3); import os"}', "not a plain word"),
        ('"test_files.py"', '"/dev/stdin"', "source line is malformed"),
    ],
    ids=lambda text: text[:30],
)
def test_a_file_with_right_checksums_is_still_checked(path, old, new, message):
    text = sections_of(path)["program"].decode()
    assert old in text
    rewrite(path, program=text.replace(old, new).encode())
    with pytest.raises(ArtifactError, match=message):
        ws.load(path, "ndarray")


def test_damaged_files_get_only_our_errors_under_a_memory_cap():
    command = [sys.executable, Path(__file__).with_name("fuzz_reader.py"), "--rounds", "300"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"{kind} refused" in done.stdout for kind in ("bytes", "sealed", "arrays"))


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_a_save_that_fails_leaves_the_old_file_whole(path, fault):
    whole = path.read_bytes()
    # Past this limit a write fails, as on a full disk, or by default its signal ends the process.
    script = f"""
import resource, signal, sys, wholestep as ws
program, save = ws.load(sys.argv[1], "ndarray"), ws.save
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if fault == "kill" else "SIG_IGN"})
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
resource.setrlimit({resource.RLIMIT_FSIZE}, (100, 100))
save(program, sys.argv[1])
"""
    done = python(script, path)
    assert path.read_bytes() == whole
    if fault == "kill":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "File too large. Any earlier file is unchanged." in done.stderr
        assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_links_and_permissions_and_names_bad_places(path, tmp_path):
    program, link = ws.load(path, "ndarray"), tmp_path / "link.wstep"
    link.symlink_to(path)
    path.chmod(0o640)
    ws.save(program, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    for place, message in [
        (tmp_path, "not a regular file"),
        (tmp_path / "a/b", "no folder"),
        (3, "path is 3"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            ws.save(program, place)
    with pytest.raises(DeviceError, match="Unknown BURN_DEVICE override: 'cpuu'"):
        ws.save(program, path, targets=["cpuu"])
    assert sorted(os.listdir(tmp_path)) == ["link.wstep", "small.wstep"]
