"""Guards that are answered from an object's memory still see every change."""

import sys
import types
from collections import OrderedDict, defaultdict, deque

import pytest

from wholestep.capture.binding import words
from wholestep.capture.binding.fields import CELL, CLASS, NAMESPACE, attribute
from wholestep.capture.binding.slots import Unchanged, keeps_length, keeps_value
from wholestep.ir.program.origins import Slot


class Plain:
    pass


class Other:
    pass


class Failure(Exception):
    """Its `__dict__` lies inside the object, and not in front of it."""


def function():
    return lambda x=1, *, y=2: x


def bare_function():
    return lambda x: x


FIELDS = {
    "class": (Plain, CLASS, "__class__", Other),
    "managed dict": (Plain, NAMESPACE, "__dict__", {}),
    "inner dict": (Failure, NAMESPACE, "__dict__", {}),
    "cell": (lambda: types.CellType(object()), CELL, "cell_contents", 1),
    "code": (function, attribute("__code__"), "__code__", bare_function().__code__),
    "defaults": (function, attribute("__defaults__"), "__defaults__", (2,)),
    "no defaults": (bare_function, attribute("__defaults__"), "__defaults__", (2,)),
    "keyword defaults": (function, attribute("__kwdefaults__"), "__kwdefaults__", None),
}


@pytest.fixture(params=["measured", "unknown"])
def is_measured(request, monkeypatch):
    if request.param == "unknown":
        for name in ("_CLASS_OFFSET", "_MANAGED_DICT_OFFSET", "_VERSION_OFFSET"):
            monkeypatch.setattr(words, name, None)
        for name in ("_LENGTH_OFFSETS", "_FIELD_OFFSETS"):
            monkeypatch.setattr(words, name, {})
    return request.param == "measured"


@pytest.mark.parametrize("name", FIELDS)
def test_a_replaced_field_is_seen_until_it_is_put_back(name, is_measured):
    make, field, written, other = FIELDS[name]
    owner = make()
    original = field.get(owner)
    if is_measured:
        assert words.field_address(owner, field, original) is not None
    unchanged = Unchanged(keeps_value(Slot(owner, field, "it")))
    assert unchanged.holds() and unchanged.holds()
    setattr(owner, written, other)
    assert not unchanged.holds() and unchanged.violation().startswith("it ")
    setattr(owner, written, original)
    assert unchanged.holds()


@pytest.mark.parametrize("cls", [dict, OrderedDict, defaultdict, list, deque, set])
@pytest.mark.parametrize("length", [0, 3])
def test_a_changed_length_is_seen(cls, length, is_measured):
    container = cls()
    add = container.extend if cls in (list, deque) else container.update
    add(dict.fromkeys(range(length)))
    assert (words.length_address(container) is not None) == is_measured
    unchanged = Unchanged([keeps_length(container, "it")])
    assert unchanged.holds() and unchanged.holds()
    add({"new": 1})
    assert unchanged.violation() == f"it changed from {length} entries to {length + 1}"


def test_a_key_that_update_puts_into_an_empty_dict_is_seen(is_measured):
    table = {}
    unchanged = Unchanged(keeps_value(Slot(table, "key", "it")))
    assert unchanged.holds()
    table.update({"key": 1})
    assert unchanged.violation() == "it was replaced"


def test_another_number_at_the_address_of_a_freed_one_is_seen():
    cell = types.CellType(float(sys.maxsize))
    unchanged = Unchanged(keeps_value(Slot(cell, CELL, "it")))
    addresses = []
    for _ in range(2):  # An equal number takes the place of the one before, which is then freed.
        assert unchanged.violation() is None and unchanged.holds()
        addresses.append(id(cell.cell_contents))
        cell.cell_contents = float(sys.maxsize)
    assert unchanged.violation() is None
    numbers = [n + 0.5 for n in range(1000)]
    (cell.cell_contents,) = (x for x in numbers if id(x) == addresses[-1])
    assert "it changed" in unchanged.violation()
