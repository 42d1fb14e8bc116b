"""Files that release 0.1.0 wrote load, compute what eager does, and refuse what they refused.

tests/runtime/artifact/test_version_1.py has a whole training step and every op. The files here
cover the rest of docs/file_format.md.
"""

import json
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from compatibility import programs
from compatibility.container import read_manifest, read_sections, write_sections
from compatibility.programs import FIXTURES, Pair, Summary, wave

import wholestep as ws
from support import assert_close
from wholestep import errors

ALL_FILES = [
    *sorted(FIXTURES.glob("*.wstep")),
    *(FIXTURES.parents[1] / "runtime/artifact" / f"version_1{x}.wstep" for x in ("", "_ops")),
]


def load(name, device="ndarray"):
    return ws.load(FIXTURES / f"{name}.wstep", device)


def refused(text):
    return pytest.raises(errors.GuardError, match=re.escape(text))


def tree_arguments(**replaced):
    """Other tensors than were traced, and None for the module that the file has absorbed."""
    args, kwargs = programs.tree_arguments(phase=10)
    given = dict(zip(("x", "nested", "plain", "spelled"), args, strict=False), model=None)
    given |= kwargs | replaced
    return list(given.values())[: len(args)], dict(list(given.items())[len(args) :])


def test_every_kind_of_argument_and_result(lowered_device):
    args, kwargs = programs.tree_arguments(phase=10)
    expected = programs.trees(*args, **kwargs)
    args, kwargs = tree_arguments()
    actual = load("trees", lowered_device)(*args, **kwargs)

    assert (type(actual), list(actual)) == (dict, list(expected))
    assert_close(actual["containers"], expected["containers"])
    single, pair = actual["containers"]
    assert (type(actual["containers"]), type(single)) == (list, tuple)
    assert (type(pair).__name__, pair._fields) == ("Pair", ("left", "right"))
    assert pair.right._fields == ("values", "indices")
    assert actual["numbers"] == pytest.approx(expected["numbers"], rel=1e-5)
    assert list(map(type, actual["numbers"])) == [float, int, bool]
    assert repr(actual["constants"]) == repr([*programs.PLAIN_VALUES, (3,), "torch.float32"])
    record = actual[1, "key"]
    assert (list(record), record.note) == (["total", "note"], "returned")
    assert_close([record.total, record["total"], record[0]], [expected[1, "key"].total] * 3)


def test_arrays_and_keywords_may_be_given_and_constants_left_out():
    (x, nested, *_), kwargs = tree_arguments()
    args, _ = programs.tree_arguments(phase=10)
    nested[1, "key"] = vars(nested[1, "key"])
    actual = load("trees")(shift=kwargs["shift"].numpy(), nested=nested, x=x.numpy())
    assert_close(actual["containers"], programs.trees(*args, **kwargs)["containers"])


def nested_with(key, value):
    return {"nested": programs.tree_arguments()[0][1] | {key: value}}


def spelled_with(position, value):
    spelled = list(programs.tree_arguments()[0][3])
    spelled[position] = value
    return {"spelled": spelled}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 3.0}, "argument scale changed from 2.0 to 3.0"),
        ({"scale": 2}, "argument scale changed from 2.0 to 2"),
        ({"offset": 1}, "'offset' is unknown"),
        ({"x": wave(4)}, "the shape of argument x changed from (3,) to (4,)"),
        ({"x": wave(3).double()}, "dtype of argument x changed"),
        ({"model": programs.linear()}, "argument arg4 was a Linear at capture"),
        ({"plain": (*programs.PLAIN_VALUES[:-1], "other")}, "arg2.6 changed from 'text' to 'oth"),
        (spelled_with(0, torch.float32), "changed from torch.float64 to torch.float32"),
        (spelled_with(1, programs.Mode.MEAN), "changed from <Mode.SUM: 1> to <Mode.MEAN: 2>"),
        (spelled_with(2, {1, 3}), "changed from {1, 2} to {1, 3}"),
        (spelled_with(3, np.ones(3, "int64")), "changed from the int64 array of shape (3,)"),
        (nested_with("more", 1), "argument nested had the keys ['rows', 7, (1, 'key')]"),
        (nested_with("rows", [wave(3)]), "argument nested.rows had 2 items"),
        (nested_with(7, Pair(wave(3), 1)), "argument nested.7.right changed from None to 1"),
        (nested_with((1, "key"), Summary(wave(3), "")), "note changed from 'given' to ''"),
    ],
)
def test_an_argument_that_differs_from_the_traced_one_is_refused(change, message):
    args, kwargs = tree_arguments(**change)
    with refused(message):
        load("trees")(*args, **kwargs)


def test_a_keyword_only_tensor_has_to_be_given_by_name():
    program, (args, kwargs) = load("trees"), tree_arguments()
    with refused("it takes 5 by position, and got 6"):
        program(*args, kwargs["shift"])
    with refused("'shift' is missing"):
        program(*args)


def written_arguments(index=(3, 1), divisor=2):
    indices = torch.tensor(index), torch.tensor(index)
    return [wave(4, phase=1), torch.tensor([5, 6, 7]), *indices, torch.tensor(divisor)]


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_written_arguments_are_written(convert, lowered_device):
    ours, theirs = written_arguments(), written_arguments()
    result = load("written_arguments", lowered_device)(*map(convert, ours))
    assert_close(result, convert(programs.written_arguments(*theirs)))
    assert_close(ours, theirs)


def test_arguments_that_were_one_tensor_have_to_be_equal():
    arguments = written_arguments()
    arguments[3] = torch.tensor([1, 3])
    with refused("arguments index and arg3 were one tensor at capture"):
        load("written_arguments")(*arguments)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"index": (0, 4)}, errors.IndexOutOfRangeError, "expected -4 to 3"),
        ({"divisor": 0}, errors.CheckFailedError, "an integer is divided by zero"),
    ],
)
def test_a_failed_check_names_its_line_and_writes_nothing(bad, error, message, lowered_device):
    arguments = written_arguments(**bad)
    with pytest.raises(error, match=message) as raised:
        load("written_arguments", lowered_device)(*arguments)
    assert raised.value.source.file == "programs.py"
    assert_close(arguments, written_arguments(**bad))


def test_only_an_argument_that_required_grad_at_capture_may_require_it():
    program, x, weight = load("input_gradient"), wave(3).requires_grad_(), wave(3, phase=1)
    assert_close(program(x, weight), programs.input_gradient(x, weight))
    with pytest.raises(errors.DeviceError, match=r"^an enabled float tensor must use an autodiff"):
        program(x, weight.requires_grad_())


def test_each_size_takes_its_case_and_all_cases_share_their_state(lowered_device):
    program, model = load("named_dimensions", lowered_device), programs.Sequences()
    for batch, length in [(2, 4), (3, 1), (1, 6), (1, 1), (3, 1)]:
        x, ours, theirs = wave(batch, length, 2), torch.arange(batch), torch.arange(batch)
        assert_close(program(x, ours), model(x, theirs))
        assert_close(ours, theirs)
    assert_close(program.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("shape", "count", "message"),
    [
        ((2, 7, 2), 2, "'length' is 7, but capture assumed length <= 6 at programs.py:"),
        ((2, 4, 2), 3, "'batch' is 2 in"),
        ((2, 4, 3), 2, "argument x changed from (batch, length, 2) to (2, 4, 3)"),
    ],
)
def test_sizes_that_no_case_serves_are_refused(shape, count, message):
    with refused(message):
        load("named_dimensions")(wave(*shape), torch.arange(count))


def assert_trains_alike(program, model, step, steps):
    for phase in range(steps):
        x = wave(4, 3, phase=phase)
        assert program(x) == pytest.approx(step(x), rel=1e-4)
    assert_close(program.state_dict(), model.state_dict())


def test_hyperparameters_are_read_from_their_groups_on_each_call(lowered_device):
    program, (model, optimizer, step) = load("adam", lowered_device), programs.adam_training()
    assert [x["params"] for x in program.param_groups] == [["first.weight"], ["second.bias"]]
    assert_trains_alike(program, model, step, steps=2)
    for groups in (program.param_groups, optimizer.param_groups):
        groups[0]["betas"], groups[1]["lr"] = (0.5, 0.9), 0.3
    assert_trains_alike(program, model, step, steps=2)


def test_tied_and_permuted_weights_come_back_under_the_models_keys():
    weights, expected = load("adam").state_dict(), programs.adam_training()[0].state_dict()
    assert list(weights) == list(expected)
    assert weights["first.weight"] is weights["second.weight"]
    assert_close(weights, expected)


def test_a_condition_on_a_hyperparameter_is_checked_on_each_call():
    program, (model, _, step) = load("adam"), programs.adam_training()
    assert_trains_alike(program, model, step, steps=1)
    program.param_groups[1]["weight_decay"] = 0.1
    with refused("now takes another branch (decided under programs.py:"):
        program(wave(4, 3))
    program.param_groups[1]["weight_decay"] = 0
    assert_trains_alike(program, model, step, steps=1)


def test_a_condition_on_state_is_checked_on_each_call(lowered_device):
    program, (model, _, step) = load("warm_up", lowered_device), programs.warm_up_training()
    assert_trains_alike(program, model, step, steps=2)
    with refused("now takes another branch (decided under programs.py:"):
        program(wave(4, 3))
    assert_close(program.state_dict(), model.state_dict())


# What `torch.rand(2)` gave in the first four calls, in the release that wrote the file.
DRAWS = [
    [0.48060077, 0.8280033],
    [0.0129689, 0.38196868],
    [0.08719182, 0.40654498],
    [0.7253099, 0.06979048],
]


def test_draws_go_on_from_the_stored_random_state_across_a_save(tmp_path, lowered_device):
    program, x = load("random_state", lowered_device), torch.ones(8)
    results = [program(x)]
    ws.save(program, tmp_path / "later.wstep", ["ndarray"])
    program = ws.load(tmp_path / "later.wstep", lowered_device)
    results += [program(x) for _ in range(3)]
    assert_close(torch.stack([uniform for uniform, _ in results]), torch.tensor(DRAWS))
    compiled = ws.compile(programs.draws, "ndarray")
    programs.seed_generator()
    assert_close(results, [compiled(x) for _ in results])


def test_weights_of_every_element_type():
    program, model = load("element_types"), programs.ElementTypes()
    assert_close(program(), model())
    assert_close(program.state_dict(), model.state_dict())


def assert_is_the_linear_layer(program):
    x = wave(4, 3, phase=1)
    assert_close(program(x), programs.linear()(x))


@pytest.mark.parametrize("device", ["cpu", "xla:cpu"])
def test_stale_code_is_not_run_and_saving_replaces_it(device, tmp_path, recwarn):
    with pytest.warns(errors.WholestepWarning, match=f"rebuilt from its IR.* wholestep {'0' * 16}"):
        program = load("stale_code", device)
    assert_is_the_linear_layer(program)
    assert ws.explain(program).compilations == 1

    ws.save(program, path := tmp_path / "fresh.wstep")
    stale = {x["target"]: "0" * 16 in x["version"] for x in read_manifest(path)["code"]}
    assert stale == {"cpu": True, "xla:cpu": True, "stablehlo": False, device: False}
    fresh = ws.load(path, device)
    assert_is_the_linear_layer(fresh)
    assert ws.explain(fresh).compilations == 0
    assert errors.WholestepWarning not in [x.category for x in recwarn]


def test_stale_code_gives_no_warning_if_no_stored_code_is_wanted(recwarn):
    assert_is_the_linear_layer(ws.load(FIXTURES / "stale_code.wstep", "cpu", native=False))
    assert errors.WholestepWarning not in [x.category for x in recwarn]


def test_unknown_sections_and_keys_are_ignored(tmp_path):
    sections = read_sections(FIXTURES / "stale_code.wstep")
    manifest, end = json.loads(sections["program"]), sections.pop("end")
    manifest["a later key"] = manifest["cases"][0]["a later key"] = [1, {}]
    sections |= {"program": json.dumps(manifest).encode(), "a later section": b"data", "end": end}
    write_sections(tmp_path / "later.wstep", sections)
    assert_is_the_linear_layer(ws.load(tmp_path / "later.wstep", "ndarray"))


@pytest.mark.parametrize("path", ALL_FILES, ids=lambda path: path.stem)
def test_loading_and_saving_again_gives_the_same_file(path, tmp_path):
    ws.save(ws.load(path, "ndarray"), saved := tmp_path / path.name)
    before, after = read_sections(path), read_sections(saved)
    for sections in (before, after):
        sections["program"] = json.loads(sections["program"]) | {"written_by": None}
    assert after["program"] == before["program"]
    assert list(after) == list(before)
    assert_close(weights_in(after), weights_in(before), rtol=0, atol=0)
    assert after | {"weights": None} == before | {"weights": None}


def weights_in(sections):
    return safetensors.torch.load(sections["weights"])
