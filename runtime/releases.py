"""The releases that the tests have passed with, and the error for a private name that moved."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterator

from ..ir.errors import WholestepError

TESTED = {"torch": ("2.11", "2.16"), "jax": ("0.10", "0.12"), "triton": ("3.6", "3.9")}
"""What `make test-oldest` and `make test-newest` have installed."""
_CHANGED_SIGNATURE = re.compile(r"unexpected keyword|required .*argument|positional arguments? but")


@contextlib.contextmanager
def moved_names_explained() -> Iterator[None]:
    """Around an import, a capture or a compilation, where each private name has its first use."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not _is_about_a_private_name(error):
            raise
        loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in TESTED}
        found = ", ".join(f"{name} {version}" for name, version in loaded.items() if version)
        tested = ", ".join(f"{name} {old} to {new}" for name, (old, new) in TESTED.items())
        pins = " ".join(f"'{name}=={TESTED[name][1]}.*'" for name in TESTED if loaded[name])
        raise WholestepError(
            f"wholestep uses a private name that seems to have changed: {error}. This is {found}, "
            f"and it was tested with {tested}. Upgrade wholestep, or run: pip install {pins}"
        ) from error


def _is_about_a_private_name(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package, _, inner = frame.f_globals.get("__name__", "").partition(".")
    module = inner.rpartition(".")[2]
    if package != "wholestep":
        return False
    if isinstance(error, TypeError):
        return module == "internals" and bool(_CHANGED_SIGNATURE.search(str(error)))
    if isinstance(error, ModuleNotFoundError) and "." not in (error.name or ""):
        return False  # A whole package is missing.
    if module == "internals" or isinstance(error, ImportError):
        return module == "internals"
    # Elsewhere, a private name is a string from `internals.py` that is looked up on its owner.
    assert isinstance(error, AttributeError)
    owner = error.obj
    home = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", "")
    return (error.name or "").startswith("_") and str(home).partition(".")[0] in TESTED
