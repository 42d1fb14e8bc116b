"""The commands that make, run and describe files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import wholestep as ws
from support import assert_close, batch, small_model, trainer
from wholestep.cli import main
from wholestep.cli.quantizing import quantize

SOURCE = """
import torch
from support import batch, trainer

def lookup(table, rows):
    return {"picked": table[rows], "count": rows.sum().item()}

def training():
    print("this is not part of the report")
    return trainer().step, batch()

def narrow():
    return torch.nn.Linear(2, 64)

def broken():
    return 1 / 0

def leave():
    raise SystemExit("no data")
"""
TABLE, ROWS = np.arange(6, dtype="f").reshape(3, 2), np.array([2, 0])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs one in a folder that has `sources.py`. Gives its JSON report, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURN_DEVICE", "ndarray")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sources.py").write_text(SOURCE)

    def run(line, status=0):
        assert main([*line.split(), "--json"]) == status
        printed = capsys.readouterr()
        if status:
            assert printed.out == ""
            return printed.err.partition("wholestep: ")[2]
        return json.loads(printed.out)

    yield run
    sys.modules.pop("sources", None)


@pytest.fixture
def lookup(command):
    return command("compile sources:lookup --input f32[3,2] --input i64[2] -o lookup.wstep")


def test_inspect_describes_a_file(command, lookup, capsys):
    assert command("inspect lookup.wstep") == lookup
    assert lookup["arguments"] == {"table": "f32[3,2]", "rows": "i64[2]"}
    assert lookup["results"] == {"picked": "f32[2,2]", "count": "i64[]"}
    assert main(["inspect", "lookup.wstep", "--ir"]) == 0
    text = capsys.readouterr().out
    assert "program(table, rows)" in text
    assert "gather(%table" in text


@pytest.mark.parametrize(
    "inputs",
    ["table.npy rows.npy", "rows=rows.npy table.npy", "named.npz", "plain.npz", "both.safetensors"],
)
@pytest.mark.parametrize("output", ["out.npz", "out.safetensors"])
def test_run_reads_and_writes_each_format(command, lookup, inputs, output):
    np.save("table.npy", TABLE.astype(">f8", order="F"))
    np.save("rows.npy", ROWS.astype("i4"))
    np.savez_compressed("named.npz", rows=ROWS, table=TABLE)
    np.savez("plain.npz", TABLE, ROWS)
    safetensors.numpy.save_file({"rows": ROWS, "table": TABLE}, "both.safetensors", {"a": "b"})
    report = command(f"run lookup.wstep -o {output} {inputs}")
    written = dict((np.load if output.endswith("npz") else safetensors.numpy.load_file)(output))
    assert {x: y.tolist() for x, y in written.items()} == {"picked": [[4, 5], [0, 1]], "count": 2}
    assert [result["name"] for result in report["results"]] == ["picked", "count"]


def test_bad_inputs_get_one_message_and_write_nothing(command, lookup):
    np.save("table.npy", TABLE)
    np.save("rows.npy", ROWS)
    np.save("pickled.npy", np.array([{}, 1], object))
    np.savez("other.npz", table=TABLE, index=ROWS)
    torch.save(torch.ones(1), "tensor.pt")
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        np.lib.format.write_array_header_1_0(file, header)
    with open("long.npy", "wb") as file:
        file.write(np.lib.format.magic(2, 0) + b"\xff" * 4)
    for inputs, message in [
        ("long.npy", "cannot read long.npy: it is malformed"),
        ("table.npy", "no array was given for rows. The program takes table, rows."),
        ("rows.npy table.npy", "argument table is int64"),
        ("table.npy rows.npy rows.npy", "rows.npy gives an array too many"),
        ("other.npz", "other.npz gives the unknown 'index'"),
        ("pickled.npy", "cannot read pickled.npy: it holds pickled Python objects"),
        ("tensor.pt", "cannot read tensor.pt: it is a zip archive of other things"),
        ("huge.npy", "cannot read huge.npy: it is truncated"),
        ("sources.py", "cannot read sources.py: it holds no arrays"),
        ("lookup.wstep", "lookup.wstep is a program. Name it first"),
        ("table.npy rows.npy --save no/x.wstep", "cannot write no/x.wstep: there is no folder"),
        ("table.npy rows.npy", "a .npy file holds one array, and the program gives 2"),
    ]:
        assert command(f"run lookup.wstep {inputs} -o out.npy", status=1).startswith(message)
    assert not os.path.exists("out.npy")


def test_a_step_is_compiled_run_saved_and_timed(command):
    report = command("compile sources.py:training")
    assert (report["file"], report["param_groups"][0]["lr"]) == ("sources.wstep", 0.001)
    eager, (x, y) = trainer(), batch()
    np.savez("batch.npz", x=x, y=y)
    for _ in range(2):
        command("run sources.wstep batch.npz -o loss.npy --save sources.wstep")
        assert_close(torch.from_numpy(np.load("loss.npy")), eager.step(x, y))
    timing = command("bench sources.wstep --calls 2")
    assert (timing["device"], timing["calls"]) == ("ndarray", 2)
    assert 0 < timing["fastest_ms"] <= timing["median_ms"] <= timing["slowest_ms"]
    command("inspect sources.wstep --extract parts")
    stored = safetensors.numpy.load_file("parts/weights.safetensors")["0.weight"]
    assert_close(torch.from_numpy(stored), eager.model[0].weight)


def test_a_saved_file_gets_code_for_this_machine_without_torch(command, lookup, monkeypatch):
    monkeypatch.delenv("BURN_DEVICE")
    monkeypatch.setitem(sys.modules, "torch", None)
    assert [x["name"] for x in command("compile lookup.wstep")["targets"]] == ["cpu"]
    program = ws.load("lookup.wstep")
    assert (program(TABLE, ROWS)["count"], program.compiler.compilations) == (2, 0)
    assert "fixed at capture" in command("compile lookup.wstep --dynamic 0:0=n", status=1)
    assert "pip install torch" in command("compile sources:training", status=1)


def test_help_and_the_commands_for_saved_programs_import_no_framework(lookup):
    np.savez("inputs.npz", TABLE, ROWS)
    script = """
import contextlib, sys
from wholestep.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "wholestep.runtime.artifact" not in sys.modules
assert main(["inspect", "lookup.wstep"]) == 0
assert main(["run", "lookup.wstep", "inputs.npz"]) == 0
assert main(["bench", "lookup.wstep", "--calls", "1"]) == 0
assert main(["explain", "lookup.wstep"]) == 0
assert not {"torch", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_exported_program_is_compiled(command):
    model, x = small_model(), torch.randn(2, 40)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    command("compile model.pt2")
    program = ws.load("model.wstep")
    assert_close((program(x * 2), program.state_dict()), (model(x * 2), model.state_dict()))


def test_a_hugging_face_folder_is_compiled_for_any_batch_and_length(command):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 20}
    config = transformers.BertConfig(
        vocab_size=9, num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained("bert")
    command("compile bert")
    program = ws.load("bert.wstep")
    for shape in [(1, 1), (3, 5)]:
        mask = torch.ones(shape, dtype=torch.int64).tril()
        inputs = {
            "input_ids": torch.randint(9, shape),
            "attention_mask": mask,
            "token_type_ids": mask * 0,
        }
        assert_close(program(**inputs).logits, model(**inputs).logits)
    report = command("compile bert.wstep --target cpu --sizes batch=40:41 --sizes length=2:9")
    assert report["ranges"] == {"batch": [40, 41], "length": [2, 9]}
    model.load_state_dict(program.state_dict())
    with pytest.raises(ws.errors.GuardError, match="the dimension 'length' is 21"):
        program(**dict.fromkeys(inputs, torch.ones(1, 21, dtype=torch.int64)))
    assert "decoder-only language model" in command("compile bert --cache 8", 1)
    assert "is for a Hugging Face model" in command("compile bert.wstep --cache 8", 1)


GENERATING = """
import runpy, sys
import wholestep as ws
generate, program = runpy.run_path(sys.argv[1])["generate"], ws.load("model.wstep", "cpu")
for prompt in (range(1, 38), [5, 3]):
    print(*generate(program, prompt, 6))
assert "torch" not in sys.modules and ws.explain(program).compilations == 0
"""


def test_a_language_model_is_saved_with_a_cache_and_generates_without_pytorch(command):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 40, "sliding_window": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.MistralConfig(
        num_hidden_layers=2, initializer_range=0.5, eos_token_id=None, **sizes, **heads
    )
    model = transformers.MistralForCausalLM(config).eval()
    model.save_pretrained("model")
    command("compile model --cache 48 --target cpu")
    example = Path(__file__).parents[3] / "examples" / "generation_without_pytorch.py"
    lines = subprocess.check_output([sys.executable, "-c", GENERATING, example], text=True)
    for prompt, line in zip((range(1, 38), [5, 3]), lines.splitlines(), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=6)
        assert [*map(int, line.split())] == expected[0, -6:].tolist()
    with pytest.raises(IndexError):
        ws.load("model.wstep", "cpu")(input_ids=np.array([[1]]), start=np.array(48))


def test_a_model_whose_logits_change_with_a_static_cache_is_refused(command):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_layers": 1, "num_heads": 2, "window_size": 6}
    config = transformers.GPTNeoConfig(
        attention_types=[[["local"], 1]], initializer_range=0.5, **sizes
    )
    transformers.GPTNeoForCausalLM(config).save_pretrained("model")
    assert "its logits are not those" in command("compile model --cache 48", 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sources:missing", "has no attribute 'missing'"),
        ("nowhere:build", "No module named 'nowhere'"),
        ("sources:lookup", "comes with no example arguments"),
        ("sources:broken", "ZeroDivisionError: division by zero\n  at "),
        ("sources:lookup --input f32[3]", "missing 1 required positional argument"),
        ("sources.py", "name a callable in it: sources.py:build"),
        ("weights.pth", "For a checkpoint, name a function"),
        ("json.py:loads", "No such file or directory"),
        ("sources:leave", "SystemExit: no data"),
        ("missing.pt2", "No such file or directory"),
        ("./missing", "there is no folder ./missing"),
        ("sources:training -o no/where.wstep", "there is no folder"),
    ],
)
def test_a_bad_source_gets_one_message(command, source, message):
    Path("weights.pth").touch()
    assert message in command(f"compile {source}", status=1)


@pytest.mark.parametrize("name", ["model.v2.py", "types.py", "NET.PY"])
def test_a_script_has_any_name_and_may_parse_its_own_arguments(command, monkeypatch, name):
    monkeypatch.setattr(sys, "argv", ["wholestep", "compile"])
    Path(name).write_text(f"import argparse\nargparse.ArgumentParser().parse_args()\n{SOURCE}")
    report = command(f"compile {name}:narrow --input f32[3,2] -o net.wstep")
    assert report["results"] == {"output": "f32[3,64]"}


def test_devices_and_cache(command, monkeypatch, tmp_path):
    assert command("devices") == {"devices": list(map(str, ws.devices())), "default": "ndarray"}
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{'0' * 64}.code").write_bytes(bytes(50))
    assert command("cache") == {
        "folder": str(tmp_path),
        "entries": 1,
        "bytes": 50,
        "limit_bytes": 0,
    }
    assert command("cache clear")["entries"] == 0
    assert (tmp_path / "sources.py").exists()


@pytest.mark.parametrize(
    ("kind", "most_bytes"), [("int8", 1.1), ("int8-dynamic", 1.1), ("int4", 0.7)]
)
def test_a_quantized_model_is_stored_at_its_width(command, kind, most_bytes):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=4, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained("llama")
    report = command(f"compile llama --quantize {kind} --input input_ids=i64[1,3] --target cpu")
    assert report["tensor_bytes"] < most_bytes * sum(x.numel() for x in model.parameters())
    ids = torch.tensor([[5, 1, 300]])
    exact = model(ids).logits
    quantize(model, kind, "llama")
    found, expected = ws.load("llama.wstep", "cpu")(input_ids=ids).logits, model(ids).logits
    assert (found - expected).norm() < 0.2 * (exact - expected).norm()


def test_a_layer_whose_weight_is_computed_is_not_quantized():
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(32, 32))
    quantize(model := torch.nn.Sequential(normed, torch.nn.Linear(32, 32)), "int8", "model")
    assert [hasattr(layer.weight, "qdata") for layer in model] == [False, True]


def test_only_a_model_with_linear_layers_is_quantized(command):
    assert "gives a function" in command("compile sources.py:training --quantize int8", status=1)
    error = command("compile sources.py:narrow --input f32[2] --quantize int4", status=1)
    assert "has no nn.Linear whose inputs are a multiple of 32" in error
