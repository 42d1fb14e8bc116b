import re
from pathlib import Path

import torch.nn.functional as F

from support import assert_close, assert_same_state, batch, trainer


def test_both_examples_train_as_eager_does():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    decorator, block = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    eager, twin, (x, y) = trainer(), trainer(), batch()
    names = {"model": twin.model, "optimizer": twin.optimizer, "x": x, "y": y, "F": F}
    for example in (decorator, block):
        exec(example, names)
        assert_close(float(names["loss"]), eager.step(x, y).item(), rtol=1e-5, atol=0)
        assert_same_state(twin, eager)
