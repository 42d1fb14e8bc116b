"""Writes docs/operators.md from the sweep's records."""

import collections
import re
import textwrap

import opinfo_entries
import opinfo_judge
import torch

_INTRODUCTION = """\
# Operators

This page counts how many entries of PyTorch's own operator test database, OpInfo, give eager's
results through `ws.compile`. `make conformance` runs the sweep and writes the page. The database
of torch {version} has {total} entries, and a row covers those that support its dtype and mode on
a CPU.

## Results

{table}

An entry has the status of its worst sample. *Refused* is an `UnsupportedOpError` or a
`CaptureError`, or a call that raises because its data would need another shape. *Crash* is any
other exception, and *wrong* is a value, shape or dtype that differs from eager's. The share is of
the entries that were run and not excluded. Where *run* is less than *entries*, the others have no
result, and a combination without a row was not run.

`make conformance` gives the first two rows. Results accumulate, so each other row is one more run,
as in `make conformance ARGS="--device cpu --samples 1 --dtype int64 --mode forward"`.
{inherited}
## What runs on XLA

`cpu` and `flex` generate their own kernels, and give XLA the ops that have none:
factorizations, a few special functions, the rarer complex ones, and a branch or a loop that holds
one of those. XLA gets those ops alone if the rest of the graph has enough arithmetic, and
otherwise the whole graph, as with OpInfo's small samples. That is no fallback to PyTorch. *On XLA*
counts the passing entries for which it happened, and the tables below name them.

## Method

- Up to *samples* of each entry's samples are chosen with a seed, so most entries have samples that
  were not tried. Samples that eager rejects are left out, and those that draw random numbers only
  make up for a lack of others.
- `forward` compares results and arguments after the call, and `inplace` and `out` do so for those
  forms. `gradients` compares the input gradients for random cotangents. `errors` passes when every
  argument list that OpInfo lists as an error raises something, and is wrong otherwise.
- The tolerance is that of `torch.testing.assert_close`, or the widest that the entry declares for a
  CPU. A float result outside it passes only if it is within that tolerance of eager's float64
  result, or at most {factor} times as far from that as eager's own largest error.
- Where a result is not unique, something that is unique is compared, such as the product of the
  factors or the element that an index points at:
  {invariants}.
- The gradient of a sort is not unique among equal elements, and is compared all the same. So
  `msort` counts as wrong in bfloat16, where the sample has many ties and eager is not stable.
- Random ops are tested by their distributions, in tests/capture/rules/test_random_distributions.py.

To run a part, for example while adding a rule:

```sh
python tests/conformance/sweep.py --device ndarray --mode gradients --ops special --verbose
```
"""


def _table(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _reason(record):
    """Without what differs between samples, so that entries with one cause share a row."""
    detail = record["detail"].replace("|", "/")
    if re.match(r"capture tensor \d+ has no initialized value", detail):
        return "Python or a size needs the contents of a tensor"
    if re.match(r"the shape that \S+ returns depends on tensor data", detail):
        return "the result's shape depends on tensor data"
    return re.sub(r"^\S+ has no lowering on.*", "an op has no lowering on this device", detail)


def _by_run(records):
    """`flex` is `cpu` on a graph that needs no fallback, so it inherits what needs none."""
    runs = collections.defaultdict(dict)
    for (*run, name), record in records.items():
        runs[tuple(run)][name] = record
    notes = []
    for (device, dtype, mode), own in runs.items():
        if device == "flex":
            lowered = runs.get(("cpu", dtype, mode), {})
            same = {name: x for name, x in lowered.items() if name not in own and is_settled(x)}
            if same:
                notes.append(
                    f"For {dtype} `{mode}`, {len(own)} entries ran on `flex` itself. The other "
                    f"{len(same)} have their verdict from `cpu`, because `flex` compiles a graph "
                    "without fallbacks exactly as `cpu` does."
                )
            own.update(same)
    return runs, "".join(f"\n{textwrap.fill(note, 100)}\n" for note in notes)


def is_settled(record):
    """Whether a fallback could add nothing to this verdict."""
    return record["status"] in ("pass", "excluded") and "refused" not in record["detail"]


def _summary(run, records):
    _, dtype, mode = run
    entries = opinfo_entries.entries().values()
    total = sum(opinfo_judge.applies(entry, getattr(torch, dtype), mode) for entry in entries)
    counts = collections.Counter(record["status"] for record in records.values())
    comparable = len(records) - counts["excluded"]
    share = f"{counts['pass']} of {comparable} ({counts['pass'] / max(comparable, 1):.1%})"
    samples = "all" if mode == "errors" else min(x["limit"] for x in records.values())
    failures = (counts[status] for status in ("refused", "crash", "WRONG"))
    on_xla = sum(x["status"] == "pass" and x["through_xla"] for x in records.values())
    return [*run, samples, total, len(records), counts["excluded"], share, on_xla, *failures]


def _details(run, records):
    groups = collections.defaultdict(list)
    for name, record in records.items():
        if record["status"] != "pass":
            groups[record["status"].lower(), _reason(record)].append(name)
        elif record["fallbacks"]:
            groups["pass", "on PyTorch's kernel"].append(name)
        elif record["through_xla"] and run[0] != "flex":
            groups["pass", "on XLA"].append(name)
    rows = [[*cause, _names(names)] for cause, names in sorted(groups.items())]
    table = _table(["status", "reason", "entries"], rows)
    return f"\n### {' '.join(run)}\n\n{table}\n" if rows else ""


def page(records):
    runs, inherited = _by_run(records)
    header = "device,dtype,mode,samples,entries,run,excluded,pass,on XLA,refused,crash,wrong"
    introduction = _INTRODUCTION.format(
        version=torch.__version__.split("+")[0],
        total=len(opinfo_entries.entries()),
        table=_table(header.split(","), [_summary(*item) for item in runs.items()]),
        inherited=inherited,
        factor=opinfo_judge.ROUNDING_FACTOR,
        invariants=_names(opinfo_entries.INVARIANTS),
    )
    details = "".join(_details(*item) for item in runs.items())
    return f"{introduction}\n## Exclusions, fallbacks and entries that do not pass\n{details}"
