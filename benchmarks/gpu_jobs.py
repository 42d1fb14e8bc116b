"""What the processes of gpu_check.py do: compare a device with eager, or time one workload."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import wholestep as ws
from agreement import SLACK, Reference, results
from gpu_workloads import build
from workloads import Workload

WHOLE = ws.Options(whole=True)
CHECKED_CALLS = 4
"""The first call launches kernel by kernel, the second is recorded, and the rest are replays."""
EAGER, COMPILE, OURS = "eager", "torch.compile", "wholestep"
_ROUNDS, _ROUND_SECONDS = 5, 0.2
_LOOSE = {"rtol": 1e-3, "atol": 1e-4}
Step = Callable[..., Tensor]


def _require_close(reference: Reference, found: Tensor, bound: float) -> str:
    distance = reference.distance(found)
    summary = f"error {distance:.1e}, of at most {bound:.1e}"
    if not distance <= bound:  # A NaN fails too.
        raise AssertionError(f"the results differ from eager's: {summary}")
    return summary


def check_workload(name: str, device: str, place: str) -> str:
    """A small one in float32, by the rule of agreement.py."""
    twin = functools.partial(build, name, True, place)
    eager = twin()
    eager.checked_calls = CHECKED_CALLS
    reference, step = Reference.of(twin, eager), ws.compile(twin().step, device, options=WHOLE)
    summary = _require_close(reference, results(step, reference.batches), reference.bound)
    report = ws.explain(step)
    if (report.captures, report.fallbacks) != (1, []):
        raise AssertionError(f"{report.captures} captures, and fallbacks {report.fallbacks}")
    return summary


def _check_attention(shapes: list[tuple[int, ...]], device: str, place: str) -> str:
    """In bfloat16. It is causal, unless there is a fourth shape, for a bias."""

    def attend(*inputs: Tensor) -> Tensor:
        inputs = tuple(x.detach().requires_grad_() for x in inputs)
        output = F.scaled_dot_product_attention(
            *inputs, is_causal=len(inputs) == 3, enable_gqa=True
        )
        grads = torch.autograd.grad(output.square().sum(), inputs)
        return torch.cat([x.flatten() for x in (output.detach(), *grads)]).double()

    inputs = [torch.randn(shape, device=place).bfloat16() for shape in shapes]
    reference = Reference([], attend(*(x.double() for x in inputs)), attend(*inputs))
    return _require_close(
        reference, ws.compile(attend, device, options=WHOLE)(*inputs), reference.bound
    )


def attention(device: str, place: str) -> str:
    """Grouped, over several tiles that are not full."""
    return _check_attention([(1, heads, 150, 32) for heads in (2, 1, 1)], device, place)


def learned_bias(device: str, place: str) -> str:
    return _check_attention([*[(2, 2, 70, 32)] * 3, (1, 2, 70, 70)], device, place)


def dropout(device: str, place: str) -> str:
    step, x = ws.compile(F.dropout, device, options=WHOLE), torch.ones(4096, device=place)
    masks = []
    for seed in 1, 1:
        torch.manual_seed(seed)
        masks.append(torch.stack([step(x) for _ in range(CHECKED_CALLS)]))
    if not torch.equal(*masks) or len(masks[0].unique(dim=0)) < CHECKED_CALLS:
        raise AssertionError("the masks have to differ between calls, and repeat under a seed")
    torch.testing.assert_close(masks[0].mean().item(), 1.0, rtol=0, atol=0.05)
    return ""


def _state(workload: Workload) -> list[object]:
    parameters = [(x.detach(), x.grad) for x in workload.model.parameters()]
    return [parameters, workload.optimizer.state_dict()["state"]]


def bad_index(device: str, place: str) -> str:
    workload = build("train_mlp", True, place)
    step, (x, y) = ws.compile(workload.step, device, options=WHOLE), workload.batch()
    for _ in range(CHECKED_CALLS):
        step(x, y)
    before = copy.deepcopy(_state(workload))
    try:
        step(x, y + 10)
    except IndexError:
        torch.testing.assert_close(_state(workload), before, rtol=0, atol=0)
        return ""
    raise AssertionError("a label out of range gave a loss")


def streams(device: str, place: str) -> str:
    """Each call is on another stream, which is still busy with the work before it."""

    def chain(x: Tensor) -> Tensor:
        for _ in range(6):
            x = (x @ x).softmax(1) + x
        return x

    step, runtime = ws.compile(chain, device, options=WHOLE), torch.get_device_module(place)
    for x in torch.randn(CHECKED_CALLS, 16, 16, device=place) / 4:
        runtime.synchronize()
        with runtime.stream(runtime.Stream()):
            delay = torch.zeros((4096, 4096) if x.is_cuda else (1, 1), device=place)
            late = x + (delay @ delay).sum()
            torch.testing.assert_close(step(late), chain(late), rtol=1e-4, atol=1e-4)
    return ""


@contextlib.contextmanager
def _no_stream_waits(device: str) -> Iterator[None]:
    """PyTorch raises where the host would wait for a whole stream. XLA's devices do wait."""
    is_watched = device in ("cuda", "rocm")
    try:
        if is_watched:
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        if is_watched:
            torch.cuda.set_sync_debug_mode("default")


def running_ahead(device: str, place: str) -> str:
    """Steps with changing rates are queued behind a busy GPU, with and without an index check."""
    for name in "train_pinn", "train_mlp":
        eager, ours = build(name, True, place), build(name, True, place)
        step, batches = (
            ws.compile(ours.step, device, options=WHOLE),
            [eager.batch() for _ in range(5)],
        )
        found = [step(*batch) for batch in batches[:2]]
        delay = torch.zeros((8192, 8192) if place == "cuda" else (1, 1), device=place)
        torch.mm(delay, delay)
        with _no_stream_waits(device):
            for batch in batches[2:]:
                ours.optimizer.param_groups[0]["lr"] *= 2
                found.append(step(*batch))
        expected = []
        for number, batch in enumerate(batches):
            eager.optimizer.param_groups[0]["lr"] *= 2 if number >= 2 else 1
            expected.append(eager.step(*batch))
        torch.testing.assert_close([found, _state(ours)], [expected, _state(eager)], **_LOOSE)
    return ""


def eager_backward(device: str, place: str) -> str:
    """Several calls are alive before any backward pass, so each replay meets other addresses."""
    workload = build("train_mlp", True, place)
    model, inputs = workload.model, [workload.batch()[0] for _ in range(CHECKED_CALLS)]

    def gradients(forward: Step) -> list[tuple[Tensor, ...]]:
        losses = [forward(x).sin().sum() for x in inputs]
        return [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]

    compiled = ws.compile(lambda x: model(x).softmax(0).log_softmax(1), device, options=WHOLE)
    expected = gradients(lambda x: model(x).softmax(0).log_softmax(1))
    torch.testing.assert_close(gradients(compiled), expected, **_LOOSE)
    return ""


def loaded(device: str, place: str) -> str:
    """A saved step trains on state that stays on the device."""
    eager = build("train_mlp", True)
    with tempfile.TemporaryDirectory() as folder:
        ws.save(ws.trace(eager.step, *eager.batch()), path := f"{folder}/step.wstep", targets=[])
        program = ws.load(path, device)
        for batch in [eager.batch() for _ in range(CHECKED_CALLS)]:
            found = program(*(x.to(place) for x in batch))
            torch.testing.assert_close(found, eager.step(*batch).to(place), **_LOOSE)
    return ""


_CHECKS = (
    attention,
    learned_bias,
    dropout,
    bad_index,
    streams,
    running_ahead,
    eager_backward,
    loaded,
)
BEHAVIOURS = {check.__name__: check for check in _CHECKS}


def check(name: str, device: str, place: str) -> str:
    """Raises if the behaviour or the workload of this name differs from eager's."""
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        if name in BEHAVIOURS:
            return BEHAVIOURS[name](device, place)
        return check_workload(name, device, place)


def _torch_compiled(step: Step, is_rehearsal: bool) -> Step:
    options = {"backend": "eager"} if is_rehearsal else {"mode": "reduce-overhead"}
    compiled = torch.compile(step, **options)

    def call(*batch: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(*batch)

    return call


class Race:
    """One workload in bfloat16. A side takes part only if its results are eager's."""

    def __init__(self, name: str, device: str, place: str) -> None:
        self._place, is_rehearsal = place, place == "cpu"
        self._twin = functools.partial(build, name, is_rehearsal, place)
        self._wrappers: dict[str, Callable[[Step], Step]] = {
            OURS: lambda step: ws.compile(step, device, options=WHOLE),
            COMPILE: lambda step: _torch_compiled(step, is_rehearsal),
        }
        eager = self._twin(bfloat16=True)
        # On one batch the loss falls quickly, so that a side without gradients stands out.
        self._batch = batch = eager.batch()
        wide = [x.float() if x.is_floating_point() else x for x in batch]
        exact = results(self._twin().step, [wide] * CHECKED_CALLS)
        batches = [batch] * CHECKED_CALLS
        self._reference = Reference(batches, exact, results(eager.step, batches))
        self.steps = {EAGER: eager.step}

    def enter(self, side: str) -> str:
        """Raises if the side does not compile, or is wrong."""
        reference, start = self._reference, time.perf_counter()
        step = self._wrappers[side](self._twin(bfloat16=True).step)
        bound = SLACK * reference.distance(reference.eager) + torch.finfo(torch.bfloat16).eps
        summary = _require_close(reference, results(step, reference.batches), bound)
        self.steps[side] = step
        return f"{summary}; ready in {time.perf_counter() - start:.0f} s"

    def _seconds(self, step: Step, calls: int) -> float:
        synchronize = torch.get_device_module(self._place).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step(*self._batch)
        synchronize()
        return (time.perf_counter() - start) / calls

    def run(self) -> dict[str, float]:
        """Seconds per call: the median over rounds in which the sides take turns."""
        times: dict[str, list[float]] = {side: [] for side in self.steps}
        calls = {x: int(_ROUND_SECONDS / self._seconds(f, 2)) + 1 for x, f in self.steps.items()}
        for _ in range(_ROUNDS):
            for side, step in self.steps.items():
                times[side].append(self._seconds(step, calls[side]))
        return {side: statistics.median(found) for side, found in times.items()}
