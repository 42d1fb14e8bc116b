"""Compares seeded random programs with eager PyTorch, and prints each kind of fault cut down."""

import argparse
import collections
import gc
import os
import pathlib
import re
import sys
import warnings

from tqdm import tqdm

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from fuzz.comparison import faults, is_refusal, report
from fuzz.layers import generate_layers
from fuzz.programs import generate, generate_wide

KINDS = {"views": generate, "wide": generate_wide, "layers": generate_layers}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default="views")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", help="run only these")
    parser.add_argument("--devices", nargs="+", default=["ndarray", "cpu"])
    parser.add_argument("--batch", type=int, default=50, help="programs compiled at once")
    parser.add_argument("--reports", type=int, default=3, help="how many of a kind to cut down")
    return parser.parse_args()


def kind_of(fault):
    opening = re.sub(r"\d+", "N", " ".join(str(fault).split()))[:48]
    return f"{'refused' if is_refusal(fault) else 'WRONG'}: {opening}"


def main():
    options = parse_options()
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    warnings.filterwarnings("ignore", module="<program>|<string>")
    gc.freeze()  # Each full collection would walk all of torch.
    seeds = options.seeds or range(options.first_seed, options.first_seed + options.count)
    matched, failed = collections.Counter(), collections.defaultdict(list)
    for start in tqdm(range(0, len(seeds), options.batch), mininterval=5, disable=None):
        programs = list(map(KINDS[options.kind], seeds[start : start + options.batch]))
        for device in options.devices:  # Each is given only what those before it got right.
            for program, fault in faults(programs, device):
                programs.remove(program)
                alike = failed[device, kind_of(fault)]
                alike.append(program.seed)
                if len(alike) <= (1 if is_refusal(fault) else options.reports):
                    print(report(program, fault, device), flush=True)
            matched[device] += len(programs)
    for device, count in matched.items():
        print(f"{device}: {count} match eager")
    for (device, kind), alike in failed.items():
        print(f"{device}: {len(alike)} {kind}... Seeds:", *alike[:20])
    return int(any(kind.startswith("WRONG") for _, kind in failed))


if __name__ == "__main__":
    sys.exit(main())
