"""Sentences of natural length through all-MiniLM-L6-v2, one at a time, with no cache on disk.

The part `trainer` fine-tunes DistilBERT on them, with each batch padded to its longest sentence.
"""

import argparse
import gc
import os
import random
import re
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import psutil
import torch
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

import wholestep as ws

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NAMES = "input_ids", "token_type_ids", "attention_mask"
TUNED = "distilbert/distilbert-base-uncased"
DYNAMIC = {name: {1: "length"} for name in NAMES}
clock = time.perf_counter


def sentences(count):
    """From Python's language reference, which every installation has."""
    paragraphs = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    prose = (x for x in paragraphs if not re.search(r">>>|::=|[|#]|[-=*~]{3}", x))
    found = dict.fromkeys(x for text in prose for x in re.split(r"(?<=\.) (?=[A-Z])", text))
    return random.Random(0).sample([x for x in found if x.endswith(".")], count)


def timed_pass(function, batches):
    """The seconds, and each result."""
    start = clock()
    results = [function(**batch).last_hidden_state for batch in batches]
    return clock() - start, results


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
    by_shape = {shape: ws.compile(model, dynamic=False) for shape in examples}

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


def tuned(is_compiled, steps):
    """The seconds that `Trainer.train` takes, and each step's loss."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TUNED)
    no_dropout = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    model = AutoModelForSequenceClassification.from_pretrained(TUNED, **no_dropout)
    data = [{**tokenizer(x), "label": int(" the " in x)} for x in sentences(400)]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": steps, "logging_steps": 1, "save_strategy": "no"}
        settings |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none"}
        arguments = TrainingArguments(folder, **settings)
        trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        train = ws.compile(trainer.train) if is_compiled else trainer.train
        start = clock()
        train()
        seconds = clock() - start
    if is_compiled:
        report = ws.explain(train)
        print(f"{report.captures} captures, {report.compilations} compilations")
    return seconds, [x["loss"] for x in trainer.state.log_history if "loss" in x]


def tuning(steps):
    (ours, found), (eager, expected) = (tuned(side, steps) for side in (True, False))
    torch.testing.assert_close(found[:10], expected[:10], rtol=1e-2, atol=1e-3)
    print(
        f"{steps} steps: eager {eager:.1f} s, ours {ours:.1f} s, {eager / ours:.2f} times as fast"
    )


def main():
    global clock
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["passes", "memory", "trainer", []])
    parser.add_argument("--named", action="store_true", help="name the axes with dynamic=")
    parser.add_argument("--sentences", type=int, default=400)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--sizes", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    clock = time.process_time if options.cpu_time else clock
    if "trainer" in (options.parts or ["trainer"]):
        tuning(options.steps)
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
