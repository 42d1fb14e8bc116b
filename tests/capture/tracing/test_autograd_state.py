"""What a step leaves on tensors for autograd outlives the call."""

import pytest
import torch


def test_the_gradient_of_a_tensor_that_the_step_made(told_twice):
    def story(wrap):
        weight = torch.randn(3, requires_grad=True)

        @wrap
        def step(x):
            image = x.clone().requires_grad_()
            (hidden := image * weight).retain_grad()
            hidden.sin().sum().backward()
            return image, hidden

        for _ in range(3):
            image, hidden = step(torch.randn(3))
            yield image.grad, image.requires_grad, hidden.grad, weight.grad

    told_twice(story)


@pytest.mark.parametrize(
    "observe", [lambda x: x.register_hook(lambda g: g * 2), torch.Tensor.retain_grad]
)
def test_a_hook_that_is_left_on_an_argument(told_twice, observe):
    def story(wrap):
        step = wrap(lambda x: (observe(x), x.sin())[1])
        for _ in range(2):
            hidden = (weight := torch.randn(3, requires_grad=True)) * 3
            (step(hidden).sum() + hidden.sum()).backward()
            yield weight.grad, hidden.retains_grad and hidden.grad

    told_twice(story, split="on an argument")


def test_a_retained_graph_can_be_run_again(told_twice):
    def story(wrap):
        weight = torch.randn(3, requires_grad=True)

        @wrap
        def step(x):
            (hidden := (x * weight).sin()).sum().backward(retain_graph=True)
            return hidden

        for _ in range(3):
            (step(torch.randn(3)).square() + weight).sum().backward()
            yield weight.grad

    told_twice(story, captures=2)


def test_a_training_step_that_retains_its_graph_stays_whole(told_twice):
    def story(wrap):
        weight = torch.randn(3, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (loss := (x * weight * weight).sum()).backward(retain_graph=True)
            optimizer.step()
            return loss

        return (step(torch.randn(3)) for _ in range(3))

    told_twice(story)
