"""Recording, tuning and faults, on an interpreter that acts as a GPU does in those respects."""

import functools
import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import assert_same_story

import wholestep as ws
from support import assert_close, batch, state_of, trainer
from triton_support import DEVICE, check, program_of
from wholestep.runtime.backends.triton import backend, library
from wholestep.runtime.backends.triton.interpreter import Interpreter


class Recording(Interpreter):
    """Like a CUDA graph, a recording runs nothing and keeps the addresses that it was given."""

    can_record = True

    def __init__(self):
        super().__init__()
        self.tape, self.counts = None, SimpleNamespace(issued=0, recorded=0, replayed=0, timed=0)
        self.fail_at = self.prefers = None

    def issue(self, action, *arguments):
        self.counts.issued += 1
        if self.counts.issued == self.fail_at:
            raise RuntimeError("the launch failed")
        if self.tape is None:
            action(*arguments)
        else:
            self.tape.append((action, arguments))

    def launch(self, kernel, programs, addresses, spans):
        self.issue(super().launch, kernel, programs, addresses, spans)

    def taped(self, action):
        self.tape = tape = []
        try:
            action()
        finally:
            self.tape = None
        return tape

    def record(self, action):
        tape = self.taped(action)
        self.counts.recorded += 1

        def replay():
            self.counts.replayed += 1
            for launch, arguments in tape:
                launch(*arguments)

        return replay

    def time(self, action):
        self.counts.timed += 1
        action()
        uses_library = any(launch is self.library_call for launch, _ in self.taped(action))
        return 1.0 if uses_library == (self.prefers == "library") else 2.0


@pytest.fixture
def machine(monkeypatch):
    """The device `triton:interpret` runs on it."""
    machine = Recording()
    machine.library_call = run = library.Library.run
    monkeypatch.setattr(library.Library, "run", lambda *arguments: machine.issue(run, *arguments))
    monkeypatch.setattr(backend, "create", lambda _: backend.TritonBackend(machine.target, machine))
    return machine


def test_a_step_is_recorded_once_and_replayed_whole(machine):
    def story(wrap):
        twin = trainer()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(twin.optimizer, 0.01, total_steps=6)
        step, losses = wrap(twin.step), []
        for _ in range(5):
            losses.append(step(*batch()))
            yield losses, twin.model, twin.optimizer
            scheduler.step()

    (step,) = assert_same_story(story, DEVICE, captures=1)
    assert (machine.counts.recorded, machine.counts.replayed) == (1, 4)
    # The one kernel that checks the labels goes before the recording.
    assert machine.counts.issued == 2 * (ws.explain(step).launches - 1) + 5


def test_state_that_has_moved_is_recorded_again(machine):
    def story(wrap):
        twin = trainer()
        step = wrap(twin.step)
        for index in range(6):
            if index == 3:
                twin.model[0].weight.data = twin.model[0].weight.data * 2
            yield step(*batch()), twin.model

    assert_same_story(story, DEVICE, captures=1)
    assert machine.counts.recorded == 2


def chain(x, weight):
    for _ in range(5):
        x = (x @ weight).tanh()
    return x


def test_each_replay_draws_its_own_random_numbers(machine):
    f, x = ws.compile(lambda x: F.dropout(chain(x, x)), DEVICE), torch.ones(16, 16)

    def masks():
        torch.manual_seed(1)
        return torch.stack([f(x) for _ in range(3)])

    first = masks()
    assert len(first.unique(dim=0)) == 3 and torch.equal(first, masks())
    assert machine.counts.replayed == 5


def test_a_replay_with_a_bad_index_changes_nothing(machine):
    twin = trainer()
    # The labels come from a product, so that only the device can check them.
    step = ws.compile(lambda x, y: twin.step(x, (y @ torch.ones(2, 2))[:, 0].long()), DEVICE)
    x, good = batch()[0], torch.ones(8, 2)
    for _ in range(3):
        step(x, good)
    before = state_of(twin)
    with pytest.raises(IndexError):
        step(x, good * 2)
    assert_close(state_of(twin), before, rtol=0, atol=0)
    assert machine.counts.replayed == 2 * 3  # The outcome is sent between two recordings.


seen_by_custom_op = []


@torch.library.custom_op("triton_tests::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    seen_by_custom_op.append(x.clone())
    return x.clone()


note.register_fake(torch.empty_like)


def test_a_bad_index_stops_the_call_before_a_custom_op(machine):
    table, total = torch.randn(4, 3), torch.zeros(3)
    step = ws.compile(lambda rows: total.add_(note(table[rows]).sum(0)), DEVICE)
    with pytest.raises(IndexError, match="but got 4"):
        step(torch.tensor([0, 4]))
    assert not seen_by_custom_op and not total.any()
    assert_close(step(torch.tensor([0, 3])), table[[0, 3]].sum(0))


def test_a_checked_write_to_a_cache_moves_only_its_row():
    cache = torch.zeros(4096, 64)

    def step(row, x):
        cache.index_copy_(0, row, x)

    calls = program_of(step, torch.tensor([5]), torch.ones(1, 64)).calls({})
    assert sum(call.work.bytes_moved for call in calls) < cache.nbytes / 100


def test_a_bad_index_stops_a_loop_and_a_convolution_from_writing_state(machine):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gru = nn.Conv1d(1, 3, 1), nn.GRU(3, 3, batch_first=True)

        def forward(self, x):
            return self.gru(self.conv(x[:, None]).mT)[0][:, -1]

    twin = trainer(functools.partial(torch.optim.SGD, lr=0.1), Layers)
    step, (x, y) = ws.compile(twin.step, DEVICE), batch(2)
    step(x, y)
    before = state_of(twin)
    with pytest.raises(IndexError):
        step(-x, y + 3)
    assert_close(state_of(twin), before, rtol=0, atol=0)
    assert "loop over" in ws.explain(step).code


def test_a_call_that_waits_for_the_host_lies_between_two_recordings(machine):
    def f(x):
        return chain(chain(x, x).sort().values, x)

    compiled = ws.compile(f, DEVICE)
    for x in torch.randn(3, 16, 16) / 4:
        assert_close(compiled(x), f(x))
    assert (machine.counts.recorded, machine.counts.replayed) == (2, 4)


def test_a_step_that_cannot_be_recorded_warns_and_still_runs(machine):
    f, x = ws.compile(chain, DEVICE), torch.randn(16, 16) / 4
    f(x, x)
    machine.fail_at = machine.counts.issued + 2
    with pytest.warns(ws.errors.WholestepWarning, match="could not be recorded"):
        assert_close(f(x, x), chain(x, x))
    assert_close(f(-x, x), chain(-x, x))


def test_a_thread_records_only_what_it_has_run(machine):
    f, x = ws.compile(chain, DEVICE), torch.ones(16, 16)
    thread = threading.Thread(target=f, args=(x, x))
    thread.start()
    thread.join()
    for recorded in 0, 1:
        f(x, x)
        assert machine.counts.recorded == recorded


def test_a_branch_first_compiled_in_inference_mode_also_runs_outside(machine):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: chain(x, x), torch.sin, (x,))

    compiled, x = ws.compile(f, DEVICE), torch.rand(16, 16)
    for mode in torch.inference_mode, torch.no_grad:
        with mode():
            assert_close(compiled(x), chain(x, x))


def test_a_dropped_program_frees_its_memory_without_the_collector(machine):
    f, x = ws.compile(chain, DEVICE), torch.ones(16, 16)
    for _ in range(3):
        f(x, x)
    scratch = weakref.ref(machine.shared_scratch(1))
    assert scratch() is not None
    gc.disable()
    try:
        del f
        assert scratch() is None
    finally:
        gc.enable()


def test_a_fault_before_any_write_can_be_retried(machine):
    twin = trainer()
    step, before = ws.compile(twin.step, DEVICE), state_of(twin)
    machine.fail_at = 1
    with pytest.raises(RuntimeError, match="the launch failed"):
        step(*batch())
    assert_close(state_of(twin), before, rtol=0, atol=0)
    step(*batch())


def test_a_fault_after_a_write_loses_the_state_for_good(machine):
    step = ws.compile(ws.trace(trainer().step, *batch()), DEVICE)
    machine.fail_at = ws.explain(step).launches
    for _ in range(2):
        with pytest.raises(ws.errors.StateLostError, match="state is lost"):
            step(*batch())


@pytest.fixture
def timed(machine, monkeypatch):
    monkeypatch.setattr("wholestep.lowering.triton.products.MIN_TIMED_FLOPS", 0)
    machine.identity = "a test"
    return machine


LAYERS = {
    "plain": lambda x, w, b: x @ w.t(),
    "bias": F.linear,
    "epilogue": lambda x, w, b: (F.linear(x, w, b).relu(), x),
    "batched": lambda x, w, b: x.view(2, 10, 24) @ w.view(2, 24, 9) + b[:9],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("faster", ["library", "kernel"])
def test_the_faster_form_of_a_product_is_taken(timed, faster, name, dtype):
    timed.prefers = faster
    arguments = (torch.randint(-2, 3, shape).to(dtype) for shape in ((20, 24), (18, 24), (18,)))
    code = check(LAYERS[name], *arguments).code
    assert ("library call 'product'" in code) == (faster == "library") != ("tl.dot" in code)


def test_timings_are_kept_on_disk(timed, monkeypatch, tmp_path):
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "10")
    timed.prefers, x = "library", torch.randn(16, 16)
    for identity, count in ("one GPU", 2), ("one GPU", 2), ("another", 4):
        timed.identity = identity
        assert "library call" in check(torch.mm, x, x).code
        assert timed.counts.timed == count


@pytest.mark.parametrize(("tune", "forms"), [(False, 0), (True, 3)])
def test_a_small_product_is_timed_only_when_asked(machine, tune, forms):
    machine.identity, x = "a test", torch.randn(40, 40)
    assert_close(ws.compile(torch.mm, DEVICE, options=ws.Options(tune=tune))(x, x), x @ x)
    assert machine.counts.timed == forms


def test_tuning_leaves_the_users_state_alone(timed):
    def story(wrap):
        twin = trainer()
        yield wrap(twin.step)(*batch()), twin.model, twin.optimizer

    timed.prefers = "library"
    assert_same_story(story, DEVICE)
    assert timed.counts.timed > 0
