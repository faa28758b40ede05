"""Whether the lead over Llama holds with size: the three models of `tattention compare`, each at three sizes.

    python scripts/studies/sizes.py TRAIN VALIDATION [--steps N ...] [--seeds N]

At each size all three have the same layers, widths and heads, and see the same number of tokens. Each keeps the recipe
that `compare` gives it, so no rate is searched. A rerun resumes from the comparisons that lie beside the results.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from runs import spread, table

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.tasks.comparison.compare import compare
from modeling_tattention.tasks.comparison.contenders import CONTROL, OURS, REFERENCE
from modeling_tattention.tasks.comparison.report import summarise
from tattention_runtime.plot import save_picture

SIZES = (2, 128), (3, 192), (4, 256)  # layers and width
MODELS = REFERENCE, CONTROL, OURS
EQUAL_TOKENS = 8 / 12  # our steps for each of Llama's, whose batch is smaller
Run = dict[str, Any]


def shape(layers: int, width: int) -> dict[str, int]:
    fields = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
    return fields | {"num_attention_heads": width // 64}


def measure(args: argparse.Namespace) -> dict[str, Any]:
    runs: list[Run] = []
    for layers, width in SIZES:
        ours = Recipe(data={"train": args.train, "eval": args.validation}, model=shape(layers, width))
        for steps in args.steps:
            reference, output = Recipe(model=ours.model), args.json.with_suffix("") / f"{layers}x{width}"
            found = compare(ours, reference, output, max_steps=steps, seeds=args.seeds, lengths=[EQUAL_TOKENS])
            runs += [{"size": f"{layers} × {width}"} | run for run in found["runs"]]
    return {"conditions": found["conditions"], "runs": [{k: v for k, v in run.items() if k != "curve"} for run in runs]}


def report(runs: list[Run]) -> str:
    """The longest runs, and the time in which each model reaches the loss of Llama's."""
    rows, longest = [], max(run["steps"] for run in runs if run["model"] == REFERENCE)
    for size in dict.fromkeys(run["size"] for run in runs):
        own = [run for run in runs if run["size"] == size and (run["model"] != REFERENCE or run["steps"] == longest)]
        models, cells = summarise(own, longest)["models"], []
        for name in MODELS:
            cells.append(f"{models[name]['bits_per_byte']['mean']:.3f} in {models[name]['seconds']['mean']:.0f} s")
        for model in (models[CONTROL], models[OURS]):
            share = model["share_of_reference_time"]
            bound = "at most " * model["time_is_upper_bound"]
            cells.append(bound + spread(share["values"], 2) if share else "not reached")
        rows.append([size, *cells])
    return table(["Layers × width", *MODELS, f"Time to {REFERENCE}'s loss: {CONTROL}", OURS], rows)


def save_plot(runs: list[Run], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds of a whole run", "ylabel": "validation bits per byte"})
    for name, colour in zip(MODELS, ("C0", "C2", "C1"), strict=True):
        for size, marker in zip(dict.fromkeys(run["size"] for run in runs), "os^", strict=False):
            own = [run for run in runs if (run["model"], run["size"]) == (name, size)]
            lengths = [[run for run in own if run["steps"] == n] for n in sorted({run["steps"] for run in own})]
            x, y = ([statistics.mean(run[k] for run in one) for one in lengths] for k in ("seconds", "bits_per_byte"))
            axes.semilogx(x, y, marker=marker, color=colour, label=f"{name}, {size}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.tick_params(axis="x", which="both", labelsize="x-small")
    figure.legend(loc="outside right upper", fontsize="small")
    axes.grid(alpha=0.3, which="both")
    save_picture(figure, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--steps", type=int, nargs="+", default=[450, 1800], help="Llama's")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--json", type=Path, default=Path("runs/sizes.json"), help="results; the plot goes beside it")
    args = parser.parse_args()
    results = measure(args)
    lines = ",\n".join(map(json.dumps, results["runs"]))
    args.json.write_text(f'{{"conditions": {json.dumps(results["conditions"])},\n"runs": [\n{lines}\n]}}\n')
    save_plot(results["runs"], args.json.with_suffix(".png"))
    print(report(results["runs"]))
