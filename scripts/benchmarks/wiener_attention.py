"""Wiener attention against dot-product SDPA and against a filter for every pair; and its memory against length.

    python scripts/benchmarks/wiener_attention.py [--device cuda --dtype bfloat16] [--json FILE]

Times are for one sequence with 8 heads of 64, from projected q, k and v to the output. Ours include normalisation and
features; dot-product SDPA is the bare kernel. Filters are made a few rows at a time. The curve against length has
2 heads, and long lengths and the other forms get fewer rounds, to keep the run short.
Memory is what an encoder and one decoding step of the wiener-base preset add at their peak, weights aside.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import LENGTHS, Row, add_run_options, peak_bytes, report, timed_rows
from torch import Tensor

from modeling_tattention import WienerConfig, WienerSeq2Seq
from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.models.wiener.scores import WienerScores

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

HEADS, CURVE_HEADS, WIDTH = 8, 2, 64
PEER = "dot-product SDPA"
OTHER_FORMS: dict[str, dict[str, object]] = {
    "zero-padded": {"wiener_filter_scale": 2},
    "cosine penalty": {"wiener_penalty": "cosine"},
    "plain metric": {"wiener_metric": "plain"},
}


def wiener_attention(form: dict[str, object], like: Tensor) -> Attention:
    heads = like.shape[1]
    sizes = {"hidden_size": heads * WIDTH, "num_attention_heads": heads, "attn_implementation": "sdpa"}
    scores = WienerScores(WienerConfig.from_dict(sizes | form), causal=False).to(like).eval()
    return lambda query, key, value: scores(query, scores.keys(key), value, None)[0].transpose(1, 2)


def published_filters(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The paper's way: every query-key pair goes through the Wiener loss, with its filter of 2d − 1 taps."""
    outputs = []
    for rows in query.split(64 if query.is_cuda else 2, dim=2):
        pairs = torch.broadcast_tensors(rows[:, :, :, None].float(), key[:, :, None].float())
        q, k = (torch.fft.fft(side, 2 * WIDTH - 1) for side in pairs)
        filters = torch.fft.ifft((k * q.conj() + 1e-4) / (k * k.conj() + 1e-4)).real
        filters[..., 0] -= 1
        metric = 0.5 * filters.norm(dim=-1)
        outputs.append((-metric / WIDTH**0.5).softmax(-1).to(value.dtype) @ value)
    return torch.cat(outputs, dim=2)


def filter_per_pair(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Our default form with a filter for every pair, at its best: circular, real FFTs, and the spectra taken once."""
    q, k = (torch.fft.rfft(F.rms_norm(heads.float(), (WIDTH,))) for heads in (query, key))
    inverse, outputs = 1 / (k.abs() ** 2 + WIDTH)[:, :, None], []
    for rows in q.split(256 if query.is_cuda else 4, dim=2):
        filters = torch.fft.irfft((k[:, :, None] * rows[:, :, :, None].conj() + WIDTH) * inverse, WIDTH)
        filters[..., 0] -= 1
        scores = -6.25 * WIDTH**0.5 * filters.square().sum(-1) / 4
        outputs.append(scores.softmax(-1).to(value.dtype) @ value)
    return torch.cat(outputs, dim=2)


def random_heads(length: int, heads: int, args: argparse.Namespace) -> list[Tensor]:
    """q, k and v, each [1, heads, length, WIDTH] and laid out as a projection leaves it."""
    projected = torch.randn(3, 1, length, heads, WIDTH, device=args.device).to(getattr(torch, args.dtype))
    return [role.requires_grad_() for role in projected.transpose(2, 3).unbind()]


def forward(attention: Attention, qkv: list[Tensor]) -> Callable[[], object]:
    return partial(torch.no_grad()(attention), *qkv)


def forward_and_backward(attention: Attention, qkv: list[Tensor]) -> Callable[[], object]:
    upstream = torch.randn_like(qkv[0])
    return lambda: torch.autograd.grad(attention(*qkv), qkv, upstream)


PASSES = {"forward": forward, "forward and backward": forward_and_backward}


def rows_for(
    work: str,
    forms: dict[str, Attention],
    qkv: list[Tensor],
    args: argparse.Namespace,
    fewer_rounds: int = 1,
    passes: Callable[[Attention, list[Tensor]], Callable[[], object]] = forward,
    **labels: Any,
) -> list[Row]:
    calls = {name: passes(form, qkv) for name, form in (forms | {"peer": F.scaled_dot_product_attention}).items()}
    return timed_rows(work, PEER, calls, args, rounds=max(2, args.rounds // fewer_rounds), **labels)


def curve_rows(length: int, args: argparse.Namespace) -> list[Row]:
    qkv = random_heads(length, CURVE_HEADS, args)
    ours, fewer_rounds = {"ours": wiener_attention({}, qkv[0])}, max(3, length // 512)
    return [
        row
        for title, passes in PASSES.items()
        for row in rows_for(
            f"Wiener attention, {CURVE_HEADS} heads, {title}", ours, qkv, args, fewer_rounds, passes, length=length
        )
    ]


def form_rows(length: int, args: argparse.Namespace) -> list[Row]:
    qkv, work = random_heads(length, HEADS, args), f"Wiener attention, {length:,} tokens"
    default, fewer_rounds, rows = wiener_attention({}, qkv[0]), 1 if length <= 512 else 3, []
    for title, passes in PASSES.items():
        rows += rows_for(f"{work}, {title}", {"ours": default}, qkv, args, fewer_rounds, passes)
    others = {name: wiener_attention(form, qkv[0]) for name, form in OTHER_FORMS.items()}
    return rows + rows_for(f"{work}, forward", others, qkv, args, 5)


def per_pair_rows(args: argparse.Namespace) -> list[Row]:
    qkv = random_heads(args.per_pair_length, HEADS, args)
    default = wiener_attention({}, qkv[0])
    torch.testing.assert_close(forward(filter_per_pair, qkv)(), forward(default, qkv)(), atol=0.02, rtol=0.02)
    forms = {"ours": default, "a filter per pair, tuned": filter_per_pair, "as published": published_filters}
    return rows_for(f"Wiener attention, {args.per_pair_length:,} tokens, forward", forms, qkv, args, 5)


@torch.no_grad()
def added_megabytes(args: argparse.Namespace) -> dict[int, float]:
    config = WienerConfig(**load_preset("wiener-base", "wiener"))
    model = WienerSeq2Seq(config).to(args.device, getattr(torch, args.dtype)).eval()
    results = {}
    for length in (1024, 2048, 4096):
        source = torch.randint(config.vocab_size, (1, length), device=args.device)
        call = partial(model, source, torch.ones_like(source), decoder_input_ids=source[:, :1])
        results[length] = peak_bytes(call, source.device) / 1e6
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512])
    parser.add_argument("--curve-lengths", type=int, nargs="*", default=list(LENGTHS))
    parser.add_argument("--per-pair-length", type=int, default=128, help="tokens for the forms with real filters")
    parser.add_argument("--rounds", type=int, default=15)
    add_run_options(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    memory = added_megabytes(args)  # first, so that the allocator is as it would be around a model
    rows = [row for length in args.lengths for row in form_rows(length, args)] + per_pair_rows(args)
    rows += [row for length in args.curve_lengths for row in curve_rows(length, args)]
    report(rows, args, added_mb=memory)


if __name__ == "__main__":
    main()
