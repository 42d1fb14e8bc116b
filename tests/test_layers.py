"""The shape of the source tree, and that frameworks load only when they are needed.

Which layer may import which is held by import-linter, in `make lint`.
"""

import ast
import collections
import importlib.util
import subprocess
import sys
from pathlib import Path

import networkx
from setuptools.dist import Distribution

ROOT = Path(__file__).parents[1]
LAYERS = ("ir", "capture", "lowering", "runtime")
SOURCE = [path for layer in ("api", *LAYERS) for path in (ROOT / layer).rglob("*.py")]


def package_of(path):
    return ".".join(["wholestep", *path.parent.relative_to(ROOT).parts]).replace(".api", "")


def test_no_import_circle_has_more_than_three_files():
    """import-linter does not see one that passes through an `__init__.py`."""
    files = {f"{package_of(x)}.{x.stem}".removesuffix(".__init__"): x for x in SOURCE}
    imports = networkx.DiGraph()
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = "." * node.level + (node.module or "")
                parent = importlib.util.resolve_name(name, package_of(path))
                targets = (f"{parent}.{alias.name}" for alias in node.names)
                imports.add_edges_from((module, x if x in files else parent) for x in targets)
    assert imports.has_edge("wholestep.compilation", "wholestep.runtime.call.caller")
    assert [x for x in networkx.strongly_connected_components(imports) if len(x) > 3] == []


def test_only_the_tables_of_rules_and_ops_have_more_than_twenty_files():
    counts = collections.Counter(map(package_of, SOURCE))
    crowded = {package for package, count in counts.items() if count > 20}
    assert crowded <= {"wholestep.capture.rules", "wholestep.ir.ops"}


def test_every_source_folder_is_packaged(monkeypatch):
    monkeypatch.chdir(ROOT)
    distribution = Distribution()
    distribution.parse_config_files()
    distribution.set_defaults()
    assert set(map(package_of, SOURCE)) == set(distribution.packages)


def test_frameworks_load_on_demand_and_keep_their_settings():
    script = """
import sys
import wholestep as ws
ws.devices(), ws.default_device(), ws.errors.CaptureError
assert not {"torch", "jax", "triton"} & set(sys.modules)
import jax, torch
before = dict(jax.config.values), torch.get_num_threads(), torch.get_float32_matmul_precision()
assert ws.compile(lambda x: x + 1, device="cpu")(torch.tensor(2**40)) == 2**40 + 1
assert before == (jax.config.values, torch.get_num_threads(), torch.get_float32_matmul_precision())
jax.config.update("jax_num_cpu_devices", 2)  # Refused once JAX's own client has started.
assert len(jax.devices("cpu")) == 2 and jax.numpy.ones(1).dtype == "float32"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
