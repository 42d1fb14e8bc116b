"""The private names of CPython, its standard library and torch that the tracer needs."""

from __future__ import annotations

import dis
import logging
from typing import Any

import torch

OPERATOR_SYMBOLS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]
"""By the argument of BINARY_OP."""
EMIT_LOG_RECORD = vars(logging.Logger)["_log"]
IMPORT_AND_WARNING_MODULES = ("_frozen_importlib", "_frozen_importlib_external", "_py_warnings")
READING_ATTRIBUTES = {
    *(("inspect", name) for name in ("getmembers", "_getmembers", "getattr_static")),
    *(("inspect", name) for name in ("_check_instance", "_check_class")),
    ("typing", "_ProtocolMeta.__instancecheck__"),
}
"""The functions of modules that are otherwise skipped which look into the user's objects."""
PURE_C_MODULES = {
    *("_abc", "_bisect", "_codecs", "_collections", "_contextvars", "_decimal", "_functools"),
    *("_hashlib", "_heapq", "_json", "_md5", "_operator", "_random", "_sha2", "_sre"),
    *("_statistics", "_string", "_struct", "_typing", "_weakref"),
}
PURE_C_FUNCTIONS = {
    "sys": {"_getframe", "exc_info", "exception", "intern", "getrecursionlimit", "getsizeof"},
    "posix": {"fspath", "getpid", "cpu_count", "_path_normpath"},
    "nt": {"fspath", "getpid", "cpu_count", "_path_normpath"},
    "_thread": {"allocate_lock", "RLock", "lock", "_local"},
    "_io": {"StringIO", "BytesIO"},
    "datetime": {"timedelta"},
}
"""By module. A class that is named here makes objects whose methods touch only themselves."""
TORCH_FILE_FUNCTIONS = {"_share_memory_", "_share_fd_cpu_", "_share_filename_cpu_", "_write_file"}
DISTRIBUTED_MODULE = "torch._C._distributed"
"""How the names of the modules with torch.distributed's C++ start."""
DISTRIBUTED_CONSTANTS = {
    *("rank", "size", "name", "get_backend", "get_group_store", "get_debug_level"),
    *("_get_backend", "_get_backend_name", "_id", "_backend_id"),
}
"""Its methods that give the same as long as their object lives. All else may send, wait or poll."""
GROUP_LOOKUPS = (
    [torch._C._distributed_c10d._resolve_process_group] if torch.distributed.is_available() else []
)
VERSION_COUNTER, VIEW_BASE = "_version", "_base"


def address_of(tensor: torch.Tensor) -> int:
    return tensor._cdata


def scripted_attributes(module: Any) -> list[tuple[Any, str]]:
    """Each C++ module under this one, paired with the name of each of its attributes."""
    listing: Any = torch._C._jit_debug_module_iterators  # type: ignore[attr-defined]
    owners = (owner for _, owner in listing(module)["named_modules"])
    return [(owner, name) for owner in owners for name, _ in listing(owner)["named_attributes"]]


def behind_dynamo(function: Any) -> Any:
    """The original, if this is a wrapper from `torch.compile` or `torch.compiler.disable`."""
    is_dynamos = function.__globals__.get("__name__") == "torch._dynamo.eval_frame"
    return getattr(function, "_torchdynamo_orig_callable", None) if is_dynamos else None
