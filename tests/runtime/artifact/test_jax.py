"""A loaded program as StableHLO, and within the caller's JAX function."""

import jax
import jax.extend
import numpy as np
import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, batch, small_model, trainer
from wholestep.errors import DeviceError
from wholestep.runtime.artifact import file


def run_stablehlo(module, *arrays):
    """With nothing of ours: XLA's client is given the module."""
    client = jax.extend.backend.get_backend("cpu")
    with jax.enable_x64(True):
        compiled = client.compile_and_load(module, client.devices()[:1])
        results = compiled.execute([jax.device_put(np.asarray(x)) for x in arrays])
    return [torch.from_numpy(np.array(x)) for x in results]


def test_stablehlo_runs_by_itself(reloaded, tmp_path):
    model, x = small_model(), torch.randn(2, 40)
    program = reloaded(ws.trace(model, x))
    assert program.stablehlo().startswith("// parameters: input\n// results: output 0\n")
    assert_close(run_stablehlo(program.stablehlo(), x), [model(x)])
    ws.save(program, tmp_path / "portable.wstep", targets=["stablehlo"])
    stored = file.read(str(tmp_path / "portable.wstep"))
    weights = [stored.tensors[entry.name] for entry in stored.traced.graph.inputs[1:]]
    assert_close(run_stablehlo(stored.code[0].data, x, *weights), [model(x)])


def test_stablehlo_of_a_step_takes_and_gives_its_state(reloaded):
    twin, (x, y) = trainer(lambda p: torch.optim.SGD(p, lr=0.5)), batch()
    text = reloaded(ws.trace(twin.step, x, y)).stablehlo()
    parameters, results = (line.partition(": ")[2].split(", ") for line in text.split("\n")[:2])
    given = {"x": x, "y": y, "group0.lr": np.float64(0.5), **twin.model.state_dict()}
    found = dict(zip(results, run_stablehlo(text, *map(given.get, parameters)), strict=True))
    expected = {"output 0": twin.step(x, y), "status": torch.tensor(-1, dtype=torch.int32)}
    assert_close(found, expected | {f"new {x}": y for x, y in twin.model.state_dict().items()})


def test_under_jit_values_of_64_bits_within_stay_wide(reloaded):
    model = small_model()

    def f(x):
        return {"y": model(x), "tiny": ((x.double() + 1e-10) - x.double()).float() * 1e10}

    x = torch.randn(2, 40)
    program = reloaded(ws.trace(f, x))
    result = jax.jit(lambda x: program(x * 2))(x.numpy())
    assert_close({key: torch.from_numpy(np.array(y)) for key, y in result.items()}, f(x * 2))
    assert not jax.config.jax_enable_x64


def test_under_jit_an_argument_of_64_bits_needs_them_enabled(reloaded):
    table, ids = nn.Embedding(4, 2), torch.tensor([3, 0])
    jitted = jax.jit(reloaded(ws.trace(table, ids)))
    with pytest.raises(DeviceError, match="argument input is int64, which this JAX would narrow"):
        jitted(ids.numpy())
    with jax.enable_x64(True):
        assert_close(torch.from_numpy(np.array(jitted(ids.numpy()))), table(ids))
        with pytest.raises(Exception, match="out of range"):
            jitted(ids.numpy() + 1).block_until_ready()
    jax.effects_barrier()


def test_under_jit_a_program_with_effects_is_refused(reloaded):
    with pytest.raises(DeviceError, match="would happen only once"):
        jax.jit(reloaded(ws.trace(nn.Dropout(), torch.ones(2))))(np.ones(2, "f"))
