"""Runs scenarios in every process of a job: `job.py [--ranks N] [--quick] [NAME...]`.

With `--ranks` it forks, so that torch is imported once. Without, torchrun starts it.
"""

import argparse
import datetime
import os
import pathlib
import sys
import tempfile
import time
import warnings

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import collective_scenarios  # noqa: F401
import ddp_scenarios  # noqa: F401
import torch
import torch.distributed as dist
from ranks import QUICK, SCENARIOS

import wholestep.compiled  # noqa: F401

PATIENCE = datetime.timedelta(seconds=int(os.environ.get("PATIENCE", 600)))


def run(names, **place):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # Older releases have only the older names.
    dist.init_process_group("gloo", timeout=PATIENCE, **place)
    for name in names:
        start = time.process_time()
        SCENARIOS[name]()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed {name} ({time.process_time() - start:.1f} s)", flush=True)
    dist.destroy_process_group()


def forked(rank, size, folder, names):
    run(names, init_method=f"file://{folder}/store", rank=rank, world_size=size)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    names = given.names or [x for x in SCENARIOS if x in QUICK or not given.quick]
    if given.ranks is None:
        return run(names)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = given.ranks, folder, names
        return torch.multiprocessing.start_processes(
            forked, arguments, given.ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
