"""Arguments and results of a loaded program."""

import collections
import dataclasses
import pickle
import signal

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, small_model
from wholestep.errors import ArtifactError, DeviceError, GuardError, UnsupportedOpError
from wholestep.ir.types import DTYPES

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    note: str


def test_tensors_give_tensors_and_arrays_give_arrays(reloaded):
    model, x = small_model(), torch.randn(5, 40)
    program = reloaded(ws.trace(model, x))
    first, second = program(x), program(input=x.numpy() * 2)
    assert type(second) is np.ndarray
    assert not first.requires_grad
    assert_close([first, torch.from_numpy(second)], [model(x), model(x * 2)])


def test_results_can_be_pickled_as_a_worker_process_does(reloaded):
    x = torch.randn(3)
    result = reloaded(ws.trace(lambda x: (Pair(x + 1, x.max(0)), Summary(x * 2, "")), x))(x)
    pair, summary = pickle.loads(pickle.dumps(result))
    assert type(pair) is type(result[0])
    assert_close([pair.left, pair.right.values, summary.total], [x + 1, x.max(), x * 2])


@pytest.mark.parametrize("device", ["cpu", "xla:cpu"])
def test_a_program_is_saved_again_after_xla_has_sorted(reloaded, tmp_path, device):
    def f(x):
        return torch.linalg.eig(x).eigenvalues.abs().sort().values

    x = torch.randn(5, 5)
    ws.save(ws.trace(f, x), tmp_path / "f.wstep", targets=[])
    program = ws.load(tmp_path / "f.wstep", device)
    assert_close(program(x), f(x))
    again = reloaded(program, device)
    assert_close(again(x), f(x))
    assert ws.explain(again).compilations == 0


def test_nested_arguments_and_results_keep_their_structure(reloaded):
    def f(batch, pair, *, scale, mode="sum"):
        total = (batch["x"] + batch["more"][0]) * scale + pair.left
        return {
            "pair": Pair(total, [total.sum().item(), None, float("inf")]),
            "summary": Summary(total.sum(), mode),
            7: total.max(0),
            "shape": total.shape,
        }

    def call(function):
        torch.manual_seed(1)
        x, y, z = torch.randn(3, 4)
        return function({"more": [y], "x": x}, Pair(z, None), scale=0.5)

    examples = {"x": torch.ones(4), "more": [torch.ones(4)]}, Pair(torch.ones(4), None)
    program = reloaded(ws.trace(f, *examples, kwargs={"scale": 0.5}))
    actual, expected = call(program), call(f)
    assert_close(actual["pair"].left, expected["pair"].left)
    assert actual["pair"].right == [pytest.approx(expected["pair"].right[0]), None, float("inf")]
    assert type(actual["pair"].right[0]) is float
    summary = actual["summary"]
    assert_close([summary.total, summary["total"], summary[0]], [expected["summary"].total] * 3)
    assert (summary.note, actual["shape"], actual[7].indices) == ("sum", (4,), expected[7].indices)
    for args, kwargs, message in [
        (examples, {"scale": 2.0}, "argument scale changed from 0.5 to 2.0"),
        (examples, {"mode": "sum"}, "'mode' is unknown"),
        (examples[:1], {}, "'pair' is missing"),
        (({"x": 0}, examples[1]), {}, r"argument batch had the keys \['x', 'more'\]"),
        ((examples[0] | {"more": [torch.ones(5)]}, examples[1]), {}, r"batch.more.0 changed from"),
    ]:
        with pytest.raises(GuardError, match=message):
            program(*args, **kwargs)


VIEWS = {
    "of an argument": lambda x: (x[1:, ::2].T, x, x.diagonal()),
    "of one result": lambda x: (*(x * 2).unbind(1), (x + 1).T),
    "expanded": lambda x: (x.sum(0).expand(2, 4), x[0].expand(3, 4)),
    "of other bits": lambda x: (x.view(torch.int32), torch.complex(x, x).conj()),
}


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
@pytest.mark.parametrize("name", VIEWS)
def test_views_among_the_results_have_eagers_values(reloaded, name, layout):
    examples = {"transposed": torch.ones(4, 3).T, "sliced": torch.ones(5, 9)[2:, 1::2]}
    program = reloaded(ws.trace(VIEWS[name], examples.get(layout, torch.ones(3, 4))))
    x = torch.randn(3, 4)
    assert_close(program(x), VIEWS[name](x))


def test_a_returned_weight_is_a_copy(reloaded):
    weight = torch.arange(6.0).view(2, 3).T
    program = reloaded(ws.trace(lambda: (weight.add_(1), weight[1])))
    first, second = program(), program()
    assert_close([first, second], [(weight + n, weight[1] + n) for n in (1, 2)])


def test_a_written_argument_is_written(reloaded):
    program = reloaded(ws.trace(lambda x, y: x.add_(y).sum(), torch.ones(2, 2), torch.ones(2, 2)))
    tensor, array = torch.zeros(2, 2), np.zeros((2, 4), ">f4")
    step = np.arange(4, dtype="f").reshape(2, 2)
    assert program(tensor.T, step) == program(array[:, ::2], step) == 6
    assert tensor.tolist() == [[0, 2], [1, 3]]
    assert array.tolist() == [[0, 0, 1, 0], [2, 0, 3, 0]]
    for x, message in [(step.astype("d"), "writable array of float32"), (step.T, "overlaps y")]:
        with pytest.raises(GuardError, match=message):
            program(x, step)


def test_one_tensor_traced_twice_has_to_be_equal(reloaded):
    x = torch.ones(2)
    program = reloaded(ws.trace(lambda ids, labels: ids + labels, x, x))
    assert program(x * 2, x * 2).tolist() == [4, 4]
    with pytest.raises(GuardError, match="were one tensor at capture"):
        program(x, x * 2)


def test_a_module_among_the_arguments_becomes_part_of_the_program(reloaded):
    model, x = nn.Linear(2, 2), torch.ones(2)
    program = reloaded(ws.trace(lambda model, x: model(x), model, x))
    assert_close([program(None, x), program(x=x)], [model(x)] * 2)
    with pytest.raises(GuardError, match="was a Linear at capture"):
        program(nn.Linear(2, 2), x)


@pytest.fixture
def lookup(reloaded):
    examples = torch.ones(2, 3), torch.zeros(2, dtype=torch.int64)
    return reloaded(ws.trace(lambda table, rows: table[rows] * 2, *examples))


TABLE, ROWS = np.arange(6, dtype="f").reshape(2, 3), np.array([1, 0])


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        (np.asfortranarray(TABLE), ROWS[::-1].copy()[::-1]),
        (TABLE.astype(">f4"), ROWS.astype(">i8")),
        (TABLE.astype(">f8", order="F"), ROWS.astype("i4")),
        (TABLE.astype(ml_dtypes.bfloat16), ROWS.astype("u1")),
        (np.frombuffer(b" " + TABLE.tobytes(), "f", offset=1).reshape(2, 3), ROWS.tolist()),
        (torch.from_numpy(TABLE).T.contiguous().T, ROWS),
    ],
)
def test_arrays_as_people_save_them_give_the_right_result(lookup, table, rows):
    result = np.asarray(lookup(table, rows))
    assert (result.dtype, result.tolist()) == ("float32", [[6, 8, 10], [0, 2, 4]])


@pytest.mark.parametrize(
    ("table", "rows", "message"),
    [
        (TABLE, ROWS * 1.0, "argument rows is float64"),
        (TABLE.astype("u1"), ROWS, "argument table is uint8"),
        (TABLE.astype("d") * 1e300, ROWS, "argument table holds 1e"),
        (TABLE, np.array([2**63, 0], "u8"), "argument rows holds 9223372036854775808"),
        (TABLE.astype(object), ROWS, "argument table is an array of object"),
        (np.ma.masked_less(TABLE, 1), ROWS, "argument table is a masked array"),
        (None, ROWS, "argument table is a NoneType"),
        ([[1.0], []], ROWS, "argument table is not an array"),
        (TABLE.T, ROWS, r"shape of argument table changed from \(2, 3\) to \(3, 2\)"),
        (TABLE, ROWS[None], r"shape of argument rows changed from \(2,\) to \(1, 2\)"),
        (torch.ones(2, 3).double(), ROWS, "dtype of argument table changed"),
    ],
)
def test_other_arrays_are_refused_by_name(lookup, table, rows, message):
    with pytest.raises(GuardError, match=message):
        lookup(table, rows)


def test_an_input_that_requires_grad_is_refused(lookup):
    with pytest.raises(DeviceError, match=r"^an enabled float tensor must use an autodiff prim"):
        lookup(torch.ones(2, 3, requires_grad=True), ROWS)


def test_every_element_type_and_empty_tensors_are_stored(reloaded):
    held = [(torch.randn(3) * 9).abs().to(getattr(torch, name)) for name in DTYPES]
    held += [torch.zeros(0, 2), torch.tensor(2**40 + 1), torch.ones(1).expand(3)]
    assert_close(reloaded(ws.trace(lambda: [x.clone() for x in held]))(), held)


def test_ctrl_c_waits_for_the_end_of_the_step(reloaded):
    count = torch.zeros(())
    program = reloaded(ws.trace(lambda x: x.add_(count.add_(1)), torch.ones(())))
    arrays, x = program.variants.callers[0].environment, torch.zeros(())
    run = arrays._run
    arrays._run = lambda *given: (run(*given), signal.raise_signal(signal.SIGINT))[0]
    with pytest.raises(KeyboardInterrupt):
        program(x)
    assert x == program.state_dict()["count"] == 1


def test_what_a_file_cannot_hold_is_refused_at_saving(reloaded):
    @torch.library.custom_op("wstest::unsaved", mutates_args=())
    def unsaved(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    unsaved.register_fake(torch.empty_like)
    with pytest.raises(UnsupportedOpError, match=r"wstest.*unsaved"):
        reloaded(ws.trace(lambda x: unsaved(x), torch.ones(1)))
    with pytest.raises(ArtifactError, match="returns a Linear"):
        reloaded(ws.trace(lambda x, model: (x + 1, model), torch.ones(1), nn.Linear(1, 1)))
    with pytest.raises(ArtifactError, match=r"ws.save\(ws.trace"):
        reloaded(nn.Linear(1, 1))


class Scaler(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale


@pytest.mark.parametrize(("holder", "name"), [(Scaler, "Scaler"), (lambda x: {x}, "set")])
def test_a_computed_tensor_in_an_object_that_is_more_than_data_is_refused(reloaded, holder, name):
    with pytest.raises(ArtifactError, match=f"returns a {name},"):
        reloaded(ws.trace(lambda x: holder(x + 1), torch.ones(1)))


def test_an_argument_does_not_take_the_name_of_another(reloaded):
    program = reloaded(ws.trace(lambda arg1, factor: arg1 * factor, torch.ones(1), 2))
    assert program(torch.ones(1), 2) == 2
