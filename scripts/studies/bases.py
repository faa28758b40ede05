"""The T-Attention paper's Table 4, with causal models: every basis, six baselines and controls, on WikiText-2.

    python scripts/studies/bases.py FOLDER

FOLDER holds a train, a valid and a test file. The paper's settings are

    --layers 6 --width 256 --heads 2 --batch 32 --length 128 --epochs 5 --rates 3e-4 --scored-tokens 0

By default a model has 2 layers of 64, 2 heads, 512 BPE tokens and, unless its row names one, no temporal kernel. It
takes 500 steps of 8 × 128 tokens. Rates are chosen on valid, in one search for the rows with matrices and one for the
others, and scores are on 65,536 tokens of test. The baselines have windows of 16 tokens; their seeds differ too much to
rank them. A Gaussian row names its mean, variance and number of terms. FLOPs are for a token of a forward pass,
element-wise work included. It takes about 25 minutes on one core. The published step times are of plain PyTorch, on 2
cores of an AMD EPYC (Zen 4).

The paper reports perplexities of 1.0 to 1.5, and 65.37 against 1.18 for two baselines that compute the same function.
Here every model is tested to be causal, and those two agree.
"""

import argparse
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import language
from baselines import BASELINES, registered
from bases_costs import costs
from matplotlib.figure import Figure
from runs import Result, Runs, spread, study_parser, table
from step_times import Timing, time_steps, timing_of
from sweep import Trial, tuned_runs
from transformers import PreTrainedConfig

from modeling_tattention import TAttentionConfig
from modeling_tattention.models.mixers.t_attention import FunctionProjection, TAttentionMixer
from modeling_tattention.models.t_attention.bases import BasisSettings


class NoBasis(TAttentionMixer):
    """The control f(z) = g ⊙ z + b, which is where every basis starts. A config cannot ask for zero terms."""

    name = "no_basis"

    def __init__(self, config: PreTrainedConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        old, nothing = self.projection, BasisSettings("haar", 0)  # with zero terms, this one computes nothing
        self.projection = FunctionProjection(old.roles, nothing, len(old.gain), old.initial_gain)


class Row(NamedTuple):
    group: str
    fields: dict[str, Any]
    tuned_as: str  # the row whose search gives the rate: one for the mixers with matrices, one for those without


DEFAULT, FUSED, NO_BASIS = "polynomial, 3", "full attention, fused", "no basis"
COLOURS = {"baseline": "tab:orange", "basis": "tab:blue", "control": "dimgrey", "kernel 3": "tab:green"}
GAUSSIANS = ((1, 1, 1), (1, 1, 3), (0.5, 1, 1), (1.5, 1, 1), (1, 0.5, 1), (1, 1.5, 1))  # μ, σ², terms
OTHER_BASES = {
    "Haar": "haar",
    "Mexican hat": "mexican_hat",
    "Morlet": "morlet",
    "linear spline": "linear_spline",
    "cubic spline": "cubic_spline",
    "cubic B-spline": "b_spline",
}


def _basis(name: str, terms: int = 3, **fields: Any) -> Row:
    return Row("basis", {"basis": name, "num_basis": terms, **fields}, DEFAULT)


ROWS = {
    "full attention, eager": Row("baseline", {"mixers": "eager"}, FUSED),
    FUSED: Row("baseline", {"mixers": "fused"}, FUSED),
    "local": Row("baseline", {"mixers": "local"}, FUSED),
    "strided": Row("baseline", {"mixers": "strided"}, FUSED),
    "native sparse": Row("baseline", {"mixers": "native_sparse"}, FUSED),
    "retention": Row("baseline", {"mixers": "retention"}, FUSED),
    **{f"polynomial, {terms}": _basis("polynomial", terms) for terms in (3, 6, 9)},
    **{f"Fourier, {terms}": _basis("fourier", terms) for terms in (3, 6, 9)},
    **{
        f"Gaussian ({mean}, {variance}, {terms})": _basis(
            "gaussian", terms, gaussian_mean=mean, gaussian_variance=variance
        )
        for mean, variance, terms in GAUSSIANS
    },
    **{label: _basis(name) for label, name in OTHER_BASES.items()},
    NO_BASIS: Row("control", {"mixers": "no_basis"}, DEFAULT),
    "no attention": Row("control", {"t_attention_attends": False}, DEFAULT),
    "kernel 3: polynomial, 3": Row("kernel 3", {"temporal_kernel": 3}, DEFAULT),
    "kernel 3: no basis": Row("kernel 3", {"temporal_kernel": 3, "mixers": "no_basis"}, DEFAULT),
    "kernel 3: no attention": Row("kernel 3", {"temporal_kernel": 3, "t_attention_attends": False}, DEFAULT),
    "kernel 3: full attention": Row("kernel 3", {"temporal_kernel": 3, "mixers": "fused"}, FUSED),
}


def _config(name: str, shape: dict[str, Any], budget: language.Budget) -> TAttentionConfig:
    return TAttentionConfig(**shape | ROWS[name].fields, vocab_size=budget.vocab_size, use_cache=False)


@registered(*BASELINES, NoBasis)
def run(folder: Path, shape: dict[str, int], budget: language.Budget, trial: Trial) -> Result:
    cost = costs(_config(trial.contender, shape, budget), budget.length)
    fields, split = shape | ROWS[trial.contender].fields, "valid" if trial.searching else "test"
    result = language.train(folder, fields, budget, trial.rate, trial.seed, split)
    return cost | {name: value for name, value in result.items() if name != "curve"}


@registered(*BASELINES, NoBasis)
def time_rows(shape: dict[str, int], budget: language.Budget, timing: Timing) -> Result:
    return time_steps({name: shape | row.fields for name, row in ROWS.items()}, budget, timing)


def study(args: argparse.Namespace) -> list[Result]:
    shape = {"num_hidden_layers": args.layers, "hidden_size": args.width, "num_attention_heads": args.heads}
    shape["temporal_kernel"] = args.temporal_kernel
    steps = None if args.epochs else args.steps
    budget = language.Budget(steps, args.batch, args.length, args.vocab_size, args.scored_tokens, args.epochs or 1)
    runs, run_trial = Runs(args, **shape, **budget._asdict()), partial(run, args.folder, shape, budget)
    names = [name for name in args.rows if args.temporal_kernel == 1 or ROWS[name].group != "kernel 3"]
    tuned = tuned_runs(runs, run_trial, [ROWS[name].tuned_as for name in names], args.rates, seeds=1)
    shown = dict.fromkeys([*names, *tuned])  # a search trains its own row, asked for or not
    repeated = [name for name in names if args.repeat_all or name == DEFAULT or ROWS[name].group != "basis"]
    trials = [
        Trial(name, tuned[ROWS[name].tuned_as][0]["rate"], seed, False)
        for seed in range(1, args.seeds + 1)
        for name in (shown if seed == 1 else repeated)
    ]
    timing = timing_of(shown, FUSED, args.rounds)
    return runs.complete(run_trial, trials) + runs.complete(partial(time_rows, shape, budget), [timing])


def by_row(results: list[Result]) -> dict[str, list[Result]]:
    """Each row's results on the test text, in the table's order."""
    final = [result for result in results if "contender" in result and not result["searching"]]
    return {name: own for name in ROWS if (own := [result for result in final if result["contender"] == name])}


def _over_fused(results: list[Result]) -> dict[str, list[float]]:
    return next(result["over_control"] for result in results if "timed" in result)


def results_table(results: list[Result]) -> str:
    header = ("Mixer", "Weights, mixers / all", "kFLOPs, mixers / all", "Step time (quartiles)", "Rate")
    rows = [
        (
            name,
            f"{own[0]['mixer_weights']:,} / {own[0]['weights']:,}",
            f"{own[0]['mixer_flops'] / 1e3:,.0f} / {own[0]['flops'] / 1e3:,.0f}",
            "{1:.2f} ({0:.2f} to {2:.2f})".format(*_over_fused(results)[name]),
            f"{own[0]['rate']:g}",
            spread((math.exp(result["loss"]) for result in own), 1),
            f"{statistics.mean(result['bits_per_byte'] for result in own):.3f}",
        )
        for name, own in by_row(results).items()
    ]
    return table((*header, "Perplexity", "Bits per byte"), rows)


def plot(results: list[Result], path: Path) -> None:
    rows, figure = by_row(results), Figure(figsize=(9, 6.5), layout="constrained")
    quality, flops, time = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    for index, (name, own) in enumerate(rows.items()):
        colour, (low, ratio, high) = COLOURS[ROWS[name].group], _over_fused(results)[name]
        quality.plot([math.exp(result["loss"]) for result in own], [index] * len(own), "o", color=colour, alpha=0.7)
        flops.barh(index, own[0]["flops"] / 1e3, color=colour, alpha=0.3)
        flops.barh(index, own[0]["mixer_flops"] / 1e3, color=colour)
        time.barh(index, ratio, xerr=[[ratio - low], [high - ratio]], color=colour)
    quality.set_yticks(range(len(rows)), list(rows), fontsize=8)
    quality.set(xlabel="Test perplexity a BPE token, for each seed", ylim=(len(rows), -1))
    quality.grid(alpha=0.25)
    flops.set_xlabel("kFLOPs a token (dark: mixers)")
    time.set_xlabel("Step time over fused")
    time.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = study_parser(__doc__, "bases")
    parser.add_argument("folder", type=Path)
    for name, default in {"layers": 2, "width": 64, "heads": 2, "batch": 8, "length": 128, "vocab-size": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--steps", type=int, default=500)
    duration.add_argument("--epochs", type=int)
    parser.add_argument("--temporal-kernel", type=int, default=1, help="of every row; 1 is the paper's form")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 5e-3, 1.2e-2, 3e-2])
    parser.add_argument("--seeds", type=int, default=3, help="for every row but the bases other than the default")
    parser.add_argument("--repeat-all", action="store_true", help="give every row --seeds seeds")
    parser.add_argument("--scored-tokens", type=int, default=65_536, help="of the held-out text; 0: all")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="only these rows")
    parser.add_argument("--rounds", type=int, default=20, help="of timing, each one training step of every row")
    args = parser.parse_args()
    if args.seeds < 1 or args.rounds < 2:
        parser.error("--seeds must be at least 1, and --rounds at least 2")
    results = study(args)
    plot(results, args.json.with_suffix(".png"))
    print(results_table(results))


if __name__ == "__main__":
    main()
