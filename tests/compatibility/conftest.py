import importlib
import sys
from pathlib import Path

import pytest


@pytest.fixture
def abacus(monkeypatch):
    """Installs the package in `plugin/`, which provides the device "abacus"."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("plugin"))
    yield importlib.import_module("wholestep_abacus")
    del sys.modules["wholestep_abacus"]
