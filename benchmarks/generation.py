"""SmolLM2-135M: `generate` against eager, and one token with a short and a long static cache."""

import argparse
import copy
import os
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import wholestep as ws

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = "The history of the city begins", "Here is a short story about a cat who"
PROMPTS = (
    "The best way to learn a language is",
    "In the year 1900, the largest ships in the world were",
    "A compiler is a program that",
)


def timed(clock, function, *args, **kwargs):
    start = clock()
    result = function(*args, **kwargs)
    return clock() - start, result


def generation(options, clock):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    tokenizer, compiled = AutoTokenizer.from_pretrained(MODEL), ws.compile(model)
    settings = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    settings |= {"do_sample": False, "cache_implementation": options.cache}
    eager, ours = [], []
    for prompt in (*WARM_UP, *PROMPTS):
        inputs = tokenizer(prompt, return_tensors="pt")
        seconds, expected = timed(clock, model.generate, **inputs, **settings)
        own, found = timed(clock, compiled.generate, **inputs, **settings)
        assert torch.equal(found, expected)
        report = ws.explain(compiled)
        print(
            f"{inputs.input_ids.shape[1]} tokens: eager {seconds:.2f} s, ours {own:.2f} s", end=""
        )
        print(f", by now {report.captures} captures and {report.compilations} compilations")
        if prompt in PROMPTS:
            eager.append(seconds), ours.append(own)
    print(f"generate, once warm: {sum(eager) / sum(ours):.2f} times eager's speed")


def decoding_step(model, positions):
    """One token a call. It starts again after 128 tokens."""
    config, cache = model.config, StaticCache(config=model.config, max_cache_len=positions)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")

    def step(token):
        logits = model(token, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.remainder_(128)
        return logits

    return step


def static_caches(clock):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    steps = {n: ws.compile(decoding_step(model, n)) for n in (256, 4096)}
    exact = decoding_step(copy.deepcopy(model).float(), 256)
    rounded = decoding_step(model, 256)
    tokens = torch.randint(1000, (132, 1, 1), generator=torch.Generator().manual_seed(0))
    # One token's rounding error varies tenfold, on either side, so those of several are added.
    expected, *sides = (
        torch.cat([step(x) for x in tokens[:16]]) for step in (exact, rounded, *steps.values())
    )
    eager_error, *errors = ((x - expected).norm(dim=-1).sum() for x in sides)
    assert max(errors) <= 1.5 * eager_error, (errors, eager_error)
    pairs = [[timed(clock, step, token)[0] for step in steps.values()] for token in tokens[16:]]
    short, long = (statistics.median(side) * 1e3 for side in zip(*pairs, strict=True))
    print(f"a token: {short:.1f} ms with 256 positions, {long:.1f} with 4096, {long / short:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["generate", "static", []])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--cache", help="generate's cache_implementation, such as static")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args()
    os.environ["WHOLESTEP_CACHE_MB"] = "0"
    torch.set_grad_enabled(False)
    clock = time.process_time if options.cpu_time else time.perf_counter
    if "generate" in (options.parts or ["generate"]):
        generation(options, clock)
    if "static" in (options.parts or ["static"]):
        static_caches(clock)


if __name__ == "__main__":
    main()
