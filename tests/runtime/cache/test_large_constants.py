"""Stored XLA code holds its constants, which JAX may want to pass as hidden arguments."""

import os
import subprocess
import sys

SCRIPT = """
import numpy as np, wholestep as ws
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.runtime.cache.compiler import Compiler
table, compiler = np.arange(1600.0) % 7, Compiler()
x = ops.placeholder(table.dtype, table.shape)
graph = Graph([Input(x, Role.ARGUMENT, "x")], [x + ops.constant(table, table.dtype)])
(total,) = compiler.compile(graph, ws.Device("xla:cpu")).bind_arrays([])([table], [])
print(compiler.compilations, np.array_equal(total, 2 * table))
"""


def test_a_later_process_runs_cached_code_that_has_large_constants(tmp_path):
    settings = os.environ | {"WHOLESTEP_CACHE_DIR": str(tmp_path), "WHOLESTEP_CACHE_MB": "50"}
    settings["JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS"] = "1"  # The newest JAX's default.
    for compilations in ("1", "0"):
        command = sys.executable, "-c", SCRIPT
        done = subprocess.run(command, capture_output=True, text=True, env=settings)
        assert (done.returncode, done.stdout.split()) == (0, [compilations, "True"]), done.stderr
