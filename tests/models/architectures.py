"""Real architectures in tiny configurations. Each maker gives a model, and a maker of batches."""

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

VOCABULARY = 50
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokens(length=6):
    return torch.randint(4, VOCABULARY, (2, length))


def padded_text():
    mask = (
        torch.arange(6) < torch.stack([torch.tensor(6), torch.randint(2, 6, ())])[:, None]
    ).long()
    ids = tokens()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def gpt2():
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, **sizes, **dropouts
    )
    return hf.GPT2LMHeadModel(config), padded_text


def llama():
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=1, **ENCODER)
    return hf.LlamaForCausalLM(config), padded_text


def bert():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(vocab_size=VOCABULARY, **ENCODER, **dropouts)
    return hf.BertForMaskedLM(config), padded_text


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config), padded_text


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=6,
        max_target_positions=16,
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()},
        **{f"{name}_token_id": i for i, name in enumerate(["pad", "bos", "eos", "decoder_start"])},
    )
    model = hf.WhisperForConditionalGeneration(config)
    return model, lambda: {"input_features": torch.randn(2, 8, 12), "labels": tokens(4)}


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=5, **ENCODER)
    model = hf.ViTForImageClassification(config)
    return model, lambda: {"pixel_values": torch.randn(2, 3, 16, 16), "labels": tokens(1)[:, 0] % 5}


class WithLoss(nn.Module):
    """Gives a model that returns logits the interface of those from transformers."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def from_timm(name, **options):
    def batch():
        return {"images": torch.randn(4, 3, 64, 64), "labels": torch.randint(5, (4,))}

    return lambda: (WithLoss(timm.create_model(name, num_classes=5, **options)), batch)


def convolutions(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.GroupNorm(2, outputs),
        nn.SiLU(),
    )


class UNet(nn.Module):
    """Goes up in both usual ways: by a transposed convolution, and by interpolation."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([convolutions(3, 4), convolutions(4, 8), convolutions(8, 16)])
        self.widen = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.up = nn.ModuleList([convolutions(16, 8), convolutions(12, 4)])
        self.head = nn.Conv2d(4, 5, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](F.max_pool2d(top, 2))
        x = self.widen(self.down[2](F.max_pool2d(middle, 2)))
        x = self.up[0](torch.cat([middle, x], 1))
        x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return self.head(self.up[1](torch.cat([top, x], 1)))


def unet():
    def batch():
        return {"images": torch.randn(2, 3, 8, 8), "labels": torch.randint(5, (2, 8, 8))}

    return WithLoss(UNet()), batch


ARCHITECTURES = {
    **{make.__name__: make for make in (gpt2, llama, bert, t5, whisper, vit, unet)},
    "resnet": from_timm("resnet18", layers=(1, 1, 1, 1), channels=(8, 8, 16, 16)),
    "convnext": from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "efficientnet": from_timm("test_efficientnet"),
    "mobilenet": from_timm("mobilenetv3_small_050"),
}
