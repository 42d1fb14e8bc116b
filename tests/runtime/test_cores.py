"""How many threads a call gets, from the affinity mask, OpenMP's settings and the cgroup."""

import os
import subprocess
import sys

import pytest
import torch

import wholestep as ws
from wholestep.errors import WholestepWarning
from wholestep.runtime import cores

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")


@pytest.fixture
def threads_given(tmp_path, monkeypatch):
    """`default_threads` on 16 cores, with these files of cgroups."""

    def threads(own="0::/\n", files=(), variable=""):
        (tmp_path / "own").write_text(own)
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
        return cores.default_threads.__wrapped__()

    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "core_count", lambda: 16)
    monkeypatch.setattr(cores, "shared_cores", cores.shared_cores.__wrapped__)
    return threads


def _version_1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/\n", {}, 16),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 16),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "1000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 16),
        ("0::/pod/app\n", {"pod/cpu.max": "400000 100000\n", "pod/app/cpu.max": "max 1000\n"}, 4),
        ("5:cpuset:/\n3:cpu,cpuacct:/docker/a:b\n", _version_1("200000\n"), 2),
        ("3:cpu,cpuacct:/\n", _version_1("-1\n"), 16),
    ],
)
def test_a_containers_quota_is_followed(threads_given, own, files, expected):
    assert threads_given(own, files) == expected


@pytest.mark.parametrize(("variable", "expected"), [("1", 1), (" 6 ", 6), ("5,2", 5), ("99", 16)])
def test_omp_num_threads_comes_before_the_quota(threads_given, variable, expected):
    assert threads_given(files={"cpu.max": "200000 100000"}, variable=variable) == expected


@pytest.mark.parametrize("variable", ["0", "-2", "many", "1.5"])
def test_a_bad_omp_num_threads_is_named(threads_given, variable):
    with pytest.warns(WholestepWarning, match=f"OMP_NUM_THREADS is '{variable}', and is ignored"):
        assert threads_given(variable=variable) == 16


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script with `call`, which calls a saved product and gives its number of threads."""
    path, weight = tmp_path_factory.mktemp("cores") / "f.wstep", torch.ones(256, 256)
    ws.save(ws.trace(lambda x: x @ weight, torch.ones(24, 256)), path)
    start = f"""
import gc, os, sys, threading, numpy as np
def call(program=None):
    import wholestep as ws
    from wholestep.lowering.cpu.emit.scheduler import Call
    program = program or ws.load({str(path)!r})
    assert (program(np.ones((24, 256), "f")) == 256).all() and not program.compiler.compilations
    call.program = program
    (frame,) = (x for x in gc.get_objects() if type(x).__name__ == "Frame" and hasattr(x, "words"))
    return frame.words[Call.THREADS]
"""

    def run(script, **variables):
        inherited = {name: x for name, x in os.environ.items() if not name.startswith("OMP_")}
        command, variables = [sys.executable, "-c", start + script], inherited | variables
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


@needs_two_cores
@pytest.mark.parametrize("count", ["1", "2"])
def test_omp_num_threads_holds_without_torch(run, count):
    script = "print(call(), threading.active_count(), 'torch' in sys.modules)"
    assert run(script, OMP_NUM_THREADS=count) == [count, count, "False"]


@needs_two_cores
def test_threads_under_omp_proc_bind_and_in_a_worker_forked_before_the_import(run):
    """The worker has a dead OpenMP pool and one core. It starts threads of its own, unpinned."""
    script = """
import signal, torch
torch.ones(1 << 20).sin()
assert len(os.sched_getaffinity(0)) == 1
if os.fork() == 0:
    signal.alarm(200)
    count = call()
    (helper,) = (x for x in threading.enumerate() if x.name == "wholestep")
    print(count, len(os.sched_getaffinity(helper.native_id)) > 1, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
print(call(), threading.active_count())
"""
    found = run(script, OMP_PROC_BIND="close", OMP_PLACES="threads", OMP_NUM_THREADS="2")
    assert found == ["2", "True", "2", "1"]


def test_openmp_keeps_its_threads_when_a_program_needs_fewer(run):
    script = """
import torch, wholestep.runtime.cores as cores
cores.core_count = lambda: 3
torch.set_num_threads(8)
x, seen = torch.ones(1 << 20), set()
x.sin(), call()
before = set(os.listdir("/proc/self/task"))
for _ in range(3):
    x.sin()
    count = call(call.program)
    seen.update(os.listdir("/proc/self/task"))
print(1 < count < 8, len(seen - before))
"""
    assert run(script) == ["True", "0"]
