"""Code that is stored and restored, calls on NumPy arrays, and the cache on disk."""

import importlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.runtime.cache.compiler import Compiler
from wholestep.runtime.cache.disk import DiskCache

KEYS = [f"{number:064x}" for number in range(8)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "50")
    return tmp_path / "cache"


def compilations(device="xla:cpu"):
    compiled = ws.compile(lambda x: x * 3, device=device)
    assert compiled(torch.tensor(2**40)) == 3 * 2**40
    return ws.explain(compiled).compilations


@pytest.mark.parametrize("device", ["xla:cpu", "cpu", "flex"])
def test_a_training_step_from_the_cache_trains_as_eager_does(folder, device):
    for expected in (1, 0):
        twin, eager = trainer(), trainer()
        step = ws.compile(twin.step, device=device)
        for _ in range(3):
            x, y = batch()
            assert_close(step(x, y), eager.step(x, y))
        assert_same_state(twin, eager)
        assert ws.explain(step).compilations == expected


def test_a_second_process_compiles_nothing_and_can_call_lapack(folder):
    script = """
import sys, numpy as np, wholestep as ws
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.runtime.cache.compiler import Compiler
x, compiler = ops.placeholder(np.dtype("float64"), (2, 2)), Compiler()
graph = Graph([Input(x, Role.ARGUMENT, "x")], ops.cholesky(x)[:1])
(root,) = compiler.compile(graph, ws.Device("xla:cpu")).bind_arrays([])([np.diag([4.0, 9.0])], [])
print(compiler.compilations, root.tolist(), "torch" in sys.modules)
"""
    for count in (1, 0):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (f"{count} [[2.0, 0.0], [0.0, 3.0]] False\n", "")


def test_a_damaged_entry_is_compiled_again_and_mended(folder):
    assert compilations() == 1
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]):
        entry.write_bytes(damaged)
        assert [compilations(), compilations()] == [1, 0]
    DiskCache().put(entry.stem, b"[]\nintact, but not code")
    assert [compilations(), compilations()] == [1, 0]


def test_an_edit_of_a_generator_is_never_served_old_code(folder, tmp_path):
    """Not in a later process, and not through one that was running when the edit was made."""
    package = tmp_path / "checkout" / "wholestep"
    shutil.copytree(Path(ws.__file__).parent, package)
    for layer in ("ir", "lowering", "runtime"):
        source = Path(importlib.import_module(f"wholestep.{layer}").__file__).parent
        shutil.copytree(source, package / layer, dirs_exist_ok=True)
    ws.save(ws.trace(lambda x: x * 3, torch.ones(2)), package.parent / "f.wstep", targets=[])
    script = """
import sys, wholestep as ws
if sys.argv[1] == "edit":
    with open("wholestep/lowering/cpu/emit/loops.py", "a") as file:
        file.write("# Edited.")
print(ws.load("f.wstep", "cpu").compiler.compilations, ws.__file__)
"""
    for action, count in [("", 1), ("", 0), ("edit", 1), ("", 1), ("", 0)]:
        command = [sys.executable, "-c", script, action]
        done = subprocess.run(command, cwd=package.parent, capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (f"{count} {package / '__init__.py'}\n", "")


def test_an_entry_that_anyone_could_have_written_is_not_run(folder):
    assert compilations() == 1
    (entry,) = folder.iterdir()
    for mode in (0o602, 0o620):
        entry.chmod(mode)
        assert compilations() == 1
    entry.unlink()
    os.mkfifo(entry)
    assert [compilations(), compilations()] == [1, 0]


def test_a_folder_that_cannot_be_written_is_harmless(folder):
    folder.write_text("a file stands in its place, which also stops root")
    assert [compilations(), compilations()] == [1, 1]


def test_a_size_of_zero_turns_it_off_and_a_bad_one_is_named(folder, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "0")
    assert compilations() == 1
    assert not folder.exists()
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "2GB")
    with pytest.raises(ws.errors.WholestepError, match="WHOLESTEP_CACHE_MB is '2GB'"):
        compilations()


def test_the_least_recently_used_go_first_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "0.0035")
    cache = DiskCache()
    for age, key in enumerate(KEYS[:3]):
        cache.put(key, bytes(1000))
        os.utime(folder / f"{key}.code", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    assert cache.get(KEYS[0]) == bytes(1000)
    cache.put(KEYS[3], bytes(1000))
    cache.put(KEYS[4], bytes(4000))
    assert [cache.get(key) is not None for key in KEYS[:5]] == [True, False, True, True, False]
    cache.clear()
    assert os.listdir(folder) == ["notes.txt"]


def test_racing_writers_and_readers_see_whole_entries(folder, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "0.35")

    def churn(start):
        cache, found = DiskCache(), []
        for key in (KEYS * 4)[start:]:
            cache.put(key, key.encode() * 1500)
            found.append((key, cache.get(key)))
        return found

    with ThreadPoolExecutor(4) as pool:
        hits = [pair for found in pool.map(churn, range(4)) for pair in found if pair[1]]
    assert hits
    assert all(code == key.encode() * 1500 for key, code in hits)
    assert sum(entry.nbytes for entry in DiskCache().entries()) <= 350_000


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("device", ["ndarray", "xla:cpu", "cpu"])
def test_a_call_on_arrays_updates_them_in_place_unless_a_check_fails(device, moved):
    table = torch.zeros(64, 64)
    graph = ws.trace(lambda rows: table.add_(1)[rows], torch.zeros(40, dtype=torch.int64)).ir
    executable, state = Compiler().compile(graph, ws.Device(device)), [np.zeros((64, 64), "f")]
    if moved:
        executable.inner.move_arrays(state)
    run = executable.bind_arrays(state)
    (first,), (second,) = run([np.arange(40)], []), run([np.arange(40)], [])
    with pytest.raises(IndexError):
        run([np.arange(40) + 30], [])
    assert [np.unique(x).tolist() for x in (first, second, *state)] == [[1], [2], [2]]
