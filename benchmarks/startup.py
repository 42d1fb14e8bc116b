"""How soon a saved model gives its first result, how fast it then is, and what loading it takes.

    python benchmarks/startup.py [prepare] [start] [phases] [steady] [threads] [memory]

The model is all-MiniLM-L6-v2, which is downloaded, on one sentence of 32 tokens. `prepare` exports
it for each side and warms torch.compile's cache. Every side's result is checked against eager's.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OURS, COMPILE, AOTI, ONNX, EAGER = (
    "wholestep",
    "torch.compile",
    "AOTInductor",
    "onnxruntime",
    "eager",
)
TOLERANCE = 1e-4

_MODEL = """
import torch
from transformers import AutoModel
torch.set_grad_enabled(False)
model = AutoModel.from_pretrained("pretrained").eval()
ids, mask = map(torch.from_numpy, (ids, mask))
class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state
encoder = Encoder().eval()
"""
# Each is a whole program, as a user would write it, given `ids` and `mask` as NumPy arrays.
PREPARE = {
    EAGER: _MODEL + "np.save('expected.npy', encoder(ids, mask).numpy())",
    OURS: _MODEL + "import wholestep as ws; ws.save(ws.trace(encoder, ids, mask), 'model.wstep')",
    COMPILE: _MODEL + "torch.compile(encoder)(ids, mask)",
    AOTI: _MODEL
    + "exported = torch.export.export(encoder, (ids, mask))\n"
    + "torch._inductor.aoti_compile_and_package(exported, package_path='model.pt2')",
    ONNX: _MODEL + "torch.onnx.export(encoder, (ids, mask), 'model.onnx', verbose=False)",
}
START = {
    EAGER: _MODEL + "result = encoder(ids, mask)",
    OURS: "import wholestep as ws; result = ws.load('model.wstep')(ids, mask)",
    COMPILE: _MODEL
    + "result = torch.compile(encoder)(ids, mask)\n"
    + "assert not torch._dynamo.utils.counters['inductor']['fxgraph_cache_miss'], 'a cold cache'",
    AOTI: "import torch, torch._inductor\n"
    + "model = torch._inductor.aoti_load_package('model.pt2')\n"
    + "result = model(torch.from_numpy(ids), torch.from_numpy(mask))",
    ONNX: "import onnxruntime\n"
    + "session = onnxruntime.InferenceSession('model.onnx')\n"
    + "(result,) = session.run(None, {'ids': ids, 'mask': mask})",
}
_CHECK = f"""
finished = time.time()
error = np.abs(np.asarray(result) - np.load("expected.npy")).max()
assert error < {TOLERANCE}, f"the result is off by {{error}}"
print(finished)
"""
_STEADY = f"""
import statistics, wholestep as ws
sides = [ws.compile(encoder, options=ws.Options(whole=True)), ws.load("model.wstep")]
for side in sides:
    assert np.abs(side(ids, mask).numpy() - np.load("expected.npy")).max() < {TOLERANCE}
def seconds(side):
    start = time.perf_counter()
    side(ids, mask)
    return time.perf_counter() - start
turns = [[statistics.median(seconds(side) for _ in range(15)) for side in sides] for _ in range(15)]
print([*map(statistics.median, zip(*turns)), statistics.median(b / a for a, b in turns)])
"""
_PHASES = {
    OURS: {
        "importing the runtime": "import wholestep as ws; load = ws.load",
        "loading the file": "program = load('model.wstep')",
        "the first call": "program(ids, mask)",
    },
    ONNX: {
        "importing the runtime": "import onnxruntime",
        "loading the file": "session = onnxruntime.InferenceSession('model.onnx')",
        "the first call": "session.run(None, {'ids': ids, 'mask': mask})",
    },
}
# All threads call one loaded program. The counts take turns, and each is compared with the first.
_THREADS = f"""
import statistics, wholestep as ws
from concurrent.futures import ThreadPoolExecutor
program, expected, pool = ws.load("model.wstep"), np.load("expected.npy"), ThreadPoolExecutor(8)
def serve(calls):
    return [program(ids, mask) for _ in range(calls)]
def calls_per_second(threads):
    start = time.perf_counter()
    results = list(pool.map(serve, [96 // threads] * threads))
    seconds = time.perf_counter() - start
    assert np.abs(np.array(results) - expected).max() < {TOLERANCE}
    return 96 / seconds
turns = np.array([[calls_per_second(threads) for threads in (1, 2, 8)] for _ in range(8)])[1:]
print([np.median(turns, 0).tolist(), np.median(turns / turns[:, :1], 0).tolist()])
"""
_BESIDE_A_COMPILATION = """
import threading, wholestep as ws
program, waits = ws.load("model.wstep"), []
ws.compile(torch.sin)(torch.ones(1)), program(ids, mask)
compiled = ws.compile(encoder, options=ws.Options(whole=True))
(other := threading.Thread(target=torch.no_grad()(compiled), args=(ids, mask))).start()
while other.is_alive():
    start = time.perf_counter()
    program(ids, mask)
    waits.append(time.perf_counter() - start)
assert ws.explain(compiled).compilations == 1
print([sum(waits), float(np.median(waits)), max(waits)])
"""
_LARGE = """
import torch, wholestep as ws
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(15))).requires_grad_(False)
ws.save(ws.trace(model, torch.ones(1, 4096)), "large.wstep")
np.save("large.npy", model(torch.ones(1, 4096)).numpy())
"""
# Importing wholestep and LLVM takes the same memory for any model, so the peak is given both ways.
_MEMORY = """
import re
def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
bare = resident("VmRSS")
import wholestep as ws
load, backend = ws.load, ws.Device("cpu").backend
imported = resident("VmRSS")
program = load({path!r})
assert np.abs(program({arguments}) - np.load({expected!r})).max() < {tolerance}
weights = sum(x.nbytes for x in program.contents.tensors.values())
print([weights, resident("VmHWM") - imported, resident("VmHWM") - bare])
"""


def _python(script: str, folder: Path, **variables: str) -> Any:
    """Runs it in a new process, and gives the last line that it prints."""
    prelude = "import time, numpy as np; ids, mask = np.load('ids.npy'), np.load('mask.npy')\n"
    settings = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "WHOLESTEP_CACHE_MB": "0"}
    command = [sys.executable, "-W", "error:model.wstep", "-c", prelude + script]
    environment = os.environ | settings | variables
    # Or PyTorch's sides would spend most of their time compiling Python to bytecode.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return (done.stdout.splitlines() or [""])[-1]


def prepare(folder: Path, sides: list[str]) -> None:
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(1000, 30000, (1, 32)))
    np.save(folder / "mask.npy", (np.arange(32) < 24).astype(np.int64)[None])
    if not (folder / "pretrained").exists():
        fetch = f"from transformers import AutoModel; model = AutoModel.from_pretrained({MODEL!r})"
        _python(f"{fetch}; model.save_pretrained('pretrained')", folder)
    for side in sides if (folder / "expected.npy").exists() else dict.fromkeys([EAGER, *sides]):
        print(f"preparing {side}", file=sys.stderr)
        _python(PREPARE[side], folder)


def start(folder: Path, sides: list[str], rounds: int) -> None:
    times: dict[str, list[float]] = {side: [] for side in sides}
    for side in sides * rounds:  # In turns, so that a change in the machine's load hits all.
        started = time.time()
        times[side].append(float(_python(START[side] + _CHECK, folder)) - started)
    print("from process start to first result")
    for side, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds, times.get(OURS, seconds), strict=True)]
        print(
            f"  {side:14} {statistics.median(seconds):6.2f} s ({min(seconds):.2f} to "
            f"{max(seconds):.2f})  {statistics.median(ratios):5.1f} times {OURS}'s"
        )


def phases(folder: Path, sides: list[str], rounds: int) -> None:
    """Where the start goes, after Python and NumPy, which take the same for each side."""
    scripts = {
        side: "times = [time.perf_counter()]\n"
        + "".join(f"{code}; times.append(time.perf_counter())\n" for code in steps.values())
        + "print(np.diff(times).tolist())"
        for side, steps in _PHASES.items()
        if side in sides
    }
    turns = [[json.loads(_python(x, folder)) for x in scripts.values()] for _ in range(rounds)]
    for side, medians in zip(scripts, np.median(turns, 0), strict=True):
        parts = (f"{name} {x * 1e3:.0f} ms" for name, x in zip(_PHASES[side], medians, strict=True))
        print(f"  {side:14} {', '.join(parts)}")


def threads(folder: Path) -> None:
    print("calls per second of one loaded program, from 1, 2 and 8 threads")
    for label, count in ("one core a call", "1"), ("all cores", ""):
        rates, ratios = json.loads(_python(_THREADS, folder, OMP_NUM_THREADS=count))
        cells = (f"{rate:4.0f} ({ratio:.2f}x)" for rate, ratio in zip(rates, ratios, strict=True))
        print(f"  {label:16} {'  '.join(cells)}")
    script = _MODEL + _BESIDE_A_COMPILATION
    whole, median, longest = json.loads(_python(script, folder, OMP_NUM_THREADS="1"))
    print(
        f"while another thread captures and compiles for {whole:.1f} s, a call takes "
        f"{median * 1e3:.0f} ms, and at most {longest * 1e3:.0f} ms"
    )


def steady(folder: Path) -> None:
    compiled, loaded, ratio = json.loads(_python(_MODEL + _STEADY, folder))
    print(f"compiled {compiled * 1e3:.2f} ms, loaded {loaded * 1e3:.2f} ms: {ratio:.3f} times")


def memory(folder: Path) -> None:
    _python(_LARGE, folder)
    print("peak extra memory of loading and one call, over the weights' size")
    for path, arguments, expected in [
        ("model.wstep", "ids, mask", "expected.npy"),
        ("large.wstep", "np.ones((1, 4096), 'f')", "large.npy"),
    ]:
        script = _MEMORY.format(
            path=path, arguments=arguments, expected=expected, tolerance=TOLERANCE
        )
        weights, loading, whole = json.loads(_python(script, folder))
        ratios = f"{loading / weights:.2f}, and {whole / weights:.2f} with the imports"
        print(f"  {weights / 1e6:5.0f} MB: {ratios}")
    (folder / "large.wstep").unlink()


def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--sides", nargs="+", choices=START, default=list(START))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=cache / "wholestep-benchmarks" / "startup")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    parts = {
        "prepare": lambda: prepare(folder, arguments.sides),
        "start": lambda: start(folder, arguments.sides, arguments.rounds),
        "phases": lambda: phases(folder, arguments.sides, arguments.rounds),
        "steady": lambda: steady(folder),
        "threads": lambda: threads(folder),
        "memory": lambda: memory(folder),
    }
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part called {min(unknown)!r}")
    folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
