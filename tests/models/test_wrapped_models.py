"""Hugging Face models reach lazy tables, whose `__getitem__` imports and runs a whole library."""

import peft
import pytest
import torch
import transformers
from twins import assert_same_story

import wholestep as ws


def tiny_gpt2():
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def test_a_bound_forward_is_compiled():
    def story(wrap):
        forward = wrap(tiny_gpt2().forward)
        with torch.no_grad():
            for _ in range(3):
                yield forward(torch.randint(50, (2, 8)), use_cache=False).logits

    assert_same_story(story, "cpu", captures=1, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrapped", ["step", "forward"])
def test_a_lora_step_follows_eager_on_generated_kernels(wrapped):
    def story(wrap):
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True)
        model = peft.get_peft_model(tiny_gpt2(), lora).eval()
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)

        def step(tokens):
            optimizer.zero_grad()
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            return loss

        if wrapped == "step":
            step = wrap(step)
        else:
            model.forward = wrap(model.forward)
        for _ in range(3):
            yield step(torch.randint(50, (2, 8))), model

    (step,) = assert_same_story(story, "cpu", captures=1, rtol=1e-4, atol=1e-5)
    report = ws.explain(step)
    assert report.launches and not report.fallbacks and "XLA" not in str(report)
