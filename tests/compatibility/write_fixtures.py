"""Wrote `fixtures/`, under release 0.1.0 (commit 31b23af). It keeps the files that exist.

A fixture stands for a file that a user already has, so never write one again: if its test fails,
the product has to learn to read it. To add one, run this with that release installed.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import wholestep as ws

sys.path.insert(0, str(Path(__file__).parents[1]))

from compatibility import programs
from compatibility.programs import FIXTURES, wave


def graphs():
    args, kwargs = programs.tree_arguments()
    yield "trees", ws.trace(programs.trees, *args, kwargs=kwargs)

    index, counts = torch.tensor([0, 2]), torch.arange(3)
    arguments = wave(4), counts, index, index, torch.tensor(2)
    yield "written_arguments", ws.trace(programs.written_arguments, *arguments)
    yield "input_gradient", ws.trace(programs.input_gradient, wave(3).requires_grad_(), wave(3))

    named = {"x": {0: "batch", 1: "length"}, "lengths": {0: "batch"}}
    arguments = wave(2, 4, 2), torch.arange(2)
    yield "named_dimensions", ws.trace(programs.Sequences(), *arguments, dynamic=named)

    yield "adam", ws.trace(programs.adam_training()[2], wave(4, 3))
    yield "warm_up", ws.trace(programs.warm_up_training()[2], wave(4, 3))
    yield "element_types", ws.trace(programs.ElementTypes())

    graph = ws.trace(programs.draws, torch.ones(8))
    programs.seed_generator()
    yield "random_state", graph


def write_stale_code(path):
    """Marks the code as another build's, so that it is stale even for the release that wrote it."""
    from wholestep.runtime import versions

    with mock.patch.object(versions, "compiler_digest", return_value="0" * 16):
        ws.save(ws.trace(programs.linear(), wave(4, 3)), path, ["cpu", "xla:cpu", "stablehlo"])


def record():
    with tempfile.TemporaryDirectory() as folder:
        ws.save(ws.trace(programs.summary, wave(4, 3)), f"{folder}/summary.wstep", ["ndarray"])
        return ws.load(f"{folder}/summary.wstep", "ndarray")(wave(4, 3))


def error_with_a_source_line():
    branch_on_data = eval(compile("lambda x: bool(x > 0)", "train.py", "eval"))
    try:
        ws.trace(branch_on_data, torch.ones(()))
    except ws.errors.UninitializedValueError as error:
        return error
    raise AssertionError("a branch on data was captured")


def pickled_objects():
    options = ws.Options(max_nodes=500, check_nan=True)
    module = ws.compile(programs.linear(), ws.Autodiff("ndarray", "balanced"))
    function = ws.compile(programs.scaled_sum, "tch", dynamic={0: {0: "batch"}}, options=options)
    module(wave(4, 3)), function(wave(4, 3))
    return {
        "compiled_module": module,
        "compiled_function": function,
        "sharded_module": ws.compile(programs.linear(), "xla:cpu", shard="data"),
        "options": options,
        "device": ws.Device("xla:cpu"),
        "autodiff": ws.Autodiff("ndarray", "balanced"),
        "spec": ws.Spec((4, 3), torch.float64),
        "record": record(),
        "error": error_with_a_source_line(),
    }


def main():
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Keeps paths out of XLA's code.
    for name, graph in graphs():
        if not (path := FIXTURES / f"{name}.wstep").exists():
            ws.save(graph, path, targets=["ndarray"])
    if not (path := FIXTURES / "stale_code.wstep").exists():
        write_stale_code(path)
    for name, value in pickled_objects().items():
        if not (path := FIXTURES / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main()
