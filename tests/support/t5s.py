"""Tiny T5 checkpoints for the conversion's tests."""

import string

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, T5Tokenizer

PREFIX = "to French: "
WORDS = ["to", "French:", "the", "a", "red", "cat", "dog", "and", "in"]
PIECES = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *string.ascii_letters, *"0123456789.,:?é"]
# Away from both configs' defaults, so that a field that is not carried over shows in the logits.
FIELDS = {"d_model": 16, "d_ff": 24, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2, "d_kv": 8}
FIELDS |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20, "layer_norm_epsilon": 1e-2}
KINDS = {
    "t5": ("t5", {}),
    "flan": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_heads": 3, "d_kv": 4}),
    "mt5": ("mt5", {"num_heads": 3, "d_kv": 7}),
    "silu": ("t5", {"feed_forward_proj": "gated-silu"}),
}


def new_tokenizer():
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in PIECES], extra_ids=0)


@torch.no_grad()
def new_t5(kind="t5", **fields):
    torch.manual_seed(0)
    model_type, own = KINDS[kind]
    config = AutoConfig.for_model(model_type, **FIELDS | own | fields, vocab_size=80, decoder_start_token_id=0)
    t5 = AutoModelForSeq2SeqLM.from_config(config).eval()
    if kind in ("flan", "mt5"):  # as they are published
        t5.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(t5.lm_head.weight))
    for weight in t5.parameters():
        weight.add_(0.15 * torch.randn_like(weight))
    return t5


def save_t5(t5, folder):
    t5.save_pretrained(folder)
    new_tokenizer().save_pretrained(folder)
    return folder
