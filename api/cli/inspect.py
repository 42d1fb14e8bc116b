"""The `inspect` command: what a .wstep file holds, as data and as text."""

from __future__ import annotations

import argparse
import collections
import os
from typing import Any

from ..ir.graph import Role
from ..ir.program.file_form.contents import result_names
from ..ir.program.file_form.text import encode_plain
from ..lowering.ranges.buckets import describe_ranges
from ..runtime.artifact import file
from ..runtime.artifact.container import Container, replacing
from ..runtime.artifact.file import Artifact, opened
from ..runtime.artifact.targets import STABLEHLO
from .output import print_report, size_text, table

_OPS_SHOWN = 8


def inspect(arguments: argparse.Namespace) -> None:
    artifact = file.read(arguments.file, with_tensors=False, with_code=False)
    data = description(arguments.file, artifact)
    text = summary(data)
    if arguments.ir:
        data["ir"] = "\n\n".join(str(case.graph) for case in artifact.contents.cases)
        text += f"\n\n{data['ir']}"
    if arguments.extract:
        data["extracted"] = _extract(arguments.file, artifact, arguments.extract)
        text += f"\n\nwrote {', '.join(data['extracted'])}"
    print_report(arguments, data, text)


def _extract(path: str, artifact: Artifact, folder: str) -> list[str]:
    names = {"weights": "weights.safetensors"}
    names |= {
        f"code.{i}": "program.mlirbc" for i, x in enumerate(artifact.code) if x.target == STABLEHLO
    }
    os.makedirs(folder, exist_ok=True)
    with opened(path) as source:
        container = Container(source)
        for section, name in names.items():
            with replacing(os.path.join(folder, name)) as target:
                target.writelines(container.open(section).pieces())
    return [os.path.join(folder, name) for name in names.values()]


def description(path: str, artifact: Artifact) -> dict[str, Any]:
    contents = artifact.contents
    case, graph = contents.cases[0], contents.cases[0].graph
    return {
        "file": path,
        "bytes": os.path.getsize(path),
        "format_version": artifact.version,
        "written_by": artifact.written_by,
        "signature": str(contents.signature),
        "arguments": {x.name: str(x.value.type) for x in graph.inputs if x.role is Role.ARGUMENT},
        "results": {name: str(graph.outputs[i].type) for name, i in result_names(case).items()},
        "traced_sizes": contents.traced_sizes,
        "ranges": {name: list(ends) for name, ends in file.ranges_of(artifact.code).items()},
        "cases": [list(map(str, x.dimensions.constraints)) for x in contents.cases if x.dimensions],
        "tensors": len(contents.tensors),
        "tensor_bytes": sum(type.nbytes for type in contents.tensors.values()),
        "updated_tensors": len(graph.updates),
        "param_groups": [
            {key: encode_plain(value) for key, value in group.items() if key != "params"}
            for group in contents.param_groups
        ],
        "draws_random_numbers": contents.random_state is not None,
        "inputs": [x.name for role in Role for x in graph.inputs if x.role is role],
        "ops": dict(
            collections.Counter(node.op for node in artifact.traced.graph.nodes).most_common()
        ),
        "targets": [
            {"name": x.target, "version": x.version, "bytes": artifact.section_sizes[f"code.{i}"]}
            for i, x in enumerate(artifact.code)
        ],
    }


def summary(data: dict[str, Any]) -> str:
    common = [f"{count} {op}" for op, count in list(data["ops"].items())[:_OPS_SHOWN]]
    code = collections.Counter[tuple[str, str]]()
    for x in data["targets"]:
        code[x["name"], x["version"]] += x["bytes"]
    sections = {
        "file": [
            f"{data['file']}, {size_text(data['bytes'])}, format {data['format_version']}, "
            f"by {data['written_by']}"
        ],
        "call": [f"program({data['signature']})"],
        "arguments": [f"{name}: {type}" for name, type in data["arguments"].items()],
        "results": [f"{name}: {type}" for name, type in data["results"].items()],
        "sizes": [
            "or " * bool(index) + (" and ".join(assumed) or "any")
            for index, assumed in enumerate(data["cases"])
        ],
        "code for": [describe_ranges(data["ranges"])] * bool(data["ranges"]),
        "tensors": [
            f"{data['tensors']}, {size_text(data['tensor_bytes'])}; "
            f"a call updates {data['updated_tensors'] or 'none'}"
        ],
        "optimizer": [
            ", ".join(
                f"{key}={value!r}" for key, value in group.items() if value not in (None, False)
            )
            for group in data["param_groups"]
        ],
        "random": ["draws a seed for each call"] * data["draws_random_numbers"],
        "ops": [f"{sum(data['ops'].values())}: {', '.join(common)}"],
        "code": [f"{name}, {size_text(n)} ({version})" for (name, version), n in code.items()]
        or ["none: it is compiled when it is loaded"],
    }
    return table(
        [
            ("" if position else title, "".join(x if x.isprintable() else "?" for x in line))
            for title, lines in sections.items()
            for position, line in enumerate(lines)
        ]
    )
