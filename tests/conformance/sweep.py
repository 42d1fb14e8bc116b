"""Runs PyTorch's OpInfo database through ws.compile, and compares with eager."""

import argparse
import collections
import importlib
import itertools
import json
import os
import re
import signal
import sys
from pathlib import Path

import opinfo_entries
import opinfo_judge
import opinfo_report
import torch

ROOT = Path(__file__).resolve().parents[2]
_ENTRIES_PER_PROCESS = 150


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", nargs="+", default=["cpu"])
    add("--dtype", nargs="+", default=["float32"])
    add("--mode", nargs="+", default=["forward"], choices=opinfo_judge.MODES)
    add("--ops", default="", help="only entries whose name this regular expression finds")
    add("--skip", default="$^", help="leave out entries whose name this one finds")
    add("--samples", type=int, default=4, help="the most samples of one entry")
    add("--seed", type=int, default=0)
    add("--results", type=Path, default=ROOT / "build" / "conformance.jsonl")
    add("--patience", type=int, default=300, help="seconds until an entry counts as a crash")
    add("--resume", action="store_true", help="leave out what has a result")
    add("--failed", action="store_true", help="only what last failed or was refused")
    add("--inherit", action="store_true", help="on flex, leave out what cpu has settled")
    add("--write-docs", action="store_true", help="write docs/operators.md from all results")
    add("--verbose", action="store_true", help="print tracebacks and wrong values")
    return parser.parse_args(argv)


def load(path):
    """The latest record for each (device, dtype, mode, name). Files merge by concatenation."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(record["key"]): record for record in map(json.loads, lines)}


def _save(options, key, verdict):
    with options.results.open("a") as file:
        print(json.dumps({"key": key, "limit": options.samples, **verdict._asdict()}), file=file)
    if verdict.status not in ("pass", "excluded"):
        print(verdict.status, *key, "|", verdict.detail, flush=True)


def _wanted(options, run):
    known = load(options.results)
    for name, entry in opinfo_entries.entries().items():
        lowered = known.get(("cpu", *run[1:], name)) if run[0] == "flex" else None
        if options.inherit and lowered and opinfo_report.is_settled(lowered):
            continue
        status = known.get((*run, name), {}).get("status")
        if (
            re.search(options.ops, name)
            and not re.search(options.skip, name)
            and opinfo_judge.applies(entry, getattr(torch, run[1]), run[2])
            and not (options.resume and status)
            and not (options.failed and status in (None, "pass", "excluded"))
        ):
            yield (*run, name)


def _judge(options, key):
    device, dtype, mode, name = key
    entry, dtype = opinfo_entries.entries()[name], getattr(torch, dtype)
    try:
        return opinfo_judge.judge(
            entry, device, dtype, mode, options.samples, options.seed, options.verbose
        )
    except Exception as error:
        return opinfo_judge.Verdict("crash", f"while comparing: {error!r}"[:300])


def _run_in_child(options, keys):
    """Returns how many of `keys` now have a result. A child that dies costs one entry."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            for key in keys:
                signal.alarm(options.patience)
                _save(options, key, _judge(options, key))
                os.write(writer, b".")
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as progress:
        done = len(progress.read())
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if done < len(keys):
        late = f"did not finish in {options.patience} s"
        detail = late if code == -signal.SIGALRM else f"the process died with code {code}"
        _save(options, keys[done], opinfo_judge.Verdict("crash", detail))
    return min(done + 1, len(keys))


def main(argv=None):
    options = parse(argv)
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    options.results.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    importlib.import_module("wholestep.entry_points")  # Once, not in every child.
    failed = False
    for run in itertools.product(options.device, options.dtype, options.mode):
        keys = pending = list(_wanted(options, run))
        while pending:
            pending = pending[_run_in_child(options, pending[:_ENTRIES_PER_PROCESS]) :]
        known = load(options.results)
        counts = collections.Counter(known[key]["status"] for key in keys)
        print(*run, dict(counts))
        failed |= "crash" in counts or "WRONG" in counts
    if options.write_docs:
        (ROOT / "docs").mkdir(exist_ok=True)
        (ROOT / "docs" / "operators.md").write_text(opinfo_report.page(load(options.results)))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
