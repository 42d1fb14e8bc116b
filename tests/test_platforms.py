"""Windows and macOS by simulation: the names and files that they lack are taken away.

This shows that no call needs Linux. It cannot show that LLVM's code runs there.
"""

import os
import subprocess
import sys

import pytest
import torch

import wholestep as ws

_PRETEND = """
import ctypes, mmap, os, platform, select, sys, sysconfig, warnings, zipfile
import llvmlite.binding, numpy as np
system = sys.argv[1]
missing = "sched_getaffinity sched_setaffinity MADV_HUGEPAGE"
if system == "win32":
    import torch, torch._dynamo, networkx
    missing += " fork register_at_fork getuid sysconf O_NONBLOCK RTLD_NOLOAD poll"
    missing += " MAP_PRIVATE MAP_ANONYMOUS"
    sys.modules.update(fcntl=None, resource=None, pwd=None)
    libc = ctypes.CDLL(None)
    ctypes.CDLL = {
        "kernel32": {"SwitchToThread": libc.sched_yield},
        "ucrtbase": {"_timespec64_get": libc.timespec_get},
    }.__getitem__
for module in os, mmap, select:
    for name in missing.split():
        vars(module).pop(name, None)

def no_linux_files(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])

sysconfig.get_paths(), platform.processor()
sys.addaudithook(no_linux_files)
sys.platform = system
warnings.simplefilter("error")

import wholestep as ws
from wholestep.cli import main
x = np.ones((256, 256), "f")
for compilations in 1, 0:
    program = ws.load("f.wstep")
    assert (program(x) == 256).all() and program.compiler.compilations == compilations
assert ws.explain(program).time_by_line
ws.save(program, "f.wstep")
np.save("x.npy", x)
assert main(["run", "f.wstep", "x.npy", "-o", "y.npy"]) == 0 and (np.load("y.npy") == 256).all()
if system == "win32":
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.5)
    step = lambda: (optimizer.zero_grad(), weight.sum().backward(), optimizer.step())
    ws.compile(step, options=ws.Options(whole=True))()
    assert weight.tolist() == [0.5, 0.5]
"""


@pytest.mark.parametrize(
    ("system", "cache"), [("win32", "AppData/Local"), ("darwin", "Library/Caches")]
)
def test_loading_compiling_caching_and_saving(tmp_path, system, cache):
    ws.save(ws.trace(lambda x: x @ x, torch.ones(256, 256)), tmp_path / "f.wstep", targets=[])
    variables = {"HOME": str(tmp_path), "WHOLESTEP_CACHE_MB": "10"}
    variables |= {"XDG_CACHE_HOME": "", "WHOLESTEP_CACHE_DIR": ""}
    command = [sys.executable, "-c", _PRETEND, system]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | variables)
    assert list((tmp_path / cache / "wholestep").glob("*.code"))
