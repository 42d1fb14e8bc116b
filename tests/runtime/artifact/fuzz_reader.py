"""Feeds the readers damaged files, under a memory cap. Only wholestep's own errors may come out.

    python tests/runtime/artifact/fuzz_reader.py --rounds 20000 --seed 1

Half of the damaged .wstep files get right checksums again, as a faulty writer's would have.
"""

import argparse
import collections
import copy
import json
import os
import random
import resource
import signal
import struct
import tempfile
import warnings
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each thread reserves address space.

import numpy as np

import wholestep as ws
from wholestep.cli import array_files, inspect
from wholestep.runtime.artifact import container, file

FIXTURE = Path(__file__).with_name("version_1.wstep")
MEMORY_CAP, CPU_SECONDS_CAP = 1 << 30, 5
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 2**31, 2**63, 10**30, 0.5, 1e308),
    *("", "add", "foreign", "../x", "a\nb", "\x1b[2J", "state", "float64", "seed"),
    *([], [[]], [0] * 40, {}, {"array": 0}, {"graph": {}}, {"size": ["pow", 9, 2**40]}),
]


def sections_of(path):
    with open(path, "rb") as opened:
        found = container.Container(opened)
        return {name: found.read(name, 1 << 30) for name in found.sizes if name != "end"}


def write_sealed(path, sections):
    with open(path, "wb") as opened:
        listed = [container.Section(name, len(x), [x]) for name, x in sections.items()]
        container.write_sections(opened, listed)


def damaged_bytes(data, rng):
    start = rng.randrange(min(len(data), rng.choice([64, 512, len(data)])))
    length, noise = rng.choice([1, 1, 4, 8, 100]), rng.randbytes(100)
    return rng.choice(
        [
            data[:start],
            data[:start] + data[start + length :],
            data[:start] + noise[:length] + data[start:],
            data[:start] + noise[:length] + data[start + length :],
            data[:start] + b"\xff" * length + data[start + length :],
            data + noise[:length],
        ]
    )


def damaged_json(text, rng):
    """Walks down at random, and there replaces, drops or repeats an item."""
    root = table = json.loads(text) or {"extra": None}
    if "cases" in root and rng.random() < 0.6:
        table = rng.choice(root["cases"])
    while True:
        key = rng.choice(list(table) if isinstance(table, dict) else range(len(table)))
        if not (table[key] and isinstance(table[key], dict | list)) or rng.random() < 0.1:
            break
        table = table[key]
    other = rng.choice(list(table.values()) if isinstance(table, dict) else table)
    near = table[key] + rng.choice([-1, 1]) if type(table[key]) is int else other
    table[key] = copy.deepcopy(
        rng.choice([rng.choice(ODD_VALUES), rng.choice(ODD_VALUES), other, near])
    )
    if rng.random() < 0.15:
        del table[key]
    return json.dumps(root).encode()


def damaged_sections(sections, rng):
    name = rng.choice(["program"] * 8 + ["weights", "constants"])
    data = sections[name]
    if name == "weights":
        end = 8 + struct.unpack("<Q", data[:8])[0]
        table = damaged_json(data[8:end], rng)
        return sections | {name: struct.pack("<Q", len(table)) + table + data[end:]}
    return sections | {name: (damaged_json if name == "program" else damaged_bytes)(data, rng)}


def load(path):
    inspect.summary(inspect.description(str(path), file.read(str(path), False, False)))
    ws.load(path, device="ndarray", native=False).state_dict()


def array_samples(folder):
    arrays = {"x": np.ones((2, 3), "f"), "y": np.arange(4)}
    np.save(folder / "sample.npy", arrays["x"])
    np.savez_compressed(folder / "sample.npz", **arrays)
    array_files.write_arrays(str(folder / "sample.safetensors"), arrays)
    return [path.read_bytes() for path in sorted(folder.glob("sample.*"))]


def fuzz(rounds, seed, folder):
    whole, samples = FIXTURE.read_bytes(), array_samples(folder)
    sections = [sections_of(x) for x in sorted(FIXTURE.parent.glob("*.wstep"))]
    path, outcomes = folder / "damaged", collections.Counter()
    for number in range(rounds):
        rng, kind = random.Random(f"{seed} {number}"), ("bytes", "sealed", "arrays")[number % 3]
        path.unlink(missing_ok=True)
        if kind == "sealed":
            write_sealed(path, damaged_sections(rng.choice(sections), rng))
        else:
            path.write_bytes(damaged_bytes(whole if kind == "bytes" else rng.choice(samples), rng))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_CAP)  # It ends the process.
        try:
            array_files.read_arrays(str(path)) if kind == "arrays" else load(path)
            assert kind != "bytes" or path.read_bytes() == whole, "damage went unnoticed"
            outcomes[kind, "accepted"] += 1
        except ws.errors.ArtifactError as error:
            assert not isinstance(error.__cause__, MemoryError), f"round {number} hit the cap"
            outcomes[kind, "refused"] += 1
        except BaseException as error:
            error.add_note(f"in round {number} of seed {seed}")
            raise
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    with tempfile.TemporaryDirectory() as name:
        for key, count in sorted(fuzz(arguments.rounds, arguments.seed, Path(name)).items()):
            print(*key, count)
