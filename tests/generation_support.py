"""Tiny language models with random weights, and their `generate` beside eager's."""

import pytest
import torch

import wholestep as ws
from support import assert_close

transformers = pytest.importorskip("transformers")
_TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_DECODER = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
}
MODELS = {
    "llama": ("Llama", "ForCausalLM", _DECODER),
    "mistral": ("Mistral", "ForCausalLM", _DECODER | {"sliding_window": 10}),
    "gpt2": (
        *("GPT2", "LMHeadModel"),
        _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.3},
    ),
    "t5": (
        *("T5", "ForConditionalGeneration"),
        _TOKENS
        | {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        | {"decoder_start_token_id": 0},
    ),
    "whisper": (
        *("Whisper", "ForConditionalGeneration"),
        _TOKENS
        | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 40, "init_std": 0.3}
        | {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
        | {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
        | {"eos_token_id": 63, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}
SEARCHES = {"greedy": {}, "sampling": {"do_sample": True}, "beams": {"num_beams": 2}}


def _prompt(name, length, is_padded):
    rows = 1 + is_padded
    if name == "whisper":
        return {"input_features": torch.randn(rows, 8, 80)}
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[0, : 2 * is_padded] = 0
    return {"input_ids": torch.randint(2, 60, mask.shape) * mask, "attention_mask": mask}


def check_generation(name, search, cache, is_padded, wraps_forward):
    """Eager's tokens and scores, from whole graphs, and nothing new once it is warm."""
    family, head, sizes = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = getattr(transformers, family + head)(config).eval()
    prompts = [_prompt(name, length, is_padded) for length in (7, 5, 6, 4)]
    settings = {"min_new_tokens": 7, "max_new_tokens": 7, "cache_implementation": cache}
    settings |= {"return_dict_in_generate": True, "output_logits": True, **SEARCHES[search]}

    def generated(model, prompt):
        torch.manual_seed(1)
        result = model.generate(**prompt, **settings)
        return result["sequences"], result["logits"]

    expected = [generated(model, prompt) for prompt in prompts]
    if wraps_forward:
        compiled = model.forward = ws.compile(model.forward, "cpu")
    else:
        compiled = model = ws.compile(model, "cpu")
    counts = []
    for prompt, wanted in zip(prompts, expected, strict=True):
        assert_close(generated(model, prompt), wanted, rtol=1e-3, atol=1e-4)
        report = ws.explain(compiled)
        assert (report.pieces, report.splits) == (1, [])
        counts.append((report.captures, report.compilations))
    # These caches also keep their lengths as ints, which takes one more prompt to show.
    warm_up = 3 if cache == "static" and name in ("mistral", "t5") else 2
    assert counts[warm_up - 1] == counts[-1], report.causes
