"""What `ws.load` returns."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.errors import GuardError, InvalidGraphError, WholestepWarning
from ...ir.fingerprint import fingerprint
from ...ir.graph import Graph, Role
from ...ir.interrupts import Uninterrupted
from ...ir.ops import inverse_order
from ...ir.program.file_form import manifest
from ...ir.program.file_form.contents import SEED, Case, Contents, result_names
from ...ir.sizes import bind
from ...ir.sizes.dimensions import choose, describe
from ...ir.types import Array, Shape
from ..arrays import new_tensor
from ..cache.compiler import Compiler
from ..cache.versions import code_key, code_version
from ..call.lock import call_lock
from ..devices import Device
from . import arguments as given
from .file import Artifact, Code, faults_reported
from .signature import Signature, mismatch, result_builder
from .state import Call, Conditions, Hyperparameters, Seeds, Tensors, number_of
from .targets import STABLEHLO, misfit, require_jax

MAX_SHAPES_KEPT = 64
_INTERRUPTIBLE = contextlib.nullcontext()


class _Specialized:
    """One case at one set of sizes, compiled."""

    def __init__(self, program: Program, case: Case, graph: Graph, conditions: Graph) -> None:
        self.graph, self.written, self.build = graph, case.written, result_builder(case.result)
        self.names = result_names(case)
        self.executable = program._compiler.compile(graph, program._device)
        self.conditions = Conditions(conditions, program._tensors) if conditions.checks else None
        self._tensors = program._tensors
        self._state = [entry.name for entry in graph.inputs if entry.role is Role.STATE]
        self._inputs = [entry for entry in graph.inputs if entry.role is Role.NUMBER]
        self.seed = next((i for i, entry in enumerate(self._inputs) if entry.name == SEED), None)
        self.has_effects = bool(graph.updates or case.written or self.seed is not None)
        self._values: object = None
        self._numbers: list[float] = []
        self._bind()

    def _bind(self) -> None:
        self._call: Call = self._tensors.bind(self.executable, self._state)
        self._moves = self._tensors.moves

    def run(
        self, arguments: Sequence[Any], values: dict[str, float], seeds: Seeds | None
    ) -> list[Any]:
        if self._moves != self._tensors.moves:
            self._bind()
        if self.conditions is not None:
            self.conditions.require(values)
        if values is not self._values:
            self._numbers = [
                0 if x.name == SEED else number_of(values, x.name, x.value.dtype)
                for x in self._inputs
            ]
            self._values = values
        if self.seed is None or seeds is None:
            return self._call(arguments, self._numbers)
        self._numbers[self.seed] = seeds.next
        outputs = self._call(arguments, self._numbers)
        seeds.advance()
        return outputs


class Program:
    """A saved program. Call it as the traced function was called, on tensors or NumPy arrays."""

    def __init__(self, artifact: Artifact, path: str, device: Device) -> None:
        self._contents = contents = artifact.contents
        self._path, self._device, self._traced = path, device, artifact.graph
        self._code = [code for code in artifact.code if code.data]
        self._compiler = Compiler({code.key: code.data for code in self._code})
        self._signature = Signature(contents.parameters)
        self._arguments = [x for x in self._traced.inputs if x.role is Role.ARGUMENT]
        self._tensors = Tensors(artifact.tensors, device)
        self._hyperparameters = Hyperparameters(contents)
        self._seeds = None if contents.random_state is None else Seeds(contents.random_state)
        self._specialized: dict[tuple[Shape, ...], _Specialized] = {}
        """The most recently used last."""
        self._prepare()

    def _prepare(self) -> None:
        native = [code for code in self._code if code.target != STABLEHLO]
        version = code_version(self._device.backend) if native else None
        # With named dimensions, the traced sizes may never be called.
        if not self._contents.traced_sizes or any(x.version == version for x in native):
            with call_lock:
                self._specialize(tuple(entry.value.shape for entry in self._arguments))
        if version is not None and not self._compiler.taken_from_stored:
            cause = misfit(native, self._device, version)
            warnings.warn(
                f"{self._path} is rebuilt from its IR, since {cause}. To store code that fits, "
                "save it again here, or run `wholestep compile` on it.",
                WholestepWarning,
                stacklevel=4,
            )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Those of the step's optimizers. A number that is set here holds from the next call."""
        return self._hyperparameters.groups

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values, repeated = self._signature.flatten(args, kwargs)
        if "jax" in sys.modules and _is_traced(values):
            return self._call_under_jax(values, repeated)
        found, outputs = self._run(values, repeated)
        return found.build(outputs)

    def _named_results(self, arrays: Sequence[Array]) -> dict[str, Array]:
        """A call for the command line, which has one array for each argument of the graph."""
        found, outputs = self._run(arrays, [])
        return {name: given.to_array(outputs[index]) for name, index in found.names.items()}

    def _run(
        self, values: Sequence[Any], repeated: Sequence[tuple[str, int, Any]]
    ) -> tuple[_Specialized, list[Any]]:
        arrays, as_tensors = self._conformed(values)
        for name, index, value in repeated:
            pair = map(given.to_array, (arrays[index], *self._conformed([value], index)[0]))
            self._require_same(name, index, np.array_equal(next(pair), next(pair), equal_nan=True))
        shapes = tuple([array.shape for array in arrays])
        with call_lock:
            found = self._specialized.pop(shapes, None) or self._specialize(shapes)
            self._specialized[shapes] = found
            if found.written:
                self._require_writable(found, values, repeated)
            with Uninterrupted() if found.has_effects else _INTERRUPTIBLE:
                outputs = found.run(arrays, self._hyperparameters.values(), self._seeds)
                outputs = list(map(given.to_tensor if as_tensors else given.to_array, outputs))
                for argument, output in found.written:
                    given.write_back(values[argument], outputs[output])
        return found, outputs

    def _conformed(self, values: Sequence[Any], start: int = 0) -> tuple[list[Any], bool]:
        """The graph's arguments, and whether any was a torch tensor."""
        arrays, any_tensor = [], False
        for index, value in enumerate(values, start):
            entry = self._arguments[index]
            if type(value) is np.ndarray or not given.is_tensor(value):
                arrays.append(given.from_array(value, entry.value.dtype, entry.name))
                continue
            any_tensor, is_differentiated = True, index in self._contents.differentiated
            arrays.append(
                given.from_tensor(value, entry.value.dtype, entry.name, is_differentiated)
            )
            if not value.is_cpu:
                self._tensors.require_reachable(value, entry.name)
        return arrays, any_tensor if values else sys.modules.get("torch") is not None

    def _require_same(self, name: str, index: int, is_same: bool) -> None:
        if not is_same:
            first = self._arguments[index].name
            raise mismatch(
                f"arguments {first} and {name} were one tensor at capture, and now differ"
            )

    def _require_writable(
        self, found: _Specialized, values: Sequence[Any], repeated: Sequence[tuple[str, int, Any]]
    ) -> None:
        for index, _ in found.written:
            entry = self._arguments[index]
            given.require_writable(values[index], entry.value.dtype, entry.name)
            for name, position, _ in repeated:
                self._require_same(name, position, position != index)
            for other, value in zip(self._arguments, values, strict=True):
                if other is not entry and given.shares_memory(values[index], value):
                    raise mismatch(
                        f"argument {entry.name} is written, and now overlaps {other.name}"
                    )

    def _bound(self, shapes: Sequence[Shape]) -> tuple[Case, Graph, Graph]:
        """The case for these shapes of the arguments, with its graph and its conditions."""
        cases, index, sizes = self._contents.cases, 0, dict[str, int]()
        for entry, shape in zip(self._arguments, shapes, strict=True):
            if len(shape) != entry.value.ndim:
                raise self._wrong_shape(entry.name, shape)
        if dimensions := [case.dimensions for case in cases if case.dimensions]:
            index, sizes = choose(dimensions, shapes)
        case = cases[index]
        declared = [x for x in case.graph.inputs if x.role is Role.ARGUMENT]
        for entry, shape in zip(declared, shapes, strict=True):
            if bind(entry.value.shape, sizes) != shape:
                raise self._wrong_shape(entry.name, shape)
        is_traced = sizes == self._contents.traced_sizes
        with faults_reported(f"cannot run {self._path} where {describe(sizes)}"):
            try:
                graph = self._traced if is_traced else manifest.bound(case.graph, sizes)
            except InvalidGraphError as error:
                raise GuardError(
                    f"{describe(sizes)}, for which the graph is not valid: {error}"
                ) from None
            return case, graph, manifest.bound(case.conditions, sizes)

    def _wrong_shape(self, name: str, shape: Shape) -> GuardError:
        traced = next(x for x in self._contents.cases[0].graph.inputs if x.name == name)
        remedy = "Pass that shape, or trace again and name the axis in dynamic=."
        if (missing := traced.value.ndim - len(shape)) != 0:
            remedy = "Pass that number of axes." + " x[None] makes a batch of 1." * (missing == 1)
        return GuardError(
            f"the shape of argument {name} changed from {traced.value.shape} to {tuple(shape)}. "
            + remedy
        )

    def _specialize(self, shapes: tuple[Shape, ...]) -> _Specialized:
        bound = self._bound(shapes)
        with faults_reported(f"cannot compile {self._path} for '{self._device}'"):
            self._specialized[shapes] = found = _Specialized(self, *bound)
        if len(self._specialized) > MAX_SHAPES_KEPT:
            del self._specialized[next(iter(self._specialized))]
        return found

    def _call_under_jax(
        self, values: Sequence[Any], repeated: Sequence[tuple[str, int, Any]]
    ) -> Any:
        from .under_jax import call_under_jax

        for name, index, _ in repeated:
            self._require_same(name, index, False)
        case, graph, _ = self._bound([np.shape(value) for value in values])
        with call_lock:
            return call_under_jax(case, graph, values, self._tensors.read)

    def state_dict(self) -> dict[str, Any]:
        """Copies of the model's tensors: torch's if torch has been imported, and else NumPy's."""
        copy = np.array if sys.modules.get("torch") is None else new_tensor
        copies: dict[Any, Any] = {}
        with call_lock:
            for weight in self._contents.state_dict.values():
                if weight not in copies:
                    array, order = self._tensors.read(weight.tensor), weight.order
                    copies[weight] = copy(array.transpose(inverse_order(order)) if order else array)
        return {key: copies[weight] for key, weight in self._contents.state_dict.items()}

    def stablehlo(self, **sizes: int) -> str:
        """The program as StableHLO text. A named dimension has its traced size unless given one."""
        require_jax("StableHLO")
        from .under_jax import stablehlo_text

        first, example = self._contents.cases[0], self._contents.traced_sizes
        for name, size in sizes.items():
            if name not in example or type(size) is not int:
                raise GuardError(
                    f"{name}={size!r} is not a size for one of the dimensions {list(example)}."
                )
        shapes = [bind(x.shape, {**example, **sizes}) for x in first.graph.inputs_of(Role.ARGUMENT)]
        with call_lock:
            return stablehlo_text(self._bound(shapes)[1], self._tensors.read)

    def _current(self) -> tuple[Contents, Any, Sequence[Code]]:
        """What a file of it would hold now, with code for the shapes that it has run."""
        contents = dataclasses.replace(
            self._contents,
            param_groups=self._hyperparameters.current(),
            random_state=None if self._seeds is None else self._seeds.state(),
        )
        code = {(x.key, x.version): x for x in self._code}
        if self._specialized and (version := code_version(self._device.backend)) is not None:
            for executable in (x.executable for x in self._specialized.values()):
                key = code_key(fingerprint(executable.graph), version)
                if (key, version) not in code and (data := executable.serialize()):
                    code[key, version] = Code(self._device.name, version, key, data)
        return contents, self._tensors.read, list(code.values())

    def __reduce__(self) -> Any:
        raise TypeError("a loaded program cannot be pickled or copied. Use ws.save and ws.load.")

    def __repr__(self) -> str:
        return f"<program({self._signature}) from {self._path} on {self._device}>"


def _is_traced(values: Sequence[Any]) -> bool:
    tracer = getattr(getattr(sys.modules["jax"], "core", None), "Tracer", ())
    return any(isinstance(value, tracer) for value in values)
