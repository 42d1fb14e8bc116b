"""What `ws.load` returns."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ...ir.errors import GuardError, WholestepWarning
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph
from ...ir.ops import inverse_order
from ...ir.options import Options
from ...ir.program.file_form.contents import Contents, result_names
from ...ir.program.file_form.four_bits import unpacked
from ...ir.program.file_form.manifest import verified_at, verify_static
from ...ir.program.guards import MismatchError
from ...ir.program.program import Program, invalid_sizes_refused
from ...ir.program.sized import SizedProgram, Sizer
from ...ir.sizes import bind
from ...ir.sizes.dimensions import choose, describe
from ...ir.types import Array, Shape
from ..arrays import new_tensor, to_array
from ..cache.compiler import Compiler
from ..cache.ranges import RangeCompiler
from ..cache.versions import code_key, code_version, fitting_versions
from ..call.caller import Caller
from ..call.checked import CheckedExecutable
from ..call.lock import compiling, using
from ..call.variants import Variants
from ..devices import Device
from .arguments import ArrayArguments, not_one_tensor
from .environment import FileArrays
from .file import Artifact, Code, faults_reported, ranges_of
from .signature import Given, SignatureMatcher
from .state import SavedState
from .targets import STABLEHLO, misfit, require_jax

MAX_SHAPES_KEPT = 64


class LoadedProgram:
    """A saved program. Call it as the traced function was called, on tensors or NumPy arrays."""

    def __init__(self, artifact: Artifact, path: str, device: Device) -> None:
        self.path, self.traced = path, artifact.traced
        self.contents = contents = artifact.contents
        self._code = [code for code in artifact.code if code.data]
        self.compiler = Compiler({code.key: code.data for code in self._code})
        self._sizers = [*map(Sizer, contents.cases)]
        self.variants = Variants[Contents](MAX_SHAPES_KEPT)
        self.variants.templates = [contents]
        self.arguments = [tensor for tensor in self.traced.tensors if tensor.per_call]
        self.state = SavedState(contents, artifact.tensors, device)
        self.device = self.state.device
        self._flatten = SignatureMatcher(contents.signature).flatten
        self._prepare()

    def _prepare(self) -> None:
        native = [code for code in self._code if code.target != STABLEHLO]
        versions = fitting_versions(self.device.backend) if native else []
        self._ranges = RangeCompiler(
            Options(), ranges_of(x for x in native if x.version in versions)
        )
        # With named dimensions, the traced sizes may never be called.
        self._has_traced_code = any(x.version in versions for x in native)
        if not self.contents.traced_sizes or self._has_traced_code:
            with compiling():
                self.variants.add(self._compiled(self.traced))
        if versions and not self.compiler.taken_from_stored:
            cause = misfit(native, self.device, versions[0])
            warnings.warn(
                f"{self.path} is rebuilt from its IR, since {cause}. To store code that fits, "
                "save it again here, or run `wholestep compile` on it.",
                WholestepWarning,
                stacklevel=4,
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of the step's optimizers. A number that is set here holds from the next call."""
        return self.state.param_groups

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given, repeated = self._flatten(args, kwargs)
        if "jax" in sys.modules and _is_traced(given):
            return self._call_under_jax(given, repeated)
        return self._call(ArrayArguments(given, repeated, self.arguments, self.state))

    def _call(self, call: ArrayArguments) -> Any:
        try:
            return self.variants.call_compiled(call)
        except MismatchError:
            pass
        try:
            with compiling():
                return self.variants.call(call, self._specialize)
        except MismatchError as mismatch:
            raise GuardError(
                f"this graph no longer fits: {mismatch}. Undo that change, or trace the step with "
                "values on the same side of that branch."
            ) from None

    def named_results(self, arrays: Sequence[Array]) -> dict[str, Array]:
        """A call for the command line, which has one array for each of `arguments`."""
        call = ArrayArguments(arrays, (), self.arguments, self.state)
        self._call(call)
        fitting = (x for x in self.variants.callers if x.environment.structure == call.structure)
        names = result_names(next(fitting).program)
        return {name: to_array(call.outputs[position]) for name, position in names.items()}

    def _specialize(self, _: Contents, call: ArrayArguments) -> Caller:
        index, sizes = self._case_for(call.structure)
        if sizes == self.contents.traced_sizes and (not sizes or self._has_traced_code):
            return self._compiled(self.traced)
        with self._refusing(sizes):
            program = self._sizers[index].at(sizes)
            verify_static(program.conditions.graph, program)
        return self._compiled(program)

    @contextlib.contextmanager
    def _refusing(self, sizes: Mapping[str, int]) -> Iterator[None]:
        doing = f"cannot run {self.path} where {describe(sizes)}"
        with faults_reported(doing), invalid_sizes_refused(sizes):
            yield

    def _executable(self, program: Program) -> CheckedExecutable:
        if not isinstance(program, SizedProgram):
            return self.compiler.compile(program.graph, self.device)

        def compile(graph: Graph) -> CheckedExecutable:
            with self._refusing(program.sizes):
                verify_static(graph, program)
            return self.compiler.compile(graph, self.device)

        return self._ranges.for_sizes(program, self.device.backend, compile)(program.graph)

    def _compiled(self, program: Program) -> Caller:
        with faults_reported(f"cannot compile {self.path} for '{self.device}'"):
            executable = self._executable(program)
            # Binding may move the tensors that the program writes.
            with using(self.device.backend, self.state, writes=bool(program.graph.updates)):
                arrays = FileArrays(program, executable, self.state)
            return Caller(program, executable, arrays, self.state)

    def reading(self) -> AbstractContextManager[None]:
        """Meanwhile, no call changes the state."""
        return using(self.device.backend, self.state)

    def _case_for(self, shapes: Sequence[Shape]) -> tuple[int, dict[str, int]]:
        cases, index, sizes = self.contents.cases, 0, dict[str, int]()
        for position, shape in enumerate(shapes):
            if len(shape) != len(self.arguments[position].metadata.shape):
                raise self._wrong_shape(position, shape)
        if dimensions := [case.dimensions for case in cases if case.dimensions]:
            index, sizes = choose(dimensions, shapes)
        for position, shape in enumerate(shapes):
            if bind(cases[index].tensors[position].metadata.shape, sizes) != shape:
                raise self._wrong_shape(position, shape)
        return index, sizes

    def _for_shapes(self, shapes: Sequence[Shape]) -> Program:
        index, sizes = self._case_for(shapes)
        if sizes == self.contents.traced_sizes:
            return self.traced
        with self._refusing(sizes):
            return verified_at(self.contents.cases[index], sizes)

    def _wrong_shape(self, position: int, shape: Shape) -> GuardError:
        argument = self.contents.cases[0].tensors[position]
        traced = argument.metadata.shape
        remedy = "Pass that shape, or trace again and name the axis in dynamic=."
        if (missing := len(traced) - len(shape)) != 0:
            remedy = "Pass that number of axes." + " x[None] makes a batch of 1." * (missing == 1)
        return GuardError(
            f"the shape of argument {argument.name} changed from {traced} to {tuple(shape)}. "
            + remedy
        )

    def _call_under_jax(self, given: Sequence[Any], repeated: Sequence[Given]) -> Any:
        from .under_jax import call_under_jax

        for other in repeated:
            raise not_one_tensor(self.arguments[other.position], other)
        program = self._for_shapes([np.shape(value) for value in given])
        with compiling(), self.reading():
            return call_under_jax(program, given, self.state.read)

    def state_dict(self) -> dict[str, Any]:
        """Copies of the model's tensors: torch's if torch has been imported, and else NumPy's."""
        copy = np.array if sys.modules.get("torch") is None else new_tensor
        copies: dict[Any, Any] = {}
        with self.reading():
            for weight in self.contents.state_dict.values():
                if weight not in copies:
                    array, order = self.state.read(weight.tensor), weight.order
                    array = unpacked(array) if weight.has_nibbles else array
                    copies[weight] = copy(array.transpose(inverse_order(order)) if order else array)
        return {key: copies[weight] for key, weight in self.contents.state_dict.items()}

    def stablehlo(self, **sizes: int) -> str:
        """The program as StableHLO text. A named dimension has its traced size unless given one."""
        require_jax("StableHLO")
        from .under_jax import stablehlo_text

        first, example = self.contents.cases[0], self.contents.traced_sizes
        for name, size in sizes.items():
            if name not in example or type(size) is not int:
                raise GuardError(
                    f"{name}={size!r} is not a size for one of the dimensions {list(example)}."
                )
        shapes = [bind(x.metadata.shape, {**example, **sizes}) for x in first.tensors if x.per_call]
        with compiling(), self.reading():
            return stablehlo_text(self._for_shapes(shapes).graph, self.state.read)

    def current_contents(self) -> tuple[Contents, Sequence[Code]]:
        """What a file of it would hold now, with code for the shapes that it has run."""
        seeds = self.state.seeds
        contents = dataclasses.replace(
            self.contents,
            param_groups=self.state.checked_groups(),
            random_state=None if seeds is None else seeds.words,
        )
        code = {(x.key, x.version): x for x in self._code}
        if self.variants.callers and (version := code_version(self.device.backend)) is not None:
            for executable in (caller.executable for caller in reversed(self.variants.callers)):
                key = code_key(fingerprint(executable.graph), version)
                if (key, version) not in code and (data := executable.inner.serialize()):
                    code[key, version] = Code(self.device.name, version, key, data)
        return contents, list(code.values())

    def __reduce__(self) -> Any:
        raise TypeError("a loaded program cannot be pickled or copied. Use ws.save and ws.load.")

    def __repr__(self) -> str:
        return f"<program({self.contents.signature}) from {self.path} on {self.device}>"


def _is_traced(values: Sequence[Any]) -> bool:
    tracer = getattr(getattr(sys.modules["jax"], "core", None), "Tracer", ())
    return any(isinstance(value, tracer) for value in values)
