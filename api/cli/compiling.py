"""The commands that compile a source: `compile`, `explain` and `verify`."""

from __future__ import annotations

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

import wholestep as ws  # Its names load torch only when they are used, and a .wstep needs none.

from ..ir.errors import WholestepError
from ..ir.options import Options
from ..report import Report, compiled_behind
from ..runtime.artifact import file
from ..runtime.artifact.container import require_writable
from ..runtime.artifact.targets import program_device
from .inspect import description, summary
from .output import print_report, stage, warn
from .quantizing import quantize
from .sources import Example, failures_reported, is_pretrained, load_source

_REPORT_FIELDS = (
    *("name", "device", "devices", "captures", "causes", "fallbacks", "launches"),
    *("flops", "bytes_moved", "peak_bytes", "time_by_line", "time_by_module"),
)


def compile(arguments: argparse.Namespace) -> None:
    path, targets = arguments.output or _default_output(arguments.source), arguments.target
    require_writable(path)
    is_saved = arguments.source.lower().endswith(".wstep")
    has_own_inputs = is_saved or arguments.input or arguments.dynamic
    if arguments.cache and (has_own_inputs or not is_pretrained(arguments.source)):
        raise WholestepError("--cache is for a Hugging Face model, with no --input or --dynamic.")
    if is_saved:
        program, is_training = _saved(arguments), False
        targets = targets or [program_device(None)]
    else:
        program, is_training = _captured(arguments)
    with stage("compiling and saving"):
        ws.save(program, path, targets, sizes=dict(arguments.sizes))
    data = description(path, file.read(path, with_tensors=False, with_code=False))
    if is_training and (data["draws_random_numbers"] or data["updated_tensors"]):
        warn("the model is in training mode. For inference, call its eval().")
    print_report(arguments, data, summary(data))


def _default_output(source: str) -> str:
    if source.lower().endswith(".wstep"):
        return source
    name = Path(source.rpartition(":")[0] or source).resolve().name
    return re.sub(r"(?i)\.(pt2|py)$", "", name) + ".wstep"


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
    function, args, kwargs = example = load_source(arguments)
    import torch

    if arguments.cache:  # It compares logits, which quantized activations would blur.
        from .language_models import with_cache

        with failures_reported(f"{arguments.source} failed"):
            cached = with_cache(arguments.source, function, arguments.cache)
    if arguments.quantize:
        with stage("quantizing"), failures_reported(f"{arguments.source} could not be quantized"):
            quantize(function, arguments.quantize, arguments.source)
    # A model is saved for inference. A function may be a training step.
    is_model, dynamic = isinstance(function, torch.nn.Module), _dynamic(arguments, example)
    is_training = is_model and function.training  # type: ignore[attr-defined]
    with (
        stage("capturing"),
        failures_reported(f"{arguments.source} failed"),
        torch.set_grad_enabled(not is_model),
    ):
        if arguments.cache:
            (function, args, kwargs), dynamic = cached, {"input_ids": {1: "length"}}
        options = _options(function, arguments)
        graph = ws.trace(function, *args, kwargs=kwargs, dynamic=dynamic, options=options)
    return graph, is_training


def _options(function: Any, arguments: argparse.Namespace) -> Options:
    """Those that the source was compiled with, if it was, and then the command's own."""
    compiled = compiled_behind(function)
    own = Options() if compiled is None else compiled.settings.options
    return own if arguments.winograd else dataclasses.replace(own, winograd=False)


def _compiled(function: Any, arguments: argparse.Namespace) -> Any:
    compiled = compiled_behind(function)
    if compiled is not None and arguments.device is None and arguments.winograd:
        return function
    device = arguments.device or (None if compiled is None else compiled.settings.device)
    return ws.compile(function, device, options=_options(function, arguments))


def _refuse_new_options(arguments: argparse.Namespace) -> None:
    if not arguments.winograd:
        raise WholestepError(
            f"the convolutions of {arguments.source} were fixed at capture. Give --no-winograd "
            "when you compile the model that it was made from."
        )


def _saved(arguments: argparse.Namespace) -> Any:
    _refuse_new_options(arguments)
    if arguments.input or arguments.dynamic or arguments.quantize:
        what = "weights" if arguments.quantize else "arguments"
        raise WholestepError(
            f"the {what} of {arguments.source} were fixed at capture. To change them, compile "
            "the model that it was made from."
        )
    with stage(f"loading {arguments.source}"):
        return ws.load(arguments.source, "ndarray")


def explain(arguments: argparse.Namespace) -> None:
    report = _report(arguments)
    with stage("measuring"):
        data: dict[str, Any] = {name: getattr(report, name) for name in _REPORT_FIELDS}
        sections = [str(report)]
        if arguments.passes:
            data["passes"] = report.passes
            sections += [f"after {name}:\n{text}" for name, text in data["passes"]]
        if arguments.code:
            data["code"] = report.code
            sections.append(report.code or f"The '{report.device}' device generates no code.")
    print_report(arguments, data, "\n\n".join(sections))
    if arguments.html:
        with stage(f"writing {arguments.html}"):
            report.save_html(arguments.html)


def _report(arguments: argparse.Namespace) -> Report:
    if arguments.source.lower().endswith(".wstep"):
        _refuse_new_options(arguments)
        with stage(f"loading {arguments.source}"):
            return ws.explain(ws.load(arguments.source, arguments.device))
    function, args, kwargs = load_source(arguments)
    function = _compiled(function, arguments)
    with stage("compiling"), failures_reported(f"{arguments.source} could not be called"):
        function(*args, **kwargs)
    return ws.explain(function)


def verify(arguments: argparse.Namespace) -> int:
    if arguments.source.lower().endswith(".wstep"):
        raise WholestepError(
            f"{arguments.source} has no eager side to compare with. Give what it was compiled from."
        )
    function, args, kwargs = load_source(arguments)
    function = function if arguments.winograd else _compiled(function, arguments)
    with stage("verifying"), failures_reported(f"{arguments.source} could not be called"):
        report = ws.verify(
            function, *args, kwargs=kwargs, device=arguments.device, steps=arguments.steps
        )
    data = dataclasses.asdict(report) | {
        "source": report.source and f"{report.source.file}:{report.source.line}",
        "reproducer": report.reproducer and str(report.reproducer),
    }
    print_report(arguments, data, str(report))
    return int(not report.ok)
