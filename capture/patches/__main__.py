"""Prints the table of patches: `python -m wholestep.capture.patches`."""

from __future__ import annotations

import textwrap

from .kinds import Kernel
from .table import PATCHES

for patch, reason in PATCHES.items():
    if isinstance(patch, Kernel):
        targets = list(map(str, patch.ops))
    else:
        targets = [f"{owner.__name__}.{name}" for owner, name in patch.targets()]
    module = patch.replacement.__module__.removeprefix("wholestep.capture.")
    heading = f"{type(patch).__name__} {', '.join(targets)}"
    print(textwrap.fill(heading, 100, subsequent_indent="  "))
    print(f"    by {module}.{patch.replacement.__name__}\n    {reason}\n")
