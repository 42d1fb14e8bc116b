"""Embeds sentences with all-MiniLM-L6-v2, and compares the result with eager's."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import wholestep as ws

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping.", "Interest rates rose again."]


@torch.no_grad()
def main():
    model = AutoModel.from_pretrained(NAME).eval()
    batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")

    def embed(batch):
        states = model(**batch).last_hidden_state
        return F.normalize((states * batch["attention_mask"][..., None]).sum(1))

    compiled = ws.compile(embed)
    embeddings = compiled(batch)
    for sentence, similarity in zip(SENTENCES, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:6.3f}  {sentence}")
    torch.testing.assert_close(embeddings, embed(batch))
    return ws.explain(compiled)


if __name__ == "__main__":
    main()
