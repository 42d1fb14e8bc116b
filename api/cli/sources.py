"""What a command captures: `module:callable`, a torch.export file, or a Hugging Face model."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..ir.errors import WholestepError
from ..ir.source import Source
from ..ir.temporary import temporarily
from ..ir.types import Shape
from ..runtime.devices import is_installed
from .output import stage

_TEXT_SHAPE = (2, 16)


class Example(NamedTuple):
    """A function or a module, and one call of it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_pretrained(source: str) -> bool:
    return not source.lower().endswith(".pt2") and (":" not in source or os.path.exists(source))


def load_source(arguments: argparse.Namespace) -> Example:
    name, given = arguments.source, bool(arguments.input)
    with stage(f"loading {name}"), failures_reported(f"{name} could not be loaded"):
        if not is_installed("torch"):
            raise WholestepError("capturing needs PyTorch. Install it with: pip install torch")
        if is_pretrained(name):
            example = _pretrained_model(name, given)
        elif name.lower().endswith(".pt2"):
            example = _exported_program(name)
        else:
            example = _python_callable(name, given)
    if not given:
        return example
    tensors = [(keyword, _tensor(dtype, shape)) for keyword, dtype, shape in arguments.input]
    args = tuple(tensor for keyword, tensor in tensors if keyword is None)
    return Example(example.function, args, {key: x for key, x in tensors if key is not None})


@contextlib.contextmanager
def failures_reported(what: str) -> Iterator[None]:
    """Turns whatever someone else's code raises into one message, with the user's last line."""
    try:
        yield
    except WholestepError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            x
            for x in frames
            if x.filename.startswith(os.getcwd())
            and "site-packages" not in x.filename
            and x.filename != __file__
        ]
        place = Source(own[-1].filename, own[-1].lineno or 0) if own else None
        raise WholestepError(f"{what}. {type(error).__name__}: {error}", place) from error


def _tensor(dtype_name: str, shape: Shape) -> Any:
    """An example input. Integers are ones, which are valid indices and masks."""
    import torch

    dtype = getattr(torch, dtype_name)
    is_real = dtype.is_floating_point or dtype.is_complex
    return (torch.randn if is_real else torch.ones)(shape, dtype=dtype)


def _python_callable(name: str, has_inputs: bool) -> Example:
    from torch import nn

    where, _, attribute = name.rpartition(":")
    with temporarily(sys, "argv", [where]):  # The script's own parser must not get our arguments.
        found: Any = functools.reduce(getattr, attribute.split("."), _imported(where))
        if callable(found) and not isinstance(found, nn.Module) and _takes_no_arguments(found):
            found = found()
    if isinstance(found, tuple | list) and len(found) in (2, 3) and callable(found[0]):
        parts: list[Any] = [*found, {}]
        function, args, kwargs = parts[:3]
        if isinstance(kwargs, dict):
            if len(found) == 2 and isinstance(args, dict):
                return Example(function, (), args)
            return Example(
                function, tuple(args) if isinstance(args, tuple | list) else (args,), kwargs
            )
    if callable(found) and has_inputs:
        return Example(found, (), {})
    if callable(found):
        raise WholestepError(
            f"{name} comes with no example arguments. Describe each, as in --input 'f32[8,784]', "
            "or name a function that returns (model, args)."
        )
    raise WholestepError(
        f"{name} gave a {type(found).__name__}. It has to give (model or step, args), "
        "(model or step, args, kwargs), or with --input the model alone."
    )


def _imported(where: str) -> ModuleType:
    """Finds other modules as under `python script.py` and `python -m`."""
    if not where.lower().endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(where)
    path = Path(where).absolute()
    sys.path.insert(0, str(path.parent.resolve()))
    # By its path, since its name may be that of another module, or not be one that imports.
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
    if path.stem in sys.modules:
        loader.name = f"{path.stem}_script"
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))  # type: ignore[arg-type]
    sys.modules[loader.name] = module
    loader.exec_module(module)
    return module


def _takes_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    return all(x.default is not x.empty or x.kind is x.VAR_KEYWORD for x in parameters)


def _exported_program(path: str) -> Example:
    import torch

    os.stat(path)
    program = torch.export.load(path)
    args, kwargs = program.example_inputs or ((), {})
    return Example(program.module(), args, kwargs)


def _pretrained_model(name: str, has_inputs: bool) -> Example:
    if os.path.isfile(name):
        remedy = (
            f"For Python code, name a callable in it: {name}:build"
            if name.lower().endswith(".py")
            else "A torch.export file or a saved program needs its suffix, .pt2 or .wstep. For a "
            "checkpoint, name a function that builds the model and loads it: model.py:build"
        )
        raise WholestepError(f"{name} is not a .pt2 file. {remedy}")
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise WholestepError(f"there is no folder {name}. Name one that save_pretrained wrote.")
    if not is_installed("transformers"):
        raise WholestepError(
            f"{name} is taken for a Hugging Face model, which needs: pip install transformers"
        )
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # The checkpoint's own class has its head, which AutoModel would leave out.
    architecture = (config.architectures or ["AutoModel"])[0]
    model = getattr(transformers, architecture, transformers.AutoModel).from_pretrained(name).eval()
    for module in model.modules():  # A decoder may have its own copy of the config.
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    if has_inputs:
        return Example(model, (), {})
    size = getattr(config, "image_size", 224)
    if model.main_input_name == "pixel_values" and isinstance(size, int):
        image = torch.randn(2, getattr(config, "num_channels", 3), size, size)
        return Example(model, (), {"pixel_values": image})
    if model.main_input_name != "input_ids":
        raise WholestepError(
            f"the inputs of {name} cannot be guessed. Describe each, as in "
            f"--input '{model.main_input_name}=f32[1,16000]'."
        )
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
    names += ["decoder_input_ids"] * bool(getattr(config, "is_encoder_decoder", False))
    return Example(model, (), {x: torch.ones(_TEXT_SHAPE, dtype=torch.int64) for x in names})
