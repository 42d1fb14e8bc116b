"""Every command, with its help and its arguments. Nothing here imports the code that runs one."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..ir.types import DTYPES, Shape, short_name

BENCH_SECONDS = 2.0
_DTYPE_NAMES = {name: x.name for x in DTYPES.values() for name in (x.name, short_name(x))}


class Argument:
    """The arguments of one call of `ArgumentParser.add_argument`."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings


class Command(NamedTuple):
    module: str
    """It has a function of the command's name, which may return an exit status."""
    about: str
    """Its first line also appears in the list of commands."""
    arguments: Sequence[Argument]


def _whole_number(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def _size_range(text: str) -> tuple[str, tuple[int, int]]:
    match = re.fullmatch(r"(\w+)=(\d+):(\d+)", text)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a range of sizes. Write the least and the greatest: length=1:512"
        )
    return match[1], (int(match[2]), int(match[3]))


def _input_spec(text: str) -> tuple[str | None, str, Shape]:
    """The keyword if it has one, the element type's name, and the shape."""
    match = re.fullmatch(r"(?:(\w+)=)?(\w+)\[([\d,]*)\]", text.replace(" ", ""))
    if match is None or match[2] not in _DTYPE_NAMES:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a tensor's type. Write it as f32[8,3,224,224] or input_ids=i64[1,128]"
        )
    shape = tuple(int(size) for size in match[3].split(",") if size)
    return match[1], _DTYPE_NAMES[match[2]], shape


def _named_axis(text: str) -> tuple[int | str, int, str]:
    match = re.fullmatch(r"(\w+):(-?\d+)=(\w+)", text)
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form 0:0=batch or input_ids:1=length"
        )
    return int(match[1]) if match[1].isdecimal() else match[1], int(match[2]), match[3]


def _output_path(text: str) -> str:
    if not text.lower().endswith((".npy", ".npz", ".safetensors")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .npy, .npz or .safetensors")
    return text


_JSON = Argument("--json", action="store_true", help="print the report as JSON")
_DEVICE = Argument("--device", help="default: BURN_DEVICE, or else the first that is enabled")
_FILE = Argument("file", help="a .wstep file")
_SOURCE = Argument(
    "source",
    help="module:callable, a torch.export .pt2 file, or a Hugging Face model's name or folder. "
    "The callable takes no arguments and returns (model or step, args[, kwargs]); with "
    "--input it may return only the model, or be the model. Its code is run",
)
_INPUT = Argument(
    "--input",
    type=_input_spec,
    action="append",
    default=[],
    metavar="[NAME=]TYPE",
    help="one argument, such as 'f32[8,3,224,224]', or 'input_ids=i64[1,128]' for a keyword",
)
_TARGET = Argument(
    "--target",
    action="append",
    help="store code for a device, for an instruction set such as cpu:x86-64-v3, for a GPU such as "
    "cuda:sm_90, or stablehlo. May be repeated. Default: this machine's device",
)
_DYNAMIC = Argument(
    "--dynamic",
    type=_named_axis,
    action="append",
    default=[],
    metavar="ARGUMENT:AXIS=NAME",
    help="let an axis take any size, as in 0:0=batch. A Hugging Face model with no --input "
    "has a dynamic batch size, and for text a dynamic length",
)
_SIZES = Argument(
    "--sizes",
    type=_size_range,
    action="append",
    default=[],
    metavar="NAME=LEAST:GREATEST",
    help="store code for these sizes of a named dimension, as in length=1:512. Default: from 1 "
    "to the example's size, rounded up to 32 or a greater power of two",
)
_CACHE = Argument(
    "--cache",
    type=_whole_number(2),
    metavar="POSITIONS",
    help="for a Hugging Face language model: keep keys and values for this many tokens in the "
    "file, which then takes (input_ids, start) and gives the logits of the next token",
)
_QUANTIZE = Argument(
    "--quantize",
    choices=("int8", "int8-dynamic", "int4"),
    help="have torchao quantize the model's linear layers: their weights to 8 bits, their inputs "
    "as well, or their weights to 4 bits in groups of 32",
)
_INPUT_FILES = Argument(
    "inputs",
    nargs="*",
    metavar="[NAME=]INPUT",
    help=".npy files in the order of the arguments, or by name; or .npz or safetensors files "
    "whose arrays have the arguments' names",
)
_NO_NATIVE = Argument(
    "--no-native",
    dest="native",
    action="store_false",
    help="run none of the file's stored code, and compile its IR",
)
_NO_WINOGRAD = Argument(
    "--no-winograd",
    dest="winograd",
    action="store_false",
    help="use direct convolutions only, for images whose values differ hugely in size",
)
_PROGRAM_OUTPUT = Argument(
    "-o", "--output", metavar="FILE", help="default: the source's name, as .wstep"
)
_RESULTS_OUTPUT = Argument(
    "-o", "--output", type=_output_path, help="a .npy, .npz or .safetensors file for the results"
)
_SAVE = Argument(
    "--save", metavar="FILE", help="write the program, with its state after the call, to FILE"
)
_IR = Argument("--ir", action="store_true", help="also print the graph")
_EXTRACT = Argument(
    "--extract", metavar="FOLDER", help="write out its weights, and its StableHLO if it has any"
)
_CALLS = Argument(
    "--calls", type=_whole_number(1), help=f"default: as many as take {BENCH_SECONDS:.0f} s"
)
_HTML = Argument("--html", metavar="PATH", help="also write a page with a picture of it")
_PASSES = Argument("--passes", action="store_true", help="also print the IR after each pass")
_CODE = Argument("--code", action="store_true", help="also print the generated code")
_VERIFY_STEPS = Argument("--steps", type=_whole_number(1), default=3, help="default: %(default)s")
_DEMO_STEPS = Argument("--steps", type=_whole_number(2), default=300, help="default: %(default)s")
_CACHE_ACTION = Argument("action", nargs="?", choices=("show", "clear"), default="show")
_SERVE = [
    Argument("--host", default="127.0.0.1", help="default: %(default)s. Beyond loopback needs TLS"),
    Argument("--port", type=_whole_number(0), default=7311, help="default: %(default)s. 0 is any"),
    Argument("--device", help="default: BURN_DEVICE, or else cpu"),
    Argument("--certificate", metavar="FILE", help="use TLS, with this PEM certificate chain"),
    Argument("--key", metavar="FILE", help="its private key, unless the same file holds it"),
    *(
        Argument(flag, type=_whole_number(1), default=default, metavar="N", help=about)
        for flag, default, about in (
            ("--max-clients", 32, "sessions at one time. Default: %(default)s"),
            ("--max-graph-mb", 256, "for a graph with its constants. Default: %(default)s"),
            ("--max-memory-mb", None, "for each session. Default: half of this machine's"),
            ("--max-seconds", 600, "for one compilation or call. Default: %(default)s"),
        )
    ),
]

COMMANDS = {
    "compile": Command(
        "compiling",
        "Capture a model or a training step, and save it as one .wstep file.\n"
        "The source may also be a .wstep file, whose code is then replaced. That needs no PyTorch.",
        [
            _SOURCE,
            _INPUT,
            _PROGRAM_OUTPUT,
            _TARGET,
            _DYNAMIC,
            _SIZES,
            _CACHE,
            _QUANTIZE,
            _NO_WINOGRAD,
            _JSON,
        ],
    ),
    "run": Command(
        "running",
        "Call a saved program once, on arrays from files.",
        [_FILE, _INPUT_FILES, _DEVICE, _NO_NATIVE, _RESULTS_OUTPUT, _SAVE, _JSON],
    ),
    "inspect": Command(
        "inspect",
        "Check a .wstep file and say what it holds. Nothing in it is run.",
        [_FILE, _IR, _EXTRACT, _JSON],
    ),
    "bench": Command(
        "running",
        "Time a saved program: loading, the first call, and later calls.\n"
        "Without input files, it is called on made-up arrays of the traced shapes. The file is not "
        "changed.",
        [_FILE, _INPUT_FILES, _DEVICE, _NO_NATIVE, _CALLS, _JSON],
    ),
    "explain": Command(
        "compiling",
        "Compile and call a model or a step once, and report on its graph, its costs and its time."
        "\nThe source may also be a saved .wstep file, which needs no PyTorch.",
        [_SOURCE, _INPUT, _DEVICE, _NO_WINOGRAD, _HTML, _PASSES, _CODE, _JSON],
    ),
    "verify": Command(
        "compiling",
        "Run a model or a step eagerly and compiled, and compare. The exit status is 1 if they "
        "differ.",
        [_SOURCE, _INPUT, _DEVICE, _NO_WINOGRAD, _VERIFY_STEPS, _JSON],
    ),
    "serve": Command(
        "serving",
        "Compile and run graphs for clients that use the device remote:HOST:PORT.\n"
        "WHOLESTEP_TOKEN holds the secret that each client has to have too.",
        _SERVE,
    ),
    "devices": Command("machine", "List the devices that are enabled here.", [_JSON]),
    "cache": Command(
        "machine",
        "Show or clear the cache of compiled code.\n"
        "WHOLESTEP_CACHE_DIR names its folder, and WHOLESTEP_CACHE_MB its size; 0 turns it off.",
        [_CACHE_ACTION, _JSON],
    ),
    "demo": Command(
        "demo",
        "Train a small language model eagerly and compiled, and compare the two.",
        [_DEMO_STEPS, _DEVICE],
    ),
}
