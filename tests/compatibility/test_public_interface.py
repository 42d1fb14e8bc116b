"""All of docs/api.md and docs/errors.md, as release 0.1.0 had it.

An addition passes, and a removal or a change fails. Add to these tables, and never edit an entry.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compatibility import programs
from compatibility.programs import wave
from compatibility.signatures import broken_parameters

import wholestep as ws
from support import assert_close
from wholestep.cli import main

SIGNATURES = {
    "compile": lambda target=None, device=None, *, shard=None, dynamic=None, options=None: ...,
    "trace": lambda function, *args, kwargs=None, dynamic=None, options=None: ...,
    "Spec": lambda shape, dtype=torch.float32, device="cpu": ...,
    "CaptureDevice": lambda options=None: ...,
    "Options": lambda *, max_nodes=200_000, tune=False, check_nan=False: ...,
    "Device": lambda name: ...,
    "devices": lambda: ...,
    "default_device": lambda: ...,
    "Autodiff": lambda device=None, checkpointing="disabled": ...,
    # docs/api.md calls the first parameter `graph_or_program`, which never worked as a keyword.
    "save": lambda program, path, targets=None: ...,
    "load": lambda path, device=None, native=True: ...,
    "explain": lambda compiled: ...,
    "verify": lambda function, *args, kwargs=None, device=None, steps=3: ...,
}
CAPTURE_ERRORS = """OutsideScopeError UninitializedValueError SeedingError UncapturedRandomnessError
PythonWriteError DataDependentShapeError NodeLimitError ScopeActiveError ScopeCompletedError
ScopeIncompleteError UnknownValueError RepeatedValueError ComputedInputError UndeclaredInputError"""
# Each class of `ws.errors`, and all others that an `except` clause can catch it by.
ERROR_BASES = {
    "WholestepError": set(),
    "CaptureError": {"WholestepError"},
    **{name: {"CaptureError", "WholestepError"} for name in CAPTURE_ERRORS.split()},
    "DeviceError": {"WholestepError"},
    "StateLostError": {"DeviceError", "WholestepError"},
    "UnsupportedOpError": {"WholestepError"},
    "GuardError": {"WholestepError"},
    "IndexOutOfRangeError": {"WholestepError", "IndexError", "LookupError"},
    "CheckFailedError": {"WholestepError", "RuntimeError"},
    "ArtifactError": {"WholestepError"},
    "InvalidGraphError": {"WholestepError"},
    "WholestepWarning": {"UserWarning", "Warning"},
}
SWITCH, VALUE, REPEATED = "takes no value", "takes a value", "takes a value, and may be repeated"
JSON, DEVICE, INPUT = {"--json": SWITCH}, {"--device": VALUE}, {"--input": REPEATED}
OUTPUT, NO_NATIVE = {"-o": VALUE, "--output": VALUE}, {"--no-native": SWITCH}
# For each command: the `nargs` of its positional arguments, and its flags.
COMMANDS = {
    "compile": ([None], INPUT | OUTPUT | JSON | {"--target": REPEATED, "--dynamic": REPEATED}),
    "run": ([None, "*"], DEVICE | NO_NATIVE | OUTPUT | JSON | {"--save": VALUE}),
    "inspect": ([None], JSON | {"--ir": SWITCH, "--extract": VALUE}),
    "bench": ([None, "*"], DEVICE | NO_NATIVE | JSON | {"--calls": VALUE}),
    "explain": (
        [None],
        INPUT | DEVICE | JSON | {"--html": VALUE, "--passes": SWITCH, "--code": SWITCH},
    ),
    "verify": ([None], INPUT | DEVICE | JSON | {"--steps": VALUE}),
    "devices": ([], JSON),
    "cache": (["?"], JSON),
    "demo": ([], DEVICE | {"--steps": VALUE}),
}
FLAG_DEFAULTS = {("verify", "--steps"): 3, ("demo", "--steps"): 300}


def test_every_name_is_exported():
    names = {*SIGNATURES, "CapturedGraph", "errors"}
    assert names <= set(ws.__all__) & set(dir(ws))
    assert importlib.import_module("wholestep.errors") is ws.errors


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_or_a_class_takes_its_released_parameters(name):
    assert broken_parameters(getattr(ws, name), SIGNATURES[name]) == []


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, added=0, *, other=0, c=None, **more: ..., []),
        (lambda a, b=1: ..., ["c"]),
        (lambda a, b=True, *, c=None: ..., ["b"]),
        (lambda a, *, b=1, c=None: ..., ["b"]),
        (lambda a, added=0, b=1, *, c=None: ..., ["b"]),
        (lambda renamed, b=1, *, c=None: ..., ["a", "renamed"]),
        (lambda a, b=1, *, c=None, required: ..., ["required"]),
    ],
)
def test_only_an_optional_addition_passes_for_the_same_signature(function, broken):
    assert broken_parameters(function, lambda a, b=1, *, c=None: ...) == broken


@pytest.mark.parametrize("name", ERROR_BASES)
def test_an_error_class_has_its_released_bases(name):
    error = getattr(ws.errors, name)
    bases = {x.__name__ for x in error.__mro__[1:]} - {"Exception", "BaseException", "object"}
    assert issubclass(error, Exception)
    # A new class may come in between, but a new built-in or released base changes what is caught.
    added = {x for x in bases if hasattr(ws.errors, x) and x not in ERROR_BASES}
    assert bases - added == ERROR_BASES[name]


def test_settings_are_read_back_as_attributes():
    options = ws.Options(max_nodes=7, tune=True, check_nan=True)
    assert (options.max_nodes, options.tune, options.check_nan) == (7, True, True)
    autodiff = ws.Autodiff("ndarray", checkpointing="balanced")
    assert (autodiff.device.name, autodiff.checkpointing) == ("ndarray", "balanced")
    assert all(isinstance(device, ws.Device) for device in [*ws.devices(), ws.default_device()])


def test_compile_is_a_decorator_with_or_without_arguments(monkeypatch):
    monkeypatch.setenv("BURN_DEVICE", "tch")
    for decorator, device in [(ws.compile, "tch"), (ws.compile(device="ndarray"), "ndarray")]:
        compiled = decorator(programs.scaled_sum)
        assert_close(compiled(wave(2, 3), scale=3), programs.scaled_sum(wave(2, 3), scale=3))
        assert ws.explain(compiled).device == device


def test_a_capture_scope():
    device = ws.CaptureDevice()
    assert broken_parameters(device.capture_scope, lambda: ...) == []
    with device.capture_scope() as scope:
        assert broken_parameters(scope.input, lambda example: ...) == []
        assert broken_parameters(scope.complete, lambda inputs, outputs: ...) == []
        x = scope.input(ws.Spec((3,)))
        graph = scope.complete([x], [x * 2])
    assert isinstance(graph, ws.CapturedGraph)
    assert "mul(" in str(graph)
    results = ws.compile(graph, "ndarray")(wave(3))
    assert type(results) is tuple
    assert_close(results, (wave(3) * 2,))


def test_a_loaded_program(tmp_path):
    model, _, step = programs.adam_training()
    graph = ws.trace(step, ws.Spec((4, 3)), dynamic={0: {0: "batch"}})
    assert isinstance(graph, ws.CapturedGraph)
    ws.save(graph, tmp_path / "step.wstep", targets=["ndarray"])
    program = ws.load(tmp_path / "step.wstep", "ndarray")
    assert broken_parameters(program.state_dict, lambda: ...) == []
    assert broken_parameters(program.stablehlo, lambda **sizes: ...) == []
    assert_close(program.state_dict(), model.state_dict())
    assert [group["lr"] for group in program.param_groups] == [0.1, 0.02]
    assert "tensor<5x3xf32>" in program.stablehlo(batch=5)
    assert program(wave(4, 3).numpy()) == pytest.approx(step(wave(4, 3)))
    assert (ws.explain(program).captures, ws.explain(program).compilations) == (0, 1)


def test_the_report_of_explain(tmp_path):
    compiled = ws.compile(programs.adam_training()[2], "cpu")
    compiled(wave(4, 3))
    report = ws.explain(compiled)
    assert (report.captures, report.compilations, report.fallbacks) == (1, 1, [])
    assert (report.device, report.devices) == ("cpu", 1)
    assert list(map(type, report.causes)) == [str]
    for name in ("launches", "flops", "bytes_moved", "peak_bytes"):
        assert isinstance(count := getattr(report, name), int) and count > 0, name
    for seconds in (report.time_by_line, report.time_by_module):
        assert {(type(key), type(value)) for key, value in seconds.items()} == {(str, float)}
    assert any(
        line.startswith("programs.py:") for line in map(os.path.basename, report.time_by_line)
    )
    assert "graph(" in report.ir
    assert {(type(name), "graph(" in ir) for name, ir in report.passes} == {(str, True)}
    assert isinstance(report.code, str) and report.code
    assert broken_parameters(report.save_html, lambda path: ...) == []
    report.save_html(tmp_path / "report.html")
    assert "</html>" in (tmp_path / "report.html").read_text()


def test_the_report_of_verify_for_a_step_that_agrees():
    report = ws.verify(programs.scaled_sum, wave(2, 3), kwargs={"scale": 3}, device="ndarray")
    assert (bool(report), report.ok, report.device, report.steps) == (True, True, "ndarray", 3)
    assert report.compared > 0
    assert list(report.mismatches) == []
    assert (report.cause, report.source, report.reproducer) == (None, None, None)


def test_the_report_of_verify_for_a_device_that_is_wrong(abacus, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setitem(abacus.REDUCTIONS, "sum", torch.amax)
    report = ws.verify(programs.scaled_sum, wave(2, 3), device="abacus")
    assert (bool(report), report.ok, report.steps) == (False, False, 1)
    assert list(map(type, report.mismatches)) == [str]
    assert "the 'abacus' device gives wrong results for the IR op reduce" in report.cause
    line = programs.scaled_sum.__code__.co_firstlineno + 1
    assert (report.source.file, report.source.line) == (programs.__file__, line)
    assert Path(report.reproducer).is_file()


def parser_of(command, monkeypatch):
    """The parser that `wholestep COMMAND --help` would print."""
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda self: parsers.append(self))
    with pytest.raises(SystemExit) as raised:
        main([command, "--help"])
    assert raised.value.code == 0
    return parsers[0]


def kind_of(action):
    if isinstance(action, argparse._AppendAction):
        return REPEATED
    return {0: SWITCH, None: VALUE}.get(action.nargs)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_released_arguments(command, monkeypatch):
    (positional, flags), actions = COMMANDS[command], parser_of(command, monkeypatch)._actions
    by_flag = {flag: action for action in actions for flag in action.option_strings}
    assert {flag: kind_of(by_flag[flag]) for flag in flags if flag in by_flag} == flags
    assert not any(action.required for action in by_flag.values())
    for flag in flags:
        if flags[flag] == VALUE:
            assert by_flag[flag].default == FLAG_DEFAULTS.get((command, flag)), flag
    counts = [action.nargs for action in actions if not action.option_strings]
    assert counts[: len(positional)] == positional
    assert set(counts[len(positional) :]) <= {"?", "*"}


def test_the_cache_follows_its_variables_and_its_command(tmp_path, monkeypatch, capsys):
    def cached_files():
        return [path for path in tmp_path.rglob("*") if path.is_file()]

    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    ws.compile(torch.sin, "cpu")(wave(3))
    assert not cached_files()
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "5")
    ws.compile(torch.cos, "cpu")(wave(3))
    for arguments in (["cache"], ["cache", "show"]):
        assert main(arguments) == 0
        assert str(tmp_path) in capsys.readouterr().out
        assert cached_files()
    assert main(["cache", "clear"]) == 0
    assert not cached_files()


def test_the_package_runs_as_the_command():
    def output(*arguments):
        command = [sys.executable, "-m", "wholestep", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    assert output("--version") == f"wholestep {ws.__version__}\n"
    assert "ndarray" in str(json.loads(output("devices", "--json")))
