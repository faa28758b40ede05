"""Small checkpoints with random weights, and their exports."""

import json
from pathlib import Path

import torch
from transformers import AutoTokenizer

import modeling_tattention as ours
from modeling_tattention.data.tokenizer import end_every_text
from tattention_runtime.data.text.encoding import ensure_chat_template
from tests.support.command import run

RELEASED = Path(__file__).parents[1] / "released"
EXPORTS = RELEASED / "exports"
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
GROUPED = {"num_units": 12, "unit_size": 4, "group_size": 4, "max_gap": 9, "updates_per_gap": 3, "max_delay": 2}
GROUPED |= {"num_scales": 3, "pooling": "shares", "hidden_act": "relu"}


def tokenizer(name="v1-bpe"):
    return AutoTokenizer.from_pretrained(RELEASED / "tokenizers" / name)


@torch.no_grad()
def _saved(folder, model_class, config, preprocessor, noise=0.1):
    torch.manual_seed(0)
    model = model_class(config).eval()
    for weight in model.parameters():
        weight += noise * torch.randn_like(weight)
    model.save_pretrained(folder)
    preprocessor.save_pretrained(folder)
    return model.requires_grad_(False)


def language_model(folder, head=ours.TAttentionForCausalLM, **fields):
    words = tokenizer()
    ensure_chat_template(words, None)
    fields = SIZES | {"vocab_size": len(words), "num_hidden_layers": 1, "max_position_embeddings": 48} | fields
    return _saved(folder, head, ours.TAttentionConfig(**fields), words)


def translation_model(folder, **fields):
    words = end_every_text(tokenizer())
    ids = dict.fromkeys(("eos_token_id", "pad_token_id"), words.eos_token_id)
    fields = SIZES | ids | {"vocab_size": len(words), "encoder_layers": 1, "decoder_layers": 1} | fields
    return _saved(folder, ours.WienerSeq2Seq, ours.WienerConfig(**fields), words)


def reservoir(folder, **fields):
    config = ours.ReservoirAttentionConfig(**{"input_size": 2, "id2label": dict(enumerate("abc"))} | fields)
    extractor = ours.ReservoirAttentionFeatureExtractor([1e9, -2], [3, 0.5], ["x", "y"])
    return _saved(
        folder, ours.ReservoirAttentionClassifier, config, tokenizer() if config.vocab_size else extractor, 0.02
    )


def export(source, output, *flags):
    outcome = run("export", source, "--output", output, "--json", *flags)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)
