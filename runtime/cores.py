"""The cores that this process may use, and how many threads to run on them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..ir.errors import WholestepWarning

THREADS_VARIABLE = "OMP_NUM_THREADS"
_OPENMP_LIBRARY = "libgomp.so.1"
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def loaded_openmp() -> ctypes.CDLL | None:
    """GNU OpenMP, if PyTorch or another library has loaded it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return ctypes.CDLL(_OPENMP_LIBRARY, os.RTLD_NOLOAD)
    return None


def _openmp_places() -> set[int]:
    """Under OMP_PROC_BIND, OpenMP pins the thread that loads it to the first of these cores."""
    found: set[int] = set()
    if (openmp := loaded_openmp()) is not None:
        for place in range(openmp.omp_get_num_places()):
            cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cores)
            found.update(cores)
    return found


@functools.cache
def core_count() -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    return len(_openmp_places() or os.sched_getaffinity(0))


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """For starting threads, which would all inherit the one core that OpenMP has pinned us to."""
    if not (cores := _openmp_places()):
        yield
        return
    pinned = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, cores)
        yield
    finally:
        os.sched_setaffinity(0, pinned)


def cpu_quota() -> float:
    """How many cores' worth of time a container allows: the least over our cgroup's ancestors."""
    quota = math.inf
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                # A container may see the host's path, and have its own group mounted at the root.
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    quota = min(quota, _quota_of(_CGROUP_ROOT / controllers / group))
    return quota


def _quota_of(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # Versions 2 and 1.
        with contextlib.suppress(OSError):
            allowed, period = " ".join((group / name).read_text() for name in names).split()
            return math.inf if allowed in ("max", "-1") else int(allowed) / int(period)
    return math.inf


@functools.cache
def shared_cores() -> int:
    """How many threads can run at full speed, all calls together."""
    return math.ceil(min(cpu_quota(), core_count()))


@functools.cache
def default_threads() -> int:
    """The threads of a call in a process without torch, which has its own setting."""
    given = os.environ.get(THREADS_VARIABLE, "").strip()
    outermost = given.partition(",")[0].strip()  # A list has a number for each level of nesting.
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), core_count())
    if given:
        warnings.warn(
            f"{THREADS_VARIABLE} is {given!r}, and is ignored. Give a positive integer.",
            WholestepWarning,
            stacklevel=2,
        )
    return shared_cores()
