"""Runs one OpInfo entry compiled and eagerly, and says how the two compare."""

import copy
import re
import traceback
import warnings
from typing import NamedTuple

import opinfo_entries
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import wholestep as ws

MODES = ("forward", "gradients", "inplace", "out", "errors")
STATUSES = ("pass", "excluded", "refused", "crash", "WRONG")
"""From best to worst. An entry has the status of its worst sample."""
ROUNDING_FACTOR = 4
"""Outside the tolerance, a result may be this many times as far from float64's as eager's is."""
_WHOLE = ws.Options(whole=True)
_CLEAR_ERRORS = (ws.errors.UnsupportedOpError, ws.errors.CaptureError)
_FIXED_SHAPES = "a graph's shapes are fixed"
"""Marks the error of a call whose data would need another shape, which counts as a refusal."""


class Verdict(NamedTuple):
    status: str
    detail: str = ""
    samples: int = 0
    fallbacks: tuple = ()
    through_xla: bool = False


class Case:
    """One sample, as a function of its tensors alone."""

    def __init__(self, entry, sample, mode):
        self.entry, self.sample, self.mode = entry, sample, mode
        self.leaves, self.structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        given = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.tensors = [x.detach() for x in given]
        self.differentiated = [x.requires_grad for x in given]

    def arguments(self, tensors):
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = tree_unflatten(leaves, self.structure)
        return (first, *args), kwargs

    def copies(self):
        return [_copy(x) for x in self.tensors]

    def run_eagerly(self):
        """Records eager's result, after appending any cotangents or `out=` tensors to `tensors`."""
        if self.mode == "gradients":
            self.tensors += [torch.randn_like(y) for y in self._differentiable(self.copies())[1]]
        elif self.mode == "out":
            args, kwargs = self.arguments(self.copies())
            result = self.entry.op(*args, **kwargs)
            self.single_out = isinstance(result, torch.Tensor)
            self.tensors += [torch.zeros_like(y) for y in tree_leaves(result)]
        self.after, state = self.copies(), torch.get_rng_state()
        self.expected = self(self.after)
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def _differentiable(self, tensors):
        pairs = zip(tensors, self.differentiated, strict=False)
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in pairs]
        args, kwargs = self.arguments(inputs)
        result = self.sample.output_process_fn_grad(self.entry.op(*args, **kwargs))
        outputs = [y for y in tree_leaves(result) if getattr(y, "requires_grad", False)]
        return [x for x in inputs if x.requires_grad], outputs

    def __call__(self, tensors):
        extra = tensors[len(self.differentiated) :]
        if self.mode == "gradients":
            inputs, outputs = self._differentiable(tensors)
            if not outputs:
                raise RuntimeError("no result requires grad")
            return torch.autograd.grad(outputs, inputs, extra, allow_unused=True)
        args, kwargs = self.arguments(tensors)
        if self.mode == "out":
            kwargs = {**kwargs, "out": extra[0] if self.single_out else tuple(extra)}
        op = self.entry.inplace_variant if self.mode == "inplace" else self.entry.op
        return op(*args, **kwargs)

    def _comparable(self, result, after, tensors):
        invariant = opinfo_entries.INVARIANTS.get(self.entry.name)
        if invariant and self.mode != "gradients":
            args, kwargs = self.arguments(tensors)
            return tree_leaves(invariant(result, *args, **kwargs))
        return tree_leaves((result, after))

    def _in_float64(self):
        tensors = tree_map_only(torch.Tensor, _widened, self.tensors)
        after = [_copy(x) for x in tensors]
        return self._comparable(self(after), after, tensors)

    def difference(self, result, after):
        """How the result and the arguments after the call differ from eager's, or None."""
        actual = self._comparable(result, after, self.tensors)
        expected = self._comparable(self.expected, self.after, self.tensors)
        if len(actual) != len(expected):
            return f"{len(actual)} results for {len(expected)}"
        only_types = self.is_random or self.entry.name in opinfo_entries.EXCLUDED
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if _type_of(ours) != _type_of(theirs):
                return f"result {position} is {_type_of(ours)}, not {_type_of(theirs)}"
            if only_types or theirs is None:
                continue
            dtype = torch.as_tensor(theirs).dtype
            rtol, atol = opinfo_entries.tolerance(self.entry, dtype)
            try:
                torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                if not self._as_accurate(position, ours, theirs, rtol, atol):
                    return f"result {position}: {' '.join(str(error).split()[4:])}"
        return None

    def _as_accurate(self, position, ours, theirs, rtol, atol):
        if not isinstance(theirs, torch.Tensor) or _widened(theirs).dtype == theirs.dtype:
            return False
        try:
            exact = self._in_float64()[position]
        except RuntimeError:
            return False
        eager_error = (theirs - exact).abs().nan_to_num(0, 0, 0).max().item()
        atol = max(atol, ROUNDING_FACTOR * eager_error)
        near = torch.isclose(_widened(ours), _widened(exact), rtol, atol, equal_nan=True)
        return bool((near | torch.isclose(ours, theirs, rtol, atol, equal_nan=True)).all())

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        args, kwargs = self.arguments([brief(x) for x in self.tensors])
        return f"{args} {kwargs or ''}".replace("'", "")[:200]


def _copy(x):
    """A copy with the same strides and offset, in a copy of the whole storage."""
    return copy.deepcopy(x) if x.layout == torch.strided else x.clone()


def _widened(x):
    if x.is_complex():
        return x.to(torch.complex128)
    return x.double() if x.is_floating_point() else x


def _type_of(x):
    return (x.dtype, tuple(x.shape), x.layout) if isinstance(x, torch.Tensor) else type(x)


def applies(entry, dtype, mode):
    if mode == "gradients":
        return entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    if mode == "errors":
        return entry.error_inputs_func is not None
    has_form = {"inplace": entry.inplace_variant is not None, "out": entry.supports_out}
    return entry.supports_dtype(dtype, "cpu") and has_form.get(mode, True)


def judge(entry, device, dtype=torch.float32, mode="forward", samples=4, seed=0, verbose=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if mode == "errors":
            return _judge_errors(entry, device)
        cases = _cases(entry, dtype, mode, samples, seed)
        if not cases:
            return Verdict("excluded", "eager PyTorch runs none of its samples on a CPU")
        verdict = _run(cases, device, verbose)
    if verdict.status in ("pass", "refused"):
        if entry.name in opinfo_entries.EXCLUDED:
            return verdict._replace(status="excluded", detail=opinfo_entries.EXCLUDED[entry.name])
        if all(case.is_random for case in cases):
            refusal = f"random; refused: {verdict.detail}"
            reason = opinfo_entries.RANDOM if verdict.status == "pass" else refusal
            return verdict._replace(status="excluded", detail=reason)
    return verdict


def _cases(entry, dtype, mode, count, seed):
    """Up to `count` samples that eager runs. Random ones are used only if others are too few."""
    certain, drawn = [], []
    for sample in opinfo_entries.shuffled_samples(entry, dtype, mode == "gradients", seed):
        case = Case(entry, sample, mode)
        try:
            case.run_eagerly()
        except Exception:
            continue  # Not every sample suits every form: an in-place op cannot broadcast.
        (drawn if case.is_random else certain).append(case)
        if len(certain) == count:
            break
    return (certain + drawn)[:count]


def _run(cases, device, verbose):
    """Judges all cases in one graph, since compiling takes most of the time."""
    current = [cases[0]]

    def run_all(groups):
        results = []
        for current[0], tensors in zip(cases, groups, strict=True):
            results.append(current[0](tensors))
        return results

    compiled, groups = (
        ws.compile(run_all, device, options=_WHOLE),
        [case.copies() for case in cases],
    )
    try:
        results = compiled(groups)
    except Exception as error:
        if isinstance(error, _CLEAR_ERRORS) or _FIXED_SHAPES in str(error):
            verdict = Verdict("refused", _first_sentence(error), len(cases))
            if len(cases) == 1:
                return verdict
            # A refusal must not hide another sample's wrong value.
            alone = [_run([case], device, verbose) for case in cases]
            return max([verdict, *alone], key=lambda x: STATUSES.index(x.status))
        if verbose:
            traceback.print_exc(limit=-8)
        where = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{where.filename.rsplit('/', 1)[-1]}:{where.lineno}"
        text = f"{type(error).__name__}: {str(error)[:200]!r} at {place}, near {current[0]}"
        return Verdict("crash", text, len(cases))
    report = ws.explain(compiled)
    on_xla = any(x.remark.startswith("XLA runs") for x in report.profiles)
    route = tuple(report.fallbacks), device == "cpu" and on_xla
    for case, result, after in zip(cases, results, groups, strict=True):
        if (difference := case.difference(result, after)) is not None:
            if verbose:
                print(case.sample, "\ncompiled:", result, "\neager:", case.expected)
            return Verdict("WRONG", f"{case} {difference}", len(cases), *route)
    return Verdict("pass", "", len(cases), *route)


def _judge_errors(entry, device):
    """Arguments that eager rejects must not give a result."""
    count, accepted = 0, []
    for bad in entry.error_inputs("cpu"):
        case = Case(entry, bad.sample_input, "errors")
        try:
            case(copy.deepcopy(case.tensors))
        except Exception as error:
            count += 1
            try:
                ws.compile(case.__call__, device, options=_WHOLE)(copy.deepcopy(case.tensors))
            except Exception:
                continue
            accepted.append(f"{case} ({str(error)[:80]})")
    if accepted:
        return Verdict("WRONG", f"accepts {len(accepted)}: {'; '.join(accepted[:3])}", count)
    return Verdict("pass", "", count) if count else Verdict("excluded", "eager rejects none")


def _first_sentence(error):
    return re.split(r"\.\s|\n", str(error))[0][:200]
