"""The generated source, and what choosing the interpreter asks of the user."""

import ast
import inspect
import os
import subprocess
import sys

import pytest
import torch

import wholestep as ws
from triton_support import DEVICE, check


def test_a_kernel_names_the_lines_that_it_runs():
    def f(x):
        y = x.sin()
        return y.sum(1)

    first = inspect.getsourcelines(f)[1]
    code = check(f, torch.randn(3, 4), launches=1).code
    assert all(f"test_source.py:{first + offset}" in code for offset in (1, 2))
    functions = [x.name for x in ast.parse(code).body if isinstance(x, ast.FunctionDef)]
    assert functions == ["plus", "fused_reduce_sin_0"]


@pytest.mark.parametrize(
    "text", ["a\n    1 / 0 #", "a\r1 / 0", '"""\\', "a\x0c\u2028b", "«7» p9 {0} nan_max", "模型"]
)
def test_the_users_strings_stay_text(text):
    def generated(name):
        namespace = {}
        exec(compile("def f(x): return x['k'].cos() * 3", name, "exec"), namespace)
        namespace["f"].__qualname__ = name
        arguments = {"k": torch.ones(4), name: torch.ones(1)}
        return ast.dump(ast.parse(check(namespace["f"], arguments).code))

    assert generated(text) == generated("plain.py")


def test_the_interpreter_needs_no_variable_and_leaves_triton_as_it_was():
    script = """
import os, torch, triton.language as tl, wholestep as ws
language = lambda: (tl.load, tl.core.load, tl.tensor.__add__, hasattr(tl.tensor, "__index__"))
before = language()
x = torch.randn(3, 9)
torch.testing.assert_close(ws.compile(lambda x: x.softmax(1), "triton:interpret")(x), x.softmax(1))
assert "TRITON_INTERPRET" not in os.environ
assert before == language()
"""
    environment = {name: x for name, x in os.environ.items() if not name.startswith("TRITON")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_equal_layers_share_one_kernel():
    def f(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    report = check(f, torch.randn(16, 16), [torch.randn(16, 16) / 4 for _ in range(5)], launches=5)
    assert report.code.count("tl.dot(") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["cuda", "rocm", "cuda:1"])
def test_asking_for_a_missing_gpu_names_the_interpreter(name):
    with pytest.raises(ws.errors.DeviceError, match=f"BURN_DEVICE={name} requested.*{DEVICE}"):
        ws.compile(torch.sin, name)(torch.ones(1))
