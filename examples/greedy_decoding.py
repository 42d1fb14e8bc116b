"""Decodes with distilgpt2 and a static cache: one graph for the prompt, and one for all tokens."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import wholestep as ws

NAME = "distilbert/distilgpt2"
PROMPT = "The best way to learn a language is"
NEW_TOKENS = 16


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    config = model.config
    cache = StaticCache(config=config, max_cache_len=prompt.shape[1] + NEW_TOKENS)
    # Allocated now, the cache is state that the compiled step updates in place.
    cache.early_initialization(1, config.n_head, config.n_embd // config.n_head, model.dtype, "cpu")

    @ws.compile
    def next_token(tokens):
        return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    pieces = [prompt]
    for _ in range(NEW_TOKENS):
        pieces.append(next_token(pieces[-1]))
    tokens = torch.cat(pieces, 1)
    print(tokenizer.decode(tokens[0]))
    print(ws.explain(next_token))
    expected = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    torch.testing.assert_close(tokens, expected)
    return ws.explain(next_token)


if __name__ == "__main__":
    main()
