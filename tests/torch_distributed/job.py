"""Runs scenarios in every process of a job: `job.py [--ranks N] [--quick] [NAME...]`.

With `--ranks` it forks, so that torch is imported once. Without, torchrun starts it.
"""

import argparse
import datetime
import multiprocessing
import os
import pathlib
import signal
import sys
import tempfile
import time
import warnings

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import collective_scenarios  # noqa: F401
import ddp_scenarios
import fsdp_scenarios  # noqa: F401
import torch
import torch.distributed as dist

import wholestep.compiled  # noqa: F401
from ranks import QUICK, SCENARIOS

PATIENCE = datetime.timedelta(seconds=int(os.environ.get("PATIENCE", 600)))


def run(names, loss=None, **place):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # Older releases have only the older names.
    dist.init_process_group("gloo", timeout=PATIENCE, **place)
    for name in names:
        SCENARIOS[name]()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed {name}", flush=True)
    if loss is None:
        return dist.destroy_process_group()
    return ddp_scenarios.lose_the_last_rank(signal.Signals[loss])


def fork(size, names, loss):
    """Returns whether all have ended well, except for one that is lost."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        place = {"init_method": f"file://{folder}/store", "world_size": size}
        processes = [
            multiprocessing.get_context("fork").Process(
                target=run, args=(names, loss), kwargs=place | {"rank": rank}
            )
            for rank in range(size)
        ]
        survivors = processes[:-1] if loss else processes
        try:
            for process in processes:
                process.start()
            while any(x.is_alive() for x in survivors) and not any(x.exitcode for x in survivors):
                time.sleep(0.1)
            return all(x.exitcode == 0 for x in survivors)
        finally:
            for process in processes:
                process.kill()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--lose", choices=["SIGKILL", "SIGSTOP"], help="the last rank, at the end")
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    names = given.names or [x for x in SCENARIOS if x in QUICK or not given.quick]
    if given.ranks is None:
        run(names)
    elif not fork(given.ranks, names, given.lose):
        sys.exit(1)


if __name__ == "__main__":
    main()
