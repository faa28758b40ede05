"""Wiener attention against dot-product SDPA and against a filter for every pair; and its memory against length.

    python scripts/benchmarks/wiener_attention.py [--device cuda --dtype bfloat16] [--json FILE]

Times are for inference on one sequence, from projected q, k and v to the output. Ours include normalisation and
features; dot-product SDPA is the bare kernel. Filters are made a few rows at a time.
Memory is what an encoder and one decoding step of the wiener-base preset add at their peak, weights aside.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import add_run_options, compare, environment, interleaved_times, peak_bytes, seconds
from torch import Tensor

from modeling_tattention import WienerConfig, WienerSeq2Seq
from modeling_tattention.configuration.recipe import load_preset
from modeling_tattention.layer_scores import WienerScores
from modeling_tattention.ops_wiener import wiener_metric_reference

HEADS, WIDTH = 8, 64
FORMS: dict[str, dict[str, object]] = {
    "default": {},
    "zero-padded": {"wiener_filter_scale": 2},
    "cosine penalty": {"wiener_penalty": "cosine"},
    "plain metric": {"wiener_metric": "plain"},
}


def wiener_attention(form: dict[str, object], like: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    sizes = {"hidden_size": HEADS * WIDTH, "num_attention_heads": HEADS, "attn_implementation": "sdpa"}
    scores = WienerScores(WienerConfig.from_dict(sizes | form), causal=False).to(like).eval()
    scores.reset_parameters()
    return lambda query, key, value: scores(query, scores.keys(key), value, None)[0].transpose(1, 2)


def published_filters(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The paper's way: every query-key pair goes through the Wiener loss, with its filter of 2d − 1 taps."""
    outputs = []
    for rows in query.split(64 if query.is_cuda else 2, dim=2):
        pairs = torch.broadcast_tensors(rows[:, :, :, None].float(), key[:, :, None].float())
        metric = wiener_metric_reference(pairs[0], pairs[1], 2 * WIDTH - 1, eps=1e-4)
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


def time_forms(length: int, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    device = torch.device(args.device)
    qkv: Any = (
        torch.randn(3, 1, length, HEADS, WIDTH, device=device).to(getattr(torch, args.dtype)).transpose(2, 3).unbind()
    )
    calls: dict[str, Callable[[], object]] = {"dot product": partial(F.scaled_dot_product_attention, *qkv)}
    calls |= {name: partial(wiener_attention(form, qkv[0]), *qkv) for name, form in FORMS.items()}
    calls["default, compiled"] = partial(torch.compile(wiener_attention({}, qkv[0]), dynamic=False), *qkv)
    times = interleaved_times(calls, device, args.rounds)
    if length <= 512:
        per_pair = partial(filter_per_pair, *qkv)
        torch.testing.assert_close(per_pair(), calls["default"](), atol=0.02, rtol=0.02)
        for name, call in {
            "a filter per pair, tuned": per_pair,
            "as published": partial(published_filters, *qkv),
        }.items():
            times[name] = [statistics.median(seconds(call, device) for _ in range(3))] * args.rounds
    return {name: compare(values, times["dot product"]) for name, values in times.items()}


def added_megabytes(args: argparse.Namespace) -> dict[int, float]:
    config = WienerConfig(**load_preset("wiener-base", "wiener"))
    model = WienerSeq2Seq(config).to(args.device, getattr(torch, args.dtype)).eval()
    results = {}
    for length in (1024, 2048, 4096):
        source = torch.randint(config.vocab_size, (1, length), device=args.device)
        call = partial(model, source, torch.ones_like(source), decoder_input_ids=source[:, :1])
        results[length] = peak_bytes(call, source.device) / 1e6
    return results


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--rounds", type=int, default=15)
    add_run_options(parser)
    args = parser.parse_args()

    torch.manual_seed(0)
    times, memory = {length: time_forms(length, args) for length in args.lengths}, added_megabytes(args)
    conditions = environment(torch.device(args.device)) | {"dtype": args.dtype, "rounds": args.rounds}
    print(", ".join(f"{name} {value}" for name, value in conditions.items()))
    print("\n| Tokens | Form | ms | Over dot product (quartiles) |\n|---|---|---|---|")
    for length, forms in times.items():
        for name, result in forms.items():
            row = "{ours_ms:.3g} | {ratio:.2f} ({ratio_q1:.2f} to {ratio_q3:.2f})".format(**result)
            print(f"| {length} | {name} | {row} |")
    print("\nadded MB by source tokens:", ", ".join(f"{length}: {added:.0f}" for length, added in memory.items()))
    if args.json:
        args.json.write_text(json.dumps({"conditions": conditions, "time": times, "added_mb": memory}, indent=2) + "\n")


if __name__ == "__main__":
    main()
