"""`Contents` as JSON and back. Whatever is read is checked, as it may come from anywhere."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import sizes
from ...graph import Graph, Role
from ...passes import bind_dims
from ...types import INT32, TensorType
from ...verifier import verify
from ..effects import WriteBack
from ..program import Program
from ..signature import Signature
from .contents import (
    SEED,
    TWISTER_WORDS,
    Contents,
    Hyperparameter,
    Weight,
    saved_program,
    tensor_names,
)
from .dimensions import decode_dimensions, encode_dimensions
from .graphs import Decoder, Encoder, encode_source, require_within_limits
from .text import MalformedError, decode_plain, encode_plain, expect, item, label
from .trees import decode_tree, encode_tree


def encode(contents: Contents) -> tuple[dict[str, Any], bytes]:
    """The manifest, and the constants of its graphs."""
    encoder, signature = Encoder(), contents.signature
    manifest = {
        "parameters": [
            [name, encode_tree(tree), name not in signature.names]
            for name, tree in signature.parameters.items()
        ],
        "differentiated": list(contents.differentiated),
        "tensors": {name: encoder.type(type) for name, type in contents.tensors.items()},
        "state_dict": {key: x[: 2 + x.has_nibbles] for key, x in contents.state_dict.items()},
        "param_groups": [
            {key: encode_plain(value) for key, value in group.items()}
            for group in contents.param_groups
        ],
        "hyperparameters": {name: list(x) for name, x in contents.hyperparameters.items()},
        "random_state": contents.random_state,
        "cases": [
            {
                "graph": encoder.graph(case.graph),
                "conditions": encoder.graph(case.conditions.graph),
                "result": encode_tree(case.result),
                "written": case.write_backs,
                "dimensions": case.dimensions and encode_dimensions(case.dimensions),
            }
            for case in contents.cases
        ],
        "traced_sizes": dict(contents.traced_sizes),
        "types": encoder.types,
        "sources": list(map(encode_source, encoder.sources)),
    }
    return manifest, b"".join(encoder.constants)


def decode(manifest: dict[str, Any], constants: bytes) -> Contents:
    """Raises MalformedError for the faults that it looks for, and any Exception for others."""
    decoder = Decoder(manifest["types"], manifest["sources"], constants)
    tensors = {label(name): decoder.type(index) for name, index in manifest["tensors"].items()}
    contents = Contents(
        [_case(case, manifest["parameters"], decoder) for case in manifest["cases"]],
        dict(manifest["traced_sizes"]),
        tensors,
        {key: _weight(tensors, *weight) for key, weight in manifest["state_dict"].items()},
        [
            {label(key): decode_plain(value) for key, value in group.items()}
            for group in manifest["param_groups"]
        ],
        {name: Hyperparameter(*place) for name, place in manifest["hyperparameters"].items()},
        manifest["random_state"],
        list(map(int, manifest["differentiated"])),
    )
    _check(contents)
    return contents


def _case(data: dict[str, Any], parameters: Any, decoder: Decoder) -> Program:
    graph = decoder.graph(data["graph"])
    return saved_program(
        _signature(parameters, graph),
        graph,
        decoder.graph(data["conditions"]),
        decode_tree(data["result"], graph.outputs, is_result=True),
        [WriteBack(*write) for write in data["written"]],
        None if data["dimensions"] is None else decode_dimensions(data["dimensions"]),
    )


def _signature(parameters: Any, graph: Graph) -> Signature:
    arguments = graph.inputs_of(Role.ARGUMENT)
    trees = {label(name): decode_tree(tree, arguments, False) for name, tree, _ in parameters}
    expect(len(trees) == len(parameters), "two parameters have one name")
    names = [name for name, _, keyword_only in parameters if not keyword_only]
    signature = Signature(([*map(trees.pop, names)], [*trees.items()]), names)
    is_whole = len(tensor_names(signature)) == len(arguments)
    expect(is_whole, "its signature lacks an argument of its graph")
    return signature


def _weight(
    tensors: Mapping[str, TensorType], name: str, order: list[int] | None, has_nibbles: bool = False
) -> Weight:
    expect(name in tensors, "state_dict names a tensor that it does not hold")
    is_words = tensors[name].dtype == INT32 and tensors[name].ndim > 0
    expect(is_words or not has_nibbles, "a tensor of four-bit numbers is not held in words")
    if order is None:
        return Weight(name, None, bool(has_nibbles))
    expect(sorted(order) == list(range(tensors[name].ndim)), "an order is not a permutation")
    return Weight(name, tuple(map(int, order)), bool(has_nibbles))


def verified_at(case: Program, named_sizes: Mapping[str, int]) -> Program:
    """A case at these sizes. Only then do its graphs have types that can be checked in full."""
    program = case.at(named_sizes)
    for graph in (program.graph, program.conditions.graph):
        verify_static(graph, case)
    return program


def verify_static(graph: Graph, case: Program) -> None:
    """Checks one of the case's graphs, whose named sizes have been bound or padded."""
    if case.dimensions is not None:  # The decoder has checked all sizes that are not named.
        for value in (*graph.inputs_of(Role.ARGUMENT), *graph.nodes):
            require_within_limits(value.type)
    verify(graph)


def traced_program(contents: Contents) -> Program:
    """The program for the shapes that were traced, verified."""
    for case in contents.cases:
        if case.dimensions is None or not case.dimensions.broken(contents.traced_sizes):
            return verified_at(case, contents.traced_sizes)
    raise MalformedError("none of its graphs is for the sizes that were traced")


def _check(contents: Contents) -> None:
    expect(contents.cases, "it holds no graph")
    for case in contents.cases:
        names = case.dimensions.example.keys() if case.dimensions else set()
        expect(names == contents.traced_sizes.keys(), "its cases differ in their dimensions")
    whole = all(size.__class__ is int and size > 0 for size in contents.traced_sizes.values())
    expect(whole, "a traced size is not a whole number")
    for type in contents.tensors.values():
        expect(not sizes.is_symbolic(type.shape), "a stored tensor has a named size")
    for group, key, position in contents.hyperparameters.values():
        value = item(contents.param_groups, group)[key]
        value = value if position is None else item(value, position)
        expect(isinstance(value, int | float), "a hyperparameter is not a number")
    if (words := contents.random_state) is not None:
        whole = all(word.__class__ is int and 0 <= word < 1 << 32 for word in words)
        fits = whole and len(words) == TWISTER_WORDS + 1 and words[-1] <= TWISTER_WORDS
        expect(fits, "its random state is malformed")
    for case in contents.cases:
        _check_case(case, contents)


def _check_case(case: Program, contents: Contents) -> None:
    arguments, outputs = case.graph.inputs_of(Role.ARGUMENT), list(case.graph.outputs)
    for argument, output in case.write_backs:
        old, new = item(arguments, argument), item(outputs, output)
        shapes = {tuple(map(sizes.example_of, x.shape)) for x in (old, new)}
        expect(
            old.dtype == new.dtype and len(shapes) == 1,
            "an argument is written with a value of another type",
        )
    conditions = case.conditions.graph
    is_pure = not (conditions.outputs or conditions.updates or conditions.inputs_of(Role.ARGUMENT))
    expect(is_pure, "its conditions do more than check")
    example = case.dimensions and case.dimensions.example
    verify_static(bind_dims(conditions, example) if example else conditions, case)
    for graph in (case.graph, conditions):
        named = [entry for entry in graph.inputs if entry.role is not Role.ARGUMENT]
        expect(len({entry.name for entry in named}) == len(named), "two inputs have one name")
        for entry in named:
            if entry.role is Role.STATE:
                found = contents.tensors.get(entry.name) == entry.value.type
            elif entry.name == SEED:
                found = contents.random_state is not None and graph is case.graph
            else:
                found = entry.name in contents.hyperparameters
            expect(found, f"it does not hold the input {entry.name!r:.80} of its graph")
