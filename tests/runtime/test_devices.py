"""How a device is chosen, and each way in which that fails."""

import pickle
import re
import sys

import pytest
import torch

import wholestep as ws
from support import assert_close
from wholestep.errors import DeviceError

PLUGIN = """
from wholestep.runtime.backends.ndarray import NdarrayBackend

compiled = []

class Counting(NdarrayBackend):
    def __init__(self, name):
        self.name = name

    def compile(self, graph):
        compiled.append(self.name)
        return super().compile(graph)

def wrong(name):
    return name
"""
ENTRY_POINTS = """
[wholestep.backends]
Vulkan = wholestep_test_plugin:Counting
abacus = wholestep_test_plugin:Counting
candle = wholestep_test_plugin:Counting
cpu = wholestep_test_plugin:wrong
metal = wholestep_test_plugin:wrong
remote = a_package_that_is_missing:create
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed distribution that provides back ends."""
    info = tmp_path / "wholestep_test_plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: wholestep-test-plugin\nVersion: 1.0"
    )
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "wholestep_test_plugin.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("wholestep_test_plugin")
    del sys.modules["wholestep_test_plugin"]


def device_used(device=None, x=None):
    x = torch.ones(2) if x is None else x
    compiled = ws.compile(torch.neg, device=device)
    assert_close(compiled(x), -x)
    return ws.explain(compiled).device


def raises_opening(text):
    return pytest.raises(DeviceError, match=f"^{re.escape(text)}")


def not_enabled(name):
    return raises_opening(f"BURN_DEVICE={name} requested, but the '{name}' feature is not enabled.")


def test_host_tensors_get_flex():
    assert ws.default_device() == ws.Device("flex")
    assert device_used() == "flex"


def test_the_variable_comes_before_the_tensors_and_the_argument_before_both(monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", "ndarray")
    assert device_used() == str(ws.default_device()) == "ndarray"
    assert device_used("tch") == device_used(ws.Device("tch")) == "tch"


def test_the_variable_is_not_read_when_there_is_an_argument(monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", "nonsense")
    assert device_used("ndarray") == "ndarray"


def test_case_and_surrounding_spaces_are_ignored(monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", " NdArray\t")
    assert device_used() == "ndarray"
    assert device_used("  TCH ") == "tch"


@pytest.mark.parametrize("empty", ["", "  "])
def test_an_empty_value_is_unset(monkeypatch, empty):
    monkeypatch.setenv("BURN_DEVICE", empty)
    assert ws.default_device().name == "flex"


def test_devices_are_listed_compared_and_pickled_by_name():
    assert {"flex", "cpu", "xla", "ndarray", "tch"} <= set(map(str, ws.devices()))
    assert {pickle.loads(pickle.dumps(ws.Device("CPU")))} == {ws.Device("cpu")}


@pytest.mark.parametrize("name", ["xla", "xla:cpu"])
def test_xla_runs_on_a_platform_of_jax(name):
    assert device_used(name) == name


def test_gpu_is_taken_to_mean_cuda():
    with raises_opening("Unknown BURN_DEVICE override: 'gpu'. Did you mean 'cuda'?"):
        ws.Device("gpu")


def test_an_unknown_name_is_quoted_with_the_nearest_and_the_list(monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", "NDaray")
    with raises_opening("Unknown BURN_DEVICE override: 'NDaray'.") as raised:
        ws.compile(torch.neg)
    assert re.search("Did you mean 'ndarray'.*flex.*vulkan", str(raised.value))


@pytest.mark.parametrize("name", ["cpu:0", "cuda:", "cuda:one", "gpu"])
def test_a_malformed_name_is_unknown(name):
    with raises_opening(f"Unknown BURN_DEVICE override: '{name}'."):
        ws.Device(name)


@pytest.mark.parametrize(
    "name",
    ["cuda", "cuda:1", "rocm", "remote", "metal", "vulkan", "wgpu", "webgpu", "candle"],
)
def test_a_known_name_that_nothing_provides_is_not_enabled(monkeypatch, name):
    monkeypatch.setattr("os.path.exists", lambda path: False)  # No GPU's driver.
    monkeypatch.setitem(sys.modules, "wgpu", None)
    monkeypatch.delenv("WHOLESTEP_REMOTE", raising=False)
    monkeypatch.setenv("BURN_DEVICE", name)
    with not_enabled(name):
        ws.compile(torch.neg)


@pytest.mark.parametrize(
    ("name", "package"),
    [("cpu", "llvmlite"), ("flex", "jax"), ("tpu", "libtpu"), ("vulkan", "wgpu")],
)
def test_a_missing_package_is_named_and_the_device_is_not_replaced(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)  # Python's mark for "cannot be imported".
    with not_enabled(name) as raised:
        ws.Device(name)
    assert f"pip install {package}" in str(raised.value)
    assert name not in map(str, ws.devices())


def test_the_default_is_the_first_that_is_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert ws.default_device().name == "cpu"
    monkeypatch.setitem(sys.modules, "jax", None)
    assert ws.default_device().name == "cpu"
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    assert ws.default_device().name == "ndarray"


def test_a_platform_that_jax_lacks_is_not_enabled():
    with not_enabled("xla:abacus"):
        device_used("xla:abacus")


@pytest.mark.parametrize(
    "device", [0, torch.device("cpu"), ws.CaptureDevice()], ids=["int", "torch", "capture"]
)
def test_what_cannot_run_a_graph_is_unsupported(device):
    with raises_opening(f"unsupported dispatch device: {device!r}"):
        ws.compile(torch.neg, device=device)


def test_a_back_end_says_how_to_move_tensors_that_it_cannot_reach(plugin):
    plugin.Counting.tensor_devices = ("cuda",)
    with pytest.raises(DeviceError, match=r"cannot reach tensors on cpu.*\.to\('cuda'\)"):
        device_used("abacus")


def test_a_plugin_provides_a_known_name_or_a_new_one(plugin, monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", "vulkan")
    assert (device_used(), device_used("Abacus:2")) == ("vulkan", "abacus:2")
    assert plugin.compiled == ["vulkan", "abacus:2"]
    assert ws.Device("abacus") in ws.devices()
    assert device_used("candle") == plugin.compiled[-1] == "candle"


def test_a_plugin_cannot_replace_a_built_in_device(plugin):
    assert type(ws.Device("cpu").backend).__name__ == "CpuBackend"


def test_a_broken_plugin_is_named(plugin):
    with not_enabled("remote") as raised:
        device_used("remote")
    assert "a_package_that_is_missing" in str(raised.value)
    with raises_opening("unsupported dispatch device: 'metal'"):
        device_used("metal")
