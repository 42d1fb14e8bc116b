"""Each op on padded operands. Whatever combines the elements of an axis masks its padding first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...ir import ops, traits
from ...ir.ops.attention import all_operand_names
from ...ir.ops.contraction import free_axes
from ...ir.ops.strided import Geometry
from ...ir.ops.window import Window
from ...ir.registry import OPS
from ...ir.sizes import Size, example_of, is_symbolic, names_in
from ...ir.sizes.arithmetic import compute
from ...ir.types import FLOAT32, Shape, extremes, is_float, strides_of
from ...ir.value import Value, apply
from . import views
from .arrays import Arrays, Padded, fitted, neutral, plain
from .ops import UnservedError


class Site(Protocol):
    """The node that a rule is given the operands and attributes of."""

    arrays: Arrays
    op: str
    shape: Shape
    """That of its first result."""

    def require(self, conditions: Sequence[Any]) -> None:
        """Notes conditions on the sizes, without which the rule's result is wrong."""

    def is_claimed(self, node: Value) -> bool:
        """Whether the back end has a kernel for a padded composite."""


Rule = Callable[..., Padded | Sequence[Padded] | None]
"""None stands for the op's expansion."""
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


def _all(x: Padded) -> range:
    return range(len(x.axes))


def _without(x: Padded, axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(factors for axis, factors in enumerate(x.axes) if axis not in axes)


@_rule(*traits.ELEMENTWISE)
def _elementwise(site: Site, *operands: Padded, **attrs: Any) -> Padded:
    alike = site.arrays.aligned(operands, [*map(_all, operands)])
    return Padded(apply(site.op, *(x.value for x in alike), **attrs), alike[0].axes)


@_rule("size")
def _size(site: Site, *, number: Any, dtype: Any) -> Padded:
    return Padded(ops.cast(site.arrays.number(number), dtype), ())


@_rule("iota")
def _iota(site: Site, *, shape: Shape) -> Padded:
    return Padded(ops.iota(site.arrays.capacity(shape[0])), plain(shape))


@_rule("reshape")
def _reshape(site: Site, x: Padded, *, shape: Shape) -> Padded:
    return site.arrays.reshaped(x, shape)


@_rule("transpose")
def _transpose(site: Site, x: Padded, *, order: Shape) -> Padded:
    return Padded(ops.transpose(x.value, order), tuple(x.axes[axis] for axis in order))


@_rule("broadcast")
def _broadcast(site: Site, x: Padded, *, shape: Shape) -> Padded:
    return _spread(site, x, shape)


def _spread(site: Site, x: Padded, shape: Shape) -> Padded:
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=False)):
        if old not in (1, new):  # Capture has assumed that it is one of the two.
            assumed = 1 if example_of(old) == 1 else new
            site.require([compute("eq", old, assumed)])
            x = site.arrays.conformed(x, {axis: (assumed,)})
    own = x.axes or plain((1,) * len(shape))
    axes = tuple((n,) if old == (1,) else old for old, n in zip(own, shape, strict=True))
    return Padded(ops.broadcast(x.value, site.arrays.padded_shape(axes)), axes)


@_rule("reverse")
def _reverse(site: Site, x: Padded, *, axes: Shape) -> Padded:
    arrays = site.arrays
    for axis in axes:
        if isinstance(size := x.shape[axis], Size):
            backwards = arrays.number(size - 1) - arrays.indices(x.axes[axis])
            x = arrays.take(x, axis, backwards, x.axes[axis])
        else:
            x = x._replace(value=ops.reverse(x.value, [axis]))
    return x


@_rule("strided_read")
def _read(site: Site, memory: Padded, **view: Any) -> Padded:
    result, conditions = views.read(site.arrays, memory, Geometry(**view))
    site.require(conditions)
    return result


@_rule("strided_write")
def _write(site: Site, memory: Padded, value: Padded, **view: Any) -> Padded:
    if 0 in value.shape:
        return memory
    result, conditions = views.write(site.arrays, memory, Geometry(**view), value)
    site.require(conditions)
    return result


@_rule("slice")
def _slice(site: Site, x: Padded, *, region: ops.Region) -> Any:
    return _read(site, x, **views.region_view(x.shape, region)._asdict())


@_rule("update_slice")
def _update_slice(site: Site, x: Padded, update: Padded, *, region: ops.Region) -> Any:
    return _write(site, x, update, **views.region_view(x.shape, region)._asdict())


@_rule("pad")
def _pad(site: Site, x: Padded, fill: Padded, *, padding: ops.Padding) -> Padded:
    arrays = site.arrays
    for axis, (before, after, between) in enumerate(padding):
        if (before, after, between) == (0, 0, 0):
            continue
        size, x = site.shape[axis], arrays.made_plain(x, [axis])
        amounts, shift = [(0, 0, 0)] * len(padding), isinstance(before, Size)
        # A named amount before is a shift, of an array that has one element of fill there.
        start, reach = 1 if shift else before, (x.value.shape[axis] - 1) * (between + 1) + 1
        length = arrays.capacity(size) + shift
        amounts[axis] = start, length - start - reach, between
        value = ops.pad(arrays.masked(x, [axis], fill.value), amounts, fill.value)
        x = x.with_axis(value, axis, (length if shift else size,))
        if shift:
            x = arrays.take(x, axis, ops.iota(length - 1) - arrays.number(before - 1), (size,))
    return x


@_rule("concat")
def _concat(site: Site, *given: Padded, axis: int) -> Padded:
    arrays, size = site.arrays, site.shape[axis]
    others = [[a for a in range(len(site.shape)) if a != axis]] * len(given)
    parts = [arrays.made_plain(x, [axis]) for x in arrays.aligned(given, others)]
    shape = list(parts[0].value.shape)
    shape[axis] = arrays.capacity(size)
    # The parts up to the first of a named size lie where they would at any size.
    count = next((n for n, x in enumerate(parts, 1) if is_symbolic(x.axes[axis])), len(parts))
    value = fitted(ops.concat([x.value for x in parts[:count]], axis), tuple(shape))
    start, index = sum(x.shape[axis] for x in parts[:count]), ops.iota(shape[axis])
    for part in (x for x in parts[count:] if x.shape[axis] != 0):
        moved = arrays.take(part, axis, index - arrays.number(start), (size,))
        is_earlier = ops.along(index < arrays.number(start), axis, len(shape))
        value, start = ops.select(is_earlier, value, moved.value), start + part.shape[axis]
    return parts[0].with_axis(value, axis, (size,))


@_rule("reduce")
def _reduce(site: Site, x: Padded, *, kind: str, axes: Shape) -> Padded:
    terms = site.arrays.masked(x, axes, neutral(kind, x.value.dtype))
    return Padded(ops.reduce(kind, terms, axes), _without(x, axes))


@_rule("arg_reduce")
def _arg_reduce(site: Site, x: Padded, *, kind: str, axis: int) -> Padded:
    x = site.arrays.made_plain(x, [axis])
    terms = site.arrays.masked(x, [axis], neutral(kind, x.value.dtype))
    return Padded(ops.arg_reduce(kind, terms, axis), _without(x, [axis]))


@_rule("scan")
def _scan(site: Site, x: Padded, *, kind: str, axis: int) -> Padded:
    x = site.arrays.made_plain(x, [axis])
    return x._replace(value=ops.scan(kind, x.value, axis))


@_rule("argsort")
def _argsort(site: Site, x: Padded, *, axis: int) -> Padded:
    """The sort is stable, so padding that is as great as any element stays at the end."""
    x, dtype = site.arrays.made_plain(x, [axis]), x.value.dtype
    keys = site.arrays.masked(x, [axis], math.nan if is_float(dtype) else extremes(dtype)[1])
    return x._replace(value=ops.argsort(keys, axis))


@_rule("fft")
def _fft(site: Site, x: Padded, *, kind: str, length: int) -> Padded | None:
    """Lines do not mix, so those of the padding are transformed as they are."""
    if is_symbolic((length, x.shape[-1])):
        raise UnservedError("an fft has a named length")
    x = site.arrays.made_plain(x, [len(x.axes) - 1])
    node = apply("fft", x.value, kind=kind, length=length)
    return Padded(node, (*x.axes[:-1], node.shape[-1:])) if site.is_claimed(node) else None


@_rule("in_range")
def _in_range(site: Site, index: Padded, *, low: int, high: int) -> Padded:
    """It stays an `in_range` of the index, so that a failed check can say which one it got."""
    arrays, x = site.arrays, index.value
    if is_symbolic((low, high)) or low >= high:
        site.require([compute("le", low, 0), compute("lt", 0, high)])
        x = ops.select((x >= arrays.number(low)) & (x < arrays.number(high)), 0, x)
        low, high = 0, 1
    real = arrays.masked(index._replace(value=x), _all(index), low)
    return Padded(ops.in_range(real, low, high), ())


@_rule("dot")
def _dot(site: Site, *operands: Padded, contract: Any, batch: Any) -> Padded:
    paired = [(*batch[side], *contract[side]) for side in (0, 1)]
    a, b = sides = site.arrays.aligned(operands, paired)
    left, right = (site.arrays.masked(x, own) for x, own in zip(sides, contract, strict=True))
    rows, columns = (free_axes(len(x.axes), n, contract, batch) for n, x in enumerate(sides))
    axes = (*(a.axes[axis] for axis in (*batch[0], *rows)), *(b.axes[axis] for axis in columns))
    return Padded(ops.dot(left, right, contract, batch), axes)


def _addressed(site: Site, x: Padded, indices: Sequence[Padded], axes: Shape) -> list[Value]:
    pairs = zip(indices, axes, strict=True)
    return [site.arrays.positions(index.value, x.axes[axis]) for index, axis in pairs]


@_rule("gather")
def _gather(site: Site, x: Padded, *given: Padded, axes: Shape) -> Padded:
    indices = site.arrays.aligned(given, [*map(_all, given)])
    # The mask changes no real result. It tells the planner that the padding is never needed.
    picked = ops.gather(site.arrays.masked(x, axes), _addressed(site, x, indices, axes), axes)
    return Padded(picked, (*indices[0].axes, *_without(x, axes)))


@_rule("scatter")
def _scatter(site: Site, x: Padded, *given: Padded, axes: Shape, combine: str) -> Padded:
    arrays, listed = site.arrays, _all(given[1])
    if combine == "set":
        given = tuple(views.repeating_last(arrays, y, listed) for y in given)
    updates, *indices = arrays.aligned(given, [listed] * len(given))
    updates = arrays.conformed(updates, dict(enumerate(_without(x, axes), len(listed))))
    terms = updates.value
    if combine != "set":
        terms = arrays.masked(updates, listed, neutral(combine, terms.dtype))
    places = _addressed(site, x, indices, axes)
    return x._replace(value=ops.scatter(x.value, terms, places, axes, combine))


@_rule(*traits.ATTENTION)
def _attention(site: Site, *given: Padded, **attrs: Any) -> list[Padded] | None:
    arrays = site.arrays
    named = dict(zip(all_operand_names(site.op), given, strict=False))
    (batch, heads, length, _), keys = named["query"].shape, named["key"].shape[2]
    if any(is_symbolic(named[name].shape[1::2]) for name in ("query", "key", "value")):
        return None
    scores = batch, heads, length, keys
    bias, causal = named.pop("bias", None), attrs["causal"]
    operands = [named.pop("seed").value] if "seed" in named else []
    for name, x in named.items():
        named[name] = arrays.conformed(x, {0: (batch,), 2: (keys if name in _KEYS else length,)})
        operands.append(arrays.masked(named[name], [2]))
    # Without a bias, only a causal mask can hide the padding of the keys.
    if bias is not None or (isinstance(keys, Size) and not (causal and keys is length)):
        bias = bias or Padded(ops.constant(0, FLOAT32), ())
        bias = arrays.reshaped(bias, (*[1] * (4 - len(bias.axes)), *bias.shape))
        bias = arrays.conformed(_spread(site, bias, scores), dict(enumerate(plain(scores))))
        bias = bias._replace(value=arrays.masked(bias, [2]))
        operands.append(arrays.masked(bias, [3], -math.inf))
    node = apply(site.op, *operands, **attrs, extents=(batch, length, keys))
    if not site.is_claimed(node):
        return None
    query = named["query"].axes
    held = [named[x].axes for x in ("query", *_KEYS)]
    if "grad" not in named:
        held = [(*query[:3], named["value"].axes[3]), query[:3]]
    return [*map(Padded, ops.results(node), held)]


_KEYS = "key", "value"


def _static(site: Site, window: Window) -> Window:
    """More padding at the far side only adds windows, so its greatest amount serves all sizes."""
    padding = tuple((low, site.arrays.capacity(high + 1) - 1) for low, high in window.padding)
    if names_in(window := window._replace(padding=padding)):
        raise UnservedError(f"the window of {site.op} has a named size")
    return window


def _images(site: Site, x: Padded, first: int) -> Padded:
    return site.arrays.made_plain(x, range(first, len(x.axes)))


def _with_image(site: Site, value: Value, leading: Sequence[Any]) -> Padded:
    axes = (*leading, *plain(site.shape[len(leading) :]))
    return Padded(fitted(value, site.arrays.padded_shape(axes)), axes)


def _windows_of(site: Site, grad: Padded, image: Shape, window: Window, first: int) -> Value:
    """The gradient of each window of a padded image, with zeros for the padding from `first` on."""
    zeroed = site.arrays.masked(grad, range(first, len(grad.axes)))
    rank = len(window.size)
    return fitted(zeroed, (*zeroed.shape[:-rank], *window.output_shape(image[-rank:])))


@_rule(*traits.CONVOLUTION)
def _convolution(site: Site, a: Padded, b: Padded, *, window: Window, **attrs: Any) -> Padded:
    arrays, window = site.arrays, _static(site, window)
    attrs |= {"window": window}
    is_of_weight = site.op == "conv_weight_grad"
    if names_in((attrs["groups"], a.shape[1], site.shape if is_of_weight else b.shape)):
        raise UnservedError("a convolution has a named number of channels")
    if attrs.get("direct") and site.op != "conv" and is_symbolic((*a.shape[2:], *site.shape[2:])):
        # The zeros around a smaller image would turn an infinity next to them into NaN.
        raise UnservedError("winograd=False asks for exact gradients at the edge of an image")
    a = _images(site, a, 2)
    if is_of_weight:
        a, b = arrays.aligned([a, _images(site, b, 2)], [[0], [0]])
        grad = _windows_of(site, a, b.value.shape, window, 0)
        value = apply(site.op, grad, arrays.masked(b, _all(b)), **attrs)
        return Padded(value, plain(site.shape))
    if site.op == "conv":
        value = apply(site.op, arrays.masked(a, _all(a)[2:]), b.value, **attrs)
    else:
        shape = (a.value.shape[0], *arrays.capacities_of(site.shape[1:]))
        grad = _windows_of(site, a, shape, window, 2)
        value = apply(site.op, grad, b.value, **attrs | {"shape": shape})
    return _with_image(site, value, a.axes[:1])


@_rule("sum_pool", "max_pool")
def _pool(site: Site, x: Padded, *, window: Window) -> Padded | list[Padded]:
    arrays, first, window = site.arrays, len(x.axes) - len(window.size), _static(site, window)
    x = _images(site, x, first)
    image = arrays.masked(x, _all(x)[first:], neutral(site.op[:3], x.value.dtype))
    if site.op == "sum_pool":
        return _with_image(site, ops.sum_pool(image, window), x.axes[:first])
    best, place = ops.max_pool(image, window)
    if is_symbolic(x.shape[first + 1 :]):
        sizes, terms = image.shape[first:], []
        for size, unit, stride in zip(
            sizes, strides_of(sizes), strides_of(x.shape[first:]), strict=True
        ):
            terms.append(ops.rem(place / unit, size) * arrays.number(stride))
        place = functools.reduce(ops.add, terms)
    return [_with_image(site, value, x.axes[:first]) for value in (best, place)]


@_rule("sum_pool_grad", "max_pool_grad")
def _pool_gradient(site: Site, *given: Padded, shape: Shape, window: Window) -> Padded:
    arrays, first, window = site.arrays, len(shape) - len(window.size), _static(site, window)
    given = tuple(_images(site, x, first) for x in given)
    grad, *chosen = arrays.aligned(given, [*map(_all, given)])
    padded = (*grad.value.shape[:first], *arrays.capacities_of(shape[first:]))
    operands = [_windows_of(site, grad, padded, window, first)]
    for index in chosen:
        moved = is_symbolic(shape[first + 1 :])
        place = arrays.positions(index.value, shape[first:]) if moved else index.value
        operands.append(fitted(place, operands[0].shape))
    value = apply(site.op, *operands, shape=padded, window=window)
    return _with_image(site, value, grad.axes[:first])


@_rule("interpolate", "interpolate_grad", "adaptive_average", "adaptive_average_grad")
@_rule("adaptive_max", "adaptive_max_index")
def _resample(site: Site, x: Padded, *, shape: Shape, **attrs: Any) -> Padded:
    first = len(shape) - attrs["count"] if "count" in attrs else 2
    if names_in((x.shape[first:], shape[first:], *attrs.values())):
        raise UnservedError(f"{site.op} resamples an axis of a named size")
    padded = (*x.value.shape[:first], *shape[first:])
    value = OPS[site.op].expand(x.value, shape=padded, **attrs)  # type: ignore[misc]
    return Padded(value, (*x.axes[:first], *plain(shape[first:])))
