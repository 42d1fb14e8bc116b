import pytest
import torch
from models.recipes import RECIPES
from twins import assert_same_story


@pytest.mark.parametrize("name", RECIPES)
def test_training_follows_eager(name):
    def story(wrap):
        model, loss_of, make_batch = RECIPES[name]()
        optimizer = torch.optim.SGD(model.parameters(), 0.02, 0.9, nesterov=True)

        @wrap
        def step(*batch):
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            return loss

        for _ in range(3):
            yield step(*make_batch()), model, optimizer

    assert_same_story(story, "cpu", captures=1, rtol=1e-4, atol=1e-5)
