"""The models that the shared test covers. A new mixer or basis joins through its registry."""

import pytest
import torch

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM, WienerConfig, WienerSeq2Seq
from modeling_tattention.models.common.temporal import ANY
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.configuration import MIXERS

VOCAB = 41
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}

WIENER_FORMS = {
    "plain": {"wiener_metric": "plain"},
    "cosine": {"wiener_penalty": "cosine", "wiener_filter_scale": 2},
    "gaussian": {"wiener_penalty": "gaussian", "wiener_metric": "plain"},
    "learned": {"wiener_penalty": "learned"},
    "paper": {
        "wiener_metric": "plain",
        "wiener_filter_scale": 2,
        "wiener_eps": 1e-4,
        "wiener_normalize": False,
        "wiener_scale": 1,
        "wiener_learn_scale": False,
    },
}

# The tests' sequences are short, and must still cross from chunk to chunk.
SHORT_CHUNKS = {"ssm_chunk_size": 4, "selective_ssm_chunk_size": 4, "selective_ssm_state_size": 8}

ADDITIONS = {"gate_and_path": True, "ngram_length": 3, "ngram_rows": 97}
MEMORY = {"sliding_window": 3, "match_reach": 9}  # both end within the tests' sequences

# A kernel is compiled for each basis and size, so tests share the size of the released checkpoints. But Fourier's
# third harmonic needs a fifth term, as does a second step on Haar's third level.
NUM_BASIS = dict.fromkeys(BASES, 4) | {"fourier": 5, "haar": 5}

# Every line of the test runs on these.
MODELS = {name: {"mixers": name, **SHORT_CHUNKS} for name in MIXERS} | {
    "input_cache": {"t_attention_cache": "input"},
    "gate_and_ngrams": ADDITIONS,
    "memory": ADDITIONS | MEMORY,
    "time_update": {"update": "time"},
    "time_update_compressed_hybrid": {
        **SHORT_CHUNKS,
        "update": "time",
        "num_phases": 4,
        "num_harmonics": 2,
        "mixers": ["t_attention", "selective_ssm"],
        "num_hidden_layers": 3,
    },
    "hybrid": {
        **SHORT_CHUNKS,
        "mixers": list(reversed(MIXERS)),  # transformers asks the first layer for the cache's length: here, a state
        "num_hidden_layers": len(MIXERS),
        "temporal_kernel": {"dot_product": 2, "t_attention": 4, "wiener": 2},
        "num_key_value_heads": 2,
        "projection_size": 48,
    },
}
# The lines on causality, caching, padding and packing also run on these.
VARIANTS = {f"basis_{name}": {"basis": name, "num_basis": size} for name, size in NUM_BASIS.items()} | {
    "paper_form": {"temporal_kernel": 1},
    "paper_form_input_cache": {"temporal_kernel": 1, "t_attention_cache": "input"},
    "one_phase": {"update": "time", "num_phases": 1, "temporal_kernel": 1, "words_per_curve": 5},
    "compressed_curves": {"words_per_curve": 6, "num_harmonics": 1},
    "no_attention": {"t_attention_attends": False},
    "downsampled": {"projection_size": 24, "t_attention_cache": "input"},
    "sinusoidal": {"position_embedding": "sinusoidal", "t_attention_cache": "input"},
    "learned": {"position_embedding": "learned", "mixers": ["dot_product", "t_attention"]},
    "grouped_heads": {"mixers": "dot_product", "num_key_value_heads": 1},
    **{f"wiener_{name}": {"mixers": "wiener", **fields} for name, fields in WIENER_FORMS.items() if name != "paper"},
    "attention_first": {"mixers": ["t_attention", "selective_ssm", "ssm"], "num_hidden_layers": 3},
    "scans_without_kernel": {"mixers": ["ssm", "selective_ssm"], "temporal_kernel": 1, "ssm_expand": 2},
    "additions_hybrid": MODELS["hybrid"] | ADDITIONS | {"ngram_length": 4},
    "additions_input_cache": ADDITIONS | {"t_attention_cache": "input", "update": "time"},
    "memory_hybrid": MODELS["hybrid"] | MEMORY,
    "memory_input_cache": MEMORY | {"t_attention_cache": "input", "update": "time"},
    "memory_without_kernel": MEMORY | {"mixers": "dot_product", "attn_implementation": "eager"},
    "additions_without_kernel": ADDITIONS | {"mixers": "dot_product"},
    "eager_backend": MODELS["hybrid"] | {"attn_implementation": "eager"},
}

SEQ2SEQ_MODELS = {
    "wiener": {},
    "dot_product": {"similarity": "dot_product"},
    "plain_both_losses": {"wiener_metric": "plain", "objective": "both"},
    "wiener_loss": {"objective": "wiener"},
    "as_converted": {"wiener_carrier": [1, 0.1], "wiener_normalize": False, "head_width": 6, "mlp": "geglu"}
    | {"relative_buckets": 4, "relative_max_distance": 5, "logit_scale": 0.5},
}
SEQ2SEQ_VARIANTS = WIENER_FORMS | {"untied": {"tie_word_embeddings": False}, "eager": {"attn_implementation": "eager"}}

every_model = pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
every_variant = pytest.mark.parametrize("settings", (MODELS | VARIANTS).values(), ids=MODELS | VARIANTS)


def build(settings, head=TAttentionForCausalLM, seed=0, dtype=torch.float32, **overrides):
    return _perturbed(head, TAttentionConfig(**(SIZES | settings | overrides)), seed, dtype)


def shallow(settings):
    """Each mixer once, for tracing, whose time grows with the layers."""
    mixers = settings.get("mixers")
    return settings | {"num_hidden_layers": len(mixers) if isinstance(mixers, list) else 1}


def build_seq2seq(settings, head=WienerSeq2Seq, seed=0, dtype=torch.float32):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "encoder_layers": 1, "decoder_layers": 2, "pad_token_id": 0}
    return _perturbed(head, WienerConfig(**(sizes | settings)), seed, dtype)


def _perturbed(head, config, seed, dtype):
    """A tiny model in eval mode with every weight perturbed: a new mixer is nearly silent, and hides its faults."""
    torch.manual_seed(seed)
    model = head(config)
    if table := getattr(model.base_model, "embed_ngrams", None):
        table.owners.fill_(ANY)  # so that random tokens find rows
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.08 * torch.randn_like(weight))
    return model.to(dtype).eval()


def tokens(batch, length, seed=1):
    """Ids from 1 up; 0 is left for padding."""
    return torch.randint(1, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
