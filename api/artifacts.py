"""`ws.save` and `ws.load`. Neither imports torch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .ir.errors import ArtifactError, CaptureError
from .ir.program.file_form.contents import Contents
from .ir.program.file_form.four_bits import with_four_bit_weights
from .ir.program.file_form.manifest import traced_program
from .ir.program.program import Program
from .ir.program.tensors import require_memory
from .ir.program.turns import holding
from .ir.types import Array
from .runtime.arrays import to_array
from .runtime.artifact import file
from .runtime.artifact.container import MAX_SECTIONS, replacing
from .runtime.artifact.program import LoadedProgram
from .runtime.artifact.ranges import code_for_ranges
from .runtime.artifact.targets import STABLEHLO, compile_targets, program_device
from .runtime.call.footprints import ProgramUse
from .runtime.call.lock import compiling
from .runtime.devices import Device, requested_device
from .version import __version__

if TYPE_CHECKING:
    from .capture.binding.captured import CapturedGraph


def save(
    program: CapturedGraph | LoadedProgram,
    path: str | os.PathLike[str],
    targets: Sequence[str | Device] | None = None,
    *,
    sizes: Mapping[str, tuple[int, int]] | None = None,
) -> None:
    """Writes a traced graph or a loaded program to one file, with its state as it is now.

    Each target is a device, an instruction set such as "cpu:x86-64-v3", a GPU such as "cuda:sm_90",
    or "stablehlo". The default is this machine's device, and for a loaded program also the code
    that it came with. The file replaces an earlier one only once it is whole.

    `sizes={"length": (1, 512)}` is the range of a named dimension that the stored code serves. The
    default is from 1 to the traced size, rounded up to 32 or a greater power of two.
    """
    path, names = _path(path), None if targets is None else _target_names(targets)
    with compiling(), _reading(program):
        contents, tensor, known, default = _parts(program)
        with replacing(path) as output:
            with file.faults_reported(f"cannot save {path}"):
                contents = file.as_it_will_be_read(contents)
                graph = traced_program(contents).graph
            chosen = [default] if names is None else names
            ranged = code_for_ranges(contents, sizes, chosen, known)
            traced = compile_targets(graph, chosen, [*known, *ranged])
            code = traced + [x for x in ranged if all(x.key != other.key for other in traced)]
            code += _still_wanted(known, code, other_targets=names is None)
            file.write(output, contents, tensor, code, f"wholestep {__version__}")


def load(
    path: str | os.PathLike[str], device: str | Device | None = None, native: bool = True
) -> LoadedProgram:
    """Reads a file that `ws.save` wrote.

    Stored code that fits this machine is run, so the file is trusted like any program. With
    `native=False`, none of it is: the program is compiled from the IR.
    """
    path, chosen = _path(path), program_device(device)
    return LoadedProgram(file.read(path, with_code=bool(native)), path, chosen)


def _reading(program: Any) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, no call on another thread changes its state."""
    if isinstance(program, LoadedProgram):
        return program.reading()
    if isinstance(captured := getattr(program, "program", None), Program):
        return holding(ProgramUse(captured, is_thread_safe=True, saved_state=None).reader())
    return contextlib.nullcontext()


def _still_wanted(
    known: Sequence[file.Code], fresh: Sequence[file.Code], other_targets: bool
) -> list[file.Code]:
    """The code to keep beside `fresh`: for other shapes or machines, unless it is outdated."""
    targets, versions, keys = ({x[field] for x in fresh} for field in range(3))
    kept = [
        x for x in known if x.version in versions or (other_targets and x.target not in targets)
    ]
    return [x for x in kept if x.key not in keys][: MAX_SECTIONS // 2]


def _parts(program: Any) -> tuple[Contents, Callable[[str], Array], Sequence[file.Code], str]:
    """The contents, a reader of its tensors, the code that it has, and its default target."""
    if isinstance(program, LoadedProgram):
        contents, code = program.current_contents()
        return contents, program.state.read, code, program.device.name
    if sys.modules.get("torch") is not None:
        from .capture.binding.captured import CapturedGraph
        from .capture.context import active
        from .capture.export.program import export

        if isinstance(program, CapturedGraph):
            if active.recorder is not None:
                raise CaptureError("a graph cannot be saved during a capture. Do that after it.")
            contents, tensors = export(program)
            for name, tensor in tensors.items():
                require_memory(tensor, name)
            narrow = with_four_bit_weights(contents, lambda name: to_array(tensors[name]))
            return *narrow, [], _default_target(program)
    raise ArtifactError(
        f"ws.save takes a graph or a loaded program, and got a {type(program).__name__}. "
        "Write ws.save(ws.trace(function, *example_arguments), path)."
    )


def _default_target(graph: CapturedGraph) -> str:
    on_gpu = any(place.type == "cuda" for place in graph.tensor_devices)
    if on_gpu and requested_device(None) is None:
        return "rocm" if sys.modules["torch"].version.hip else "cuda"
    return program_device(None).name


def _path(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise ArtifactError(f"the path is {path!r:.80}. Give a file's name, as a str or a Path.")
    return os.fsdecode(path)


def _target_names(targets: Any) -> list[str]:
    listed = targets if isinstance(targets, list | tuple | set) else [targets]
    if not all(isinstance(target, str | Device) for target in listed):
        raise ArtifactError(
            f"targets is {targets!r:.80}. Give a list of names, such as 'cpu', 'cuda:sm_90' or "
            f"'{STABLEHLO}'."
        )
    return list(dict.fromkeys(str(target).strip().lower() for target in listed))
