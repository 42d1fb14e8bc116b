"""`Contents` as JSON and back. Whatever is read is checked, as it may come from anywhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ... import sizes
from ...graph import Graph, Role
from ...passes import bind_dims
from ...types import TensorType
from ...verifier import verify
from .contents import SEED, TWISTER_WORDS, Case, Contents, Hyperparameter, Parameter, Tree, Weight
from .dimensions import decode_dimensions, encode_dimensions
from .graphs import Decoder, Encoder, encode_source, require_within_limits
from .text import MalformedError, decode_plain, encode_plain, expect, item, label


def encode(contents: Contents) -> tuple[dict[str, Any], bytes]:
    """The manifest, and the constants of its graphs."""
    encoder = Encoder()
    manifest = {
        "parameters": list(map(list, contents.parameters)),
        "differentiated": list(contents.differentiated),
        "tensors": {name: encoder.type(type) for name, type in contents.tensors.items()},
        "state_dict": {key: list(weight) for key, weight in contents.state_dict.items()},
        "param_groups": [
            {key: encode_plain(value) for key, value in group.items()}
            for group in contents.param_groups
        ],
        "hyperparameters": {name: list(x) for name, x in contents.hyperparameters.items()},
        "random_state": contents.random_state,
        "cases": [
            {
                "graph": encoder.graph(case.graph),
                "conditions": encoder.graph(case.conditions),
                "result": case.result,
                "written": case.written,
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
        [Parameter(label(name), tree, bool(flag)) for name, tree, flag in manifest["parameters"]],
        [_case(case, decoder) for case in manifest["cases"]],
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


def _case(data: dict[str, Any], decoder: Decoder) -> Case:
    graph, conditions = decoder.graph(data["graph"]), decoder.graph(data["conditions"])
    dimensions = None if data["dimensions"] is None else decode_dimensions(data["dimensions"])
    written = [(argument, output) for argument, output in data["written"]]
    return Case(graph, conditions, data["result"], written, dimensions)


def _weight(tensors: Mapping[str, TensorType], name: str, order: list[int] | None) -> Weight:
    expect(name in tensors, "state_dict names a tensor that it does not hold")
    if order is None:
        return Weight(name, None)
    expect(sorted(order) == list(range(tensors[name].ndim)), "an order is not a permutation")
    return Weight(name, tuple(map(int, order)))


def bound(graph: Graph, named_sizes: Mapping[str, int]) -> Graph:
    """A graph of the file at these sizes, verified."""
    if named_sizes:
        graph = bind_dims(graph, named_sizes)
        for value in (*graph.inputs_of(Role.ARGUMENT), *graph.nodes):
            require_within_limits(value.type)
    verify(graph)
    return graph


def traced_graph(contents: Contents) -> Graph:
    """The graph for the shapes that were traced, verified."""
    for case in contents.cases:
        if case.dimensions is None or not case.dimensions.broken(contents.traced_sizes):
            return bound(case.graph, contents.traced_sizes)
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


def _check_case(case: Case, contents: Contents) -> None:
    arguments, outputs = case.graph.inputs_of(Role.ARGUMENT), list(case.graph.outputs)
    given: set[int] = set()
    for parameter in contents.parameters:
        _check_tree(parameter.tree, arguments, given, is_result=False)
    expect(len(given) == len(arguments), "its signature lacks an argument of its graph")
    _check_tree(case.result, outputs, set(), is_result=True)
    for argument, output in case.written:
        old, new = item(arguments, argument), item(outputs, output)
        shapes = {tuple(map(sizes.example_of, x.shape)) for x in (old, new)}
        expect(
            old.dtype == new.dtype and len(shapes) == 1,
            "an argument is written with a value of another type",
        )
    conditions = case.conditions
    is_pure = not (conditions.outputs or conditions.updates or conditions.inputs_of(Role.ARGUMENT))
    expect(is_pure, "its conditions do more than check")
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


def _check_tree(tree: Tree, values: Sequence[Any], used: set[int], is_result: bool) -> None:
    children: list[Tree] = []
    match tree:
        case ["tensor", index]:
            item(values, index)
            used.add(index)
        case ["number", index] if is_result:
            expect(
                item(values, index).shape.count(1) == values[index].ndim,
                "a number has several elements",
            )
        case ["value", data]:
            decode_plain(data)
        case ["spelled" | "absorbed", text]:
            label(text)
        case ["tuple" | "list", list(children)]:
            pass
        case ["dict" | "record" | "namedtuple", list(children), list(keys), name]:
            label(name)
            expect(len(set(map(decode_plain, keys))) == len(children) == len(keys), "keys repeat")
        case _:
            raise MalformedError("its signature is malformed")
    for child in children:
        _check_tree(child, values, used, is_result)
