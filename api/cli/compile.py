"""Capture a model or a training step, and save it as one .wstep file.

The source may also be a .wstep file, whose code is then replaced. That needs no PyTorch.
"""

from __future__ import annotations

import argparse
import re
import warnings
from pathlib import Path
from typing import Any

from ..ir.errors import WholestepError, WholestepWarning
from .inspect import description, summary
from .output import add_json_option, print_report, stage
from .sources import Example, add_source_arguments, failures_reported, is_pretrained, load_source


def _named_axis(text: str) -> tuple[int | str, int, str]:
    match = re.fullmatch(r"(\w+):(-?\d+)=(\w+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form 0:0=batch or input_ids:1=length"
        )
    return int(match[1]) if match[1].isdecimal() else match[1], int(match[2]), match[3]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="default: the source's name, as .wstep"
    )
    parser.add_argument(
        "--target",
        action="append",
        help="store code for a device, for a GPU such as cuda:sm_90, or stablehlo. May be "
        "repeated. Default: this machine's device",
    )
    parser.add_argument(
        "--dynamic",
        type=_named_axis,
        action="append",
        default=[],
        metavar="ARGUMENT:AXIS=NAME",
        help="let an axis take any size, as in 0:0=batch. A Hugging Face model with no --input "
        "has a dynamic batch size, and for text a dynamic length",
    )
    add_json_option(parser)


def _default_output(source: str) -> str:
    if source.endswith(".wstep"):
        return source
    name = Path(source.rpartition(":")[0] or source).resolve().name
    return f"{name.removesuffix('.pt2').removesuffix('.py')}.wstep"


def _dynamic(arguments: argparse.Namespace, example: Example) -> dict[Any, dict[int, str]] | None:
    dynamic: dict[Any, dict[int, str]] = {}
    for argument, axis, name in arguments.dynamic:
        dynamic.setdefault(argument, {})[axis] = name
    if not dynamic and not arguments.input and is_pretrained(arguments.source):
        for name, tensor in example.kwargs.items():
            length = "decoder_length" if name.startswith("decoder_") else "length"
            dynamic[name] = {0: "batch", 1: length} if tensor.ndim == 2 else {0: "batch"}
    return dynamic or None


def _captured(arguments: argparse.Namespace) -> tuple[Any, bool]:
    """The graph, and whether it is of a model in training mode."""
    with stage(f"loading {arguments.source}"):
        function, args, kwargs = example = load_source(arguments)

    import torch

    from ..entry_points import trace

    # A model is saved for inference. A function may be a training step.
    is_model, dynamic = isinstance(function, torch.nn.Module), _dynamic(arguments, example)
    with (
        stage("capturing"),
        failures_reported(f"{arguments.source} failed"),
        torch.set_grad_enabled(not is_model),
    ):
        graph = trace(function, *args, kwargs=kwargs, dynamic=dynamic)
    return graph, is_model and function.training  # type: ignore[attr-defined]


def _saved(arguments: argparse.Namespace) -> Any:
    from ..artifacts import load

    if arguments.input or arguments.dynamic:
        raise WholestepError(
            f"the arguments of {arguments.source} were fixed at capture. To change them, compile "
            "the model that it was made from."
        )
    with stage(f"loading {arguments.source}"):
        return load(arguments.source, "ndarray")


def run(arguments: argparse.Namespace) -> None:
    from ..artifacts import save
    from ..runtime.artifact import file
    from ..runtime.artifact.container import require_writable
    from ..runtime.artifact.targets import program_device

    path, targets = arguments.output or _default_output(arguments.source), arguments.target
    require_writable(path)
    if arguments.source.endswith(".wstep"):
        program, is_training = _saved(arguments), False
        targets = targets or [program_device(None)]
    else:
        program, is_training = _captured(arguments)
    with stage("compiling and saving"):
        save(program, path, targets)
    data = description(path, file.read(path, with_tensors=False, with_code=False))
    if is_training and (data["draws_random_numbers"] or data["updated_tensors"]):
        warnings.warn(
            "the model is in training mode. For inference, call its eval().",
            WholestepWarning,
            stacklevel=1,
        )
    print_report(arguments, data, summary(data))
