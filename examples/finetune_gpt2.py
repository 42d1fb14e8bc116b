"""Fine-tunes distilgpt2 with a compiled step, beside an eager twin, and compares their losses.

With --lora, it trains peft's low-rank adapters in place of the model's own weights.
"""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import wholestep as ws

NAME = "distilbert/distilgpt2"
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wound the clock. "
    "Ships passed far out in the dark, and none of them knew his name. In winter the supply boat "
    "came only once a month, so he learned to bake bread and to mend his own boots by the stove."
)
STEPS, LENGTH = 4, 12


def with_adapters(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)  # The adapters start at random.
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def training_step(model, lr):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)

    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def main(lora=False):
    model = AutoModelForCausalLM.from_pretrained(NAME)
    model, lr = (with_adapters(model), 3e-3) if lora else (model, 5e-5)
    # In eval mode, since dropout's masks would differ from eager's, and the losses with them.
    model.eval()
    tokens = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    batches = tokens[:, : 2 * LENGTH].split(LENGTH, 1) * (STEPS // 2)
    expected = list(map(training_step(copy.deepcopy(model), lr), batches))
    step = ws.compile(training_step(model, lr))
    for batch, wanted in zip(batches, expected, strict=True):
        loss = step(batch)
        print(f"loss {loss:.5f}, and in eager {wanted:.5f}")
        torch.testing.assert_close(loss, wanted, rtol=1e-4, atol=0)
    print(ws.explain(step))
    return ws.explain(step)


if __name__ == "__main__":
    main(lora="--lora" in sys.argv)
