"""WienerSeq2Seq against transformers' Marian of the same sizes, eagerly: a training step and beam search.

    python scripts/benchmarks/seq2seq_vs_marian.py [--presets NAME ...] [--device cuda --dtype bfloat16] [--json FILE]

SwiGLU has three matrices and Marian's MLP two, so Marian's is 1.5 times as wide: equal weights and matrix FLOPs. Both
run on SDPA without dropout. A training step includes AdamW, and half of its sources end in padding. Beam search has
4 beams, and makes as many tokens as the source has.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from measure import Row, add_run_options, report, timed_rows
from transformers import MarianConfig, MarianMTModel

from modeling_tattention import WienerConfig, WienerSeq2Seq
from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.models.wiener.block import SIMILARITIES

BEAMS = 4
SPECIAL_TOKENS: dict[str, Any] = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1}
TRAINING_BATCH = {"wiener-tiny": 64, "wiener-base": 16}


def build_models(preset: str, args: argparse.Namespace) -> dict[str, Any]:
    config = WienerConfig(
        **load_preset(preset, "wiener") | SPECIAL_TOKENS | {"hidden_dropout": 0}, similarity=args.similarity
    )
    assert config.intermediate_size is not None
    marian: dict[str, Any] = {"vocab_size": config.vocab_size, "d_model": config.hidden_size, "dropout": 0.0}
    marian |= {"activation_function": "swish", "scale_embedding": True, "forced_eos_token_id": None}
    for side in ("encoder", "decoder"):
        marian[f"{side}_layers"] = getattr(config, f"{side}_layers")
        marian[f"{side}_attention_heads"] = config.num_attention_heads
        marian[f"{side}_ffn_dim"] = config.intermediate_size * 3 // 2
    models: dict[str, Any] = {"ours": WienerSeq2Seq(config)}
    models["peer"] = MarianMTModel(MarianConfig(**marian, **SPECIAL_TOKENS))
    return {name: model.to(args.device, getattr(torch, args.dtype)) for name, model in models.items()}


def random_tokens(model: Any, batch: int, length: int) -> torch.Tensor:
    tokens = torch.randint(2, model.config.vocab_size, (batch, length), generator=torch.Generator().manual_seed(0))
    return tokens.to(model.device)


def training_step(model: Any, batch: int, length: int) -> Callable[[], object]:
    source, labels = random_tokens(model, 2 * batch, length).chunk(2)
    mask = torch.ones_like(source)
    mask[::2, -2:] = 0
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model(input_ids=source, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def beam_search(model: Any, batch: int, length: int) -> Callable[[], object]:
    source = random_tokens(model.eval(), batch, length)
    options = {"num_beams": BEAMS, "min_new_tokens": length, "max_new_tokens": length}

    def search() -> None:
        made = model.generate(source, attention_mask=torch.ones_like(source), **options)
        assert made.shape[1] == 1 + length, f"{type(model).__name__} stopped early, with {made}"

    return search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=TRAINING_BATCH, default=list(TRAINING_BATCH))
    parser.add_argument("--similarity", choices=SIMILARITIES, default="wiener", help="of our model")
    parser.add_argument("--length", type=int, default=20, help="tokens of each source and target")
    parser.add_argument("--rounds", type=int, default=12, help="halved for wiener-base")
    add_run_options(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    rows: list[Row] = []
    weights = {}
    for preset in args.presets:
        models = build_models(preset, args)
        rounds = args.rounds if preset == "wiener-tiny" else max(2, args.rounds // 2)
        weights[preset] = {name: model.num_parameters(only_trainable=True) for name, model in models.items()}
        for title, work, batch in (
            ("training step", training_step, TRAINING_BATCH[preset]),
            ("beam search", beam_search, 1),
        ):
            calls = {name: work(model, batch, args.length) for name, model in models.items()}
            rows += timed_rows(
                f"`{preset}`, {title}, {batch} × {args.length} tokens", "Marian", calls, args, rounds=rounds
            )
    report(rows, args, weights=weights)


if __name__ == "__main__":
    main()
