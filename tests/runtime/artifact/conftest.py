import itertools

import pytest

import wholestep as ws


@pytest.fixture
def reloaded(tmp_path):
    """Saves a graph or a program, and loads it. By default nothing is compiled."""
    paths = (tmp_path / f"{number}.wstep" for number in itertools.count())

    def save_and_load(program, device="ndarray"):
        path = next(paths)
        ws.save(program, path, targets=[device])
        return ws.load(path, device=device)

    return save_and_load
