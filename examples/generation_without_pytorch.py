"""Generates text from a saved language model, with its cache. PyTorch is never imported.

wholestep compile distilbert/distilgpt2 --cache 256
python examples/generation_without_pytorch.py distilgpt2.wstep distilbert/distilgpt2 "The sea"
"""

import argparse
import sys

import numpy as np

import wholestep as ws

CHUNK = 32
"""The file has code for this many tokens in a call, unless --sizes has asked for more."""


def generate(program, prompt, count):
    """The `count` most likely tokens after those of `prompt`, one by one."""
    tokens, cached = list(prompt), 0
    for _ in range(count):
        while cached < len(tokens):
            chunk = tokens[cached : cached + CHUNK]
            logits = program(input_ids=np.array([chunk]), start=np.array(cached))["logits"]
            cached += len(chunk)
        tokens.append(int(logits[0].argmax()))
        yield tokens[-1]


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("tokenizer", help="a model's name, or the path of its tokenizer.json")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    is_file = options.tokenizer.endswith(".json")
    tokenizer = (Tokenizer.from_file if is_file else Tokenizer.from_pretrained)(options.tokenizer)
    prompt = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode([*prompt, *generate(ws.load(options.file), prompt, options.tokens)]))
    assert "torch" not in sys.modules


if __name__ == "__main__":
    main()
