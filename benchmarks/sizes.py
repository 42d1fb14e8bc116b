"""Sentences of natural length through all-MiniLM-L6-v2, one at a time, with no cache on disk."""

import argparse
import gc
import os
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoModel, AutoTokenizer

import wholestep as ws

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = "input_ids", "token_type_ids", "attention_mask"
DYNAMIC = {name: {1: "length"} for name in NAMES}


def sentences(count):
    """From Python's language reference, which every installation has."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    prose = (x for x in paragraphs if not re.search(r">>>|::=|[|#]|[-=*~]{3}", x))
    found = dict.fromkeys(x for text in prose for x in re.split(r"(?<=\.) (?=[A-Z])", text))
    return random.Random(0).sample([x for x in found if x.endswith(".")], count)


def timed_pass(function, batches):
    """The seconds, and each result."""
    start = time.perf_counter()
    results = [function(**batch).last_hidden_state for batch in batches]
    return time.perf_counter() - start, results


def passes(model, batches, dynamic, turns):
    timed_pass(model, batches[:20])
    eager, expected = timed_pass(model, batches)
    compiled = ws.compile(model, dynamic=dynamic)
    first, found = timed_pass(compiled, batches)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    report = ws.explain(compiled)
    eager = min(eager, timed_pass(model, batches)[0])
    print(f"eager: {eager:.2f} s")
    print(f"first pass: {first:.2f} s, {first / eager:.2f} of eager's time", end=", ")
    print(f"{report.captures} captures, {report.compilations} compilations")

    examples = {batch["input_ids"].shape: batch for batch in batches}
    by_shape = {shape: ws.compile(model) for shape in examples}

    def exact(**batch):
        return by_shape[batch["input_ids"].shape](**batch)

    torch.testing.assert_close(timed_pass(exact, batches)[1], expected, rtol=1e-3, atol=1e-4)
    pairs = [[timed_pass(x, batches)[0] for x in (compiled, exact)] for _ in range(turns)]
    later, own = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"later passes: {later:.2f} s, {later / own:.2f} of the time of code for each length")


def memory(model, dynamic, count):
    """Batches of 1 to 4 sentences of 1 to 128 tokens."""
    dynamic = dynamic and {name: {0: "batch", 1: "length"} for name in NAMES}
    compiled, process, draw = ws.compile(model, dynamic=dynamic), psutil.Process(), random.Random(0)
    for number in range(1, count + 1):
        ids = torch.randint(1000, 2000, (draw.randint(1, 4), draw.randint(1, 128)))
        batch = dict(zip(NAMES, (ids, torch.zeros_like(ids), torch.ones_like(ids)), strict=True))
        found = compiled(**batch).last_hidden_state
        if number % (count // 5) == 0:
            expected = model(**batch).last_hidden_state
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
            gc.collect()
            held, report = process.memory_info().rss / 1e6, ws.explain(compiled)
            print(f"after {number} random sizes: {held:.0f} MB, {report.compilations} compilations")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["passes", "memory", []])
    parser.add_argument("--named", action="store_true", help="name the axes with dynamic=")
    parser.add_argument("--sentences", type=int, default=400)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--sizes", type=int, default=10_000)
    options = parser.parse_args()
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    torch.set_grad_enabled(False)
    model, dynamic = AutoModel.from_pretrained(MODEL).eval(), DYNAMIC if options.named else None
    if "passes" in (options.parts or ["passes"]):
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        batches = [dict(tokenizer(x, return_tensors="pt")) for x in sentences(options.sentences)]
        lengths = sorted(batch["input_ids"].shape[1] for batch in batches)
        print(f"{len({*lengths})} lengths, from {lengths[0]} to {lengths[-1]} tokens")
        passes(model, batches, dynamic, options.turns)
    if "memory" in (options.parts or ["memory"]):
        memory(model, dynamic, options.sizes)


if __name__ == "__main__":
    main()
