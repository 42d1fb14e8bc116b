"""Trains a compiled GPT-2 under Hugging Face's Trainer, beside an eager twin, and compares them.

The Trainer owns the loop: accumulation, clipping, the optimizer, evaluation and checkpoints.
Needs transformers and accelerate.
"""

import copy
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import wholestep as ws

STEPS, LENGTH, BATCH = 20, 32, 4


def train(model, examples, folder):
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=5,
        save_steps=STEPS,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=examples[8:], eval_dataset=examples[:8])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate()["eval_loss"]]


def main():
    text = torch.tensor(list(topics["assignment"].encode("ascii", "ignore")))
    examples = [{"input_ids": ids, "labels": ids} for ids in text.unfold(0, LENGTH, LENGTH)]
    # No dropout, since its masks would differ from eager's, and the losses with them.
    config = GPT2Config(
        vocab_size=128, n_positions=LENGTH, n_embd=32, n_layer=2, n_head=2, use_cache=False,
        attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    eager = GPT2LMHeadModel(config)
    compiled = ws.compile(copy.deepcopy(eager))

    with tempfile.TemporaryDirectory() as folder:
        expected = train(eager, examples, f"{folder}/eager")
        losses = train(compiled, examples, f"{folder}/compiled")
        # The checkpoint is an ordinary GPT-2's, and loads where wholestep is absent.
        loaded = GPT2LMHeadModel.from_pretrained(f"{folder}/compiled/checkpoint-{STEPS}")
        torch.testing.assert_close(loaded.state_dict(), compiled.state_dict(), rtol=0, atol=0)
    for loss, wanted in zip(losses, expected, strict=True):
        print(f"loss {loss:.5f}, and in eager {wanted:.5f}")
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    print(ws.explain(compiled))
    return ws.explain(compiled)


if __name__ == "__main__":
    main()
