"""The layers import only downward, and the frameworks load only when they are needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from setuptools.dist import Distribution

ROOT = Path(__file__).parents[1]
LAYERS = ("ir", "capture", "lowering", "runtime")
FRAMEWORKS = {"torch", "jax", "jaxlib", "triton", "llvmlite"}
ALLOWED = {
    "ir": {"ir"},
    "capture": {"capture", "ir", "torch"},
    "lowering": {"lowering", "ir", "jax", "jaxlib", "triton", "llvmlite"},
    "runtime": {"runtime", "ir", "lowering", *FRAMEWORKS},
}


def imported_by(path):
    """The layers and frameworks that a file imports."""
    package = ["wholestep", *path.relative_to(ROOT).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1]
            for alias in node.names:
                target = [*parent, *filter(None, (node.module or "").split(".")), alias.name]
                yield target[1] if target[1] in LAYERS else "wholestep"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_what_the_architecture_allows(layer):
    watched = {*LAYERS, *FRAMEWORKS, "wholestep"}
    found = {(p.name, name) for p in (ROOT / layer).rglob("*.py") for name in imported_by(p)}
    assert layer in {name for _, name in found}
    assert {pair for pair in found if pair[1] in watched - ALLOWED[layer]} == set()


def test_every_source_folder_is_packaged(monkeypatch):
    monkeypatch.chdir(ROOT)
    distribution = Distribution()
    distribution.parse_config_files()
    distribution.set_defaults()
    folders = {p.parent for layer in ("api", *LAYERS) for p in (ROOT / layer).rglob("*.py")}
    names = {
        ".".join(["wholestep", *p.relative_to(ROOT).parts]).replace(".api", "") for p in folders
    }
    assert names == set(distribution.packages)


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
