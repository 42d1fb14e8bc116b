"""No file uses another's private names, and only `internals.py` uses those of a framework."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRAMEWORK = re.compile(r"\b(torch|jax|jaxlib|triton)\b")
PRIVATE = re.compile(r"_[A-Za-z]\w*")
STANDARD_LIBRARY = {"_replace", "_make", "_fields", "_asdict", "_getframe", "_at_fork_reinit"}
# Names and affixes of ATen ops, suffixes of Python's opcodes, and attributes of our own.
STRINGS = {"_foreach_", "_aa", "_linear_cross_entropy_batch_chunked", "_GLOBAL", "_NAME"}
STRINGS |= {f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic", "lanczos")}
STRINGS |= {"_wholestep_padding", "_wholestep_call"}
STRINGS |= {"_timespec64_get"}  # The documented name of a function of Windows' C library.


def private_names(source):
    """The underscore names that `source` uses and does not define, apart from ATen's ops."""
    used, own = set(), STANDARD_LIBRARY | STRINGS
    pending = [ast.parse(source)]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner == "self":
                own.add(node.attr)
            elif owner != "aten":
                used.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom) and FRAMEWORK.search(ast.unparse(node)):
            used.update(re.findall(r"\w+", ast.unparse(node)))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.update(node.value.split("."))
        if not isinstance(node, ast.JoinedStr):  # Its parts are not whole names.
            pending += ast.iter_child_nodes(node)
    return set(filter(PRIVATE.fullmatch, used - own))


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.f()",
        "x._version",
        "getattr(x, '_base')",
        "from torch._ops import OpOverload",
        "import jax._src",
    ],
)
def test_each_way_of_using_a_private_name_is_found(source):
    assert len(private_names(source)) == 1


@pytest.mark.parametrize("layer", ["api", "capture", "ir", "lowering", "runtime"])
def test_only_internals_uses_private_names(layer):
    paths = [path for path in (ROOT / layer).rglob("*.py") if path.name != "internals.py"]
    found = {path: private_names(path.read_text()) for path in paths}
    assert found and {str(path): names for path, names in found.items() if names} == {}
