"""What a comparison's runs say: a summary, a table and a plot."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from scipy import stats

from modeling_tattention.tasks.comparison.contenders import OURS, REFERENCE
from modeling_tattention.tasks.comparison.ladder import Point, arrival
from tattention_runtime.plot import save_picture

Run = dict[str, Any]
SIGNIFICANCE = 0.05
COUNTS = "counts"


def points(runs: list[Run]) -> list[Point]:
    return [Point(run["steps"], run["seconds"], run["bits_per_byte"]) for run in runs]


def summarise(runs: list[Run], reference_steps: int, counts: dict[str, float] | None = None) -> dict[str, Any]:
    """Returns each model's longest run, and its time to the final loss of the reference with the same seed."""
    references = [run for run in runs if run["model"] == REFERENCE]
    models: dict[str, Any] = {}
    for name in dict.fromkeys(run["model"] for run in runs):
        by_seed = [[run for run in runs if (run["model"], run["seed"]) == (name, peer["seed"])] for peer in references]
        longest = [max(own, key=lambda run: run["steps"]) for own in by_seed]
        arrivals = [arrival(points(own), peer["bits_per_byte"]) for own, peer in zip(by_seed, references, strict=True)]
        times = [found.seconds for found in arrivals if found] if all(arrivals) else []
        models[name] = {field: longest[0][field] for field in ("weights", "table_weights", "steps", "tokens", "bf16")}
        models[name] |= {field: _spread([run[field] for run in longest]) for field in ("bits_per_byte", "seconds")}
        models[name] |= {
            "seconds_to_reference": _spread(times),
            "share_of_reference_time": _spread(
                [time / peer["seconds"] for time, peer in zip(times, references, strict=False)]
            ),
            "time_is_upper_bound": any(found and found.is_bound for found in arrivals),
        }
    for name in models.keys() - {OURS}:
        pairs = {
            field: (models[OURS][field], models[name][field]) for field in ("bits_per_byte", "seconds_to_reference")
        }
        models[name]["is_within_noise"] = {field: _is_within_noise(*pair) for field, pair in pairs.items()}
    return {"reference_steps": reference_steps, "seeds": len(references), "models": models, "counts": counts}


def _spread(values: list[float]) -> dict[str, Any] | None:
    if not values:
        return None
    return {"mean": round(statistics.mean(values), 4), "values": [round(value, 4) for value in values]}


def _is_within_noise(ours: dict[str, Any] | None, other: dict[str, Any] | None) -> bool | None:
    """Whether a t-test over the seeds finds no difference from our model. None means too few seeds to tell."""
    if not (ours and other and len(ours["values"]) > 1):
        return None
    moments = [(side["mean"], statistics.stdev(side["values"]) or 1e-9, len(side["values"])) for side in (ours, other)]
    return bool(stats.ttest_ind_from_stats(*moments[0], *moments[1]).pvalue > SIGNIFICANCE)


def table(summary: dict[str, Any]) -> str:
    def shown(spread: dict[str, Any], digits: int) -> str:
        mean, low, high = (f"{x:,.{digits}f}" for x in (spread["mean"], min(spread["values"]), max(spread["values"])))
        return mean if summary["seeds"] == 1 else f"{mean} ({low} to {high})"

    rows, notes = [["Model", "Weights", "Steps", "Seconds", "Bits per byte", f"Time to {REFERENCE}'s loss"]], []
    for name, model in summary["models"].items():
        table_weights, share = model["table_weights"], model["share_of_reference_time"]
        weights = f"{(model['weights'] - table_weights) / 1e6:.2f}M" + f" + {table_weights / 1e6:.1f}M" * (
            table_weights > 0
        )
        time = "at most " * model["time_is_upper_bound"] + shown(share, 2) if share else "not reached"
        seconds = f"{model['seconds']['mean']:,.0f}" + ", bf16" * model["bf16"]
        rows.append([name, weights, f"{model['steps']:,}", seconds, shown(model["bits_per_byte"], 3), time])
        measures = {"bits_per_byte": "bits per byte", "seconds_to_reference": "time"}
        if close := [words for field, words in measures.items() if model.get("is_within_noise", {}).get(field)]:
            notes.append(f"In {' and in '.join(close)}, the difference between {OURS} and {name} is within the noise.")
    if counts := summary.get("counts"):
        reference, score = summary["models"][REFERENCE], counts["bits_per_byte"]
        is_there = score <= reference["bits_per_byte"]["mean"]
        time = f"{counts['seconds'] / reference['seconds']['mean']:.2f}" if is_there else "not reached"
        rows.append([COUNTS, "", "", f"{counts['seconds']:,.0f}", f"{score:.3f}", time])
        for name, model in summary["models"].items():
            if model["bits_per_byte"]["mean"] >= score:
                notes.append(f"{name} has not passed the {COUNTS}: its loss needs no network.")
    if summary["seeds"] == 1:
        notes.append("One seed cannot tell a difference from noise: pass --seeds 2 or more.")
    if any(model["table_weights"] for model in summary["models"].values()):
        notes.insert(0, "Weights after a + are in a table of n-grams, of which a token reads two rows.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    head, *body = (f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    return "\n".join([head, "|" + "".join("-" * (width + 2) + "|" for width in widths), *body, "", *notes]).rstrip()


def save_plot(runs: list[Run], summary: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "seconds of training", "ylabel": "validation bits per byte"})
    for index, name in enumerate(summary["models"]):
        own, colour = [run for run in runs if run["model"] == name], f"C{index}"
        for run in own:
            # The curve is from a sample of the text. Its end is moved onto the score of the whole.
            _, seconds, scores = zip(*run["curve"], strict=True)
            scores = tuple(score + run["bits_per_byte"] - scores[-1] for score in scores)
            axes.plot(seconds, scores, color=colour, linewidth=0.8, alpha=0.4)
        ends = [run["seconds"] for run in own], [run["bits_per_byte"] for run in own]
        axes.plot(*ends, "o", color=colour, label=name.replace("$", r"\$"))
    goal = summary["models"][REFERENCE]["bits_per_byte"]["mean"]
    axes.axhline(goal, color="C0", linestyle=":")
    final = [run["bits_per_byte"] for run in runs]
    if counts := summary.get("counts"):
        axes.plot(counts["seconds"], counts["bits_per_byte"], "s", color="grey", label=COUNTS)
        final.append(counts["bits_per_byte"])
    axes.set(xlim=(0, None), ylim=(0.98 * min(final), max(1.15 * goal, 1.01 * max(final))))
    axes.legend(title="A dot ends a whole run")
    axes.grid(alpha=0.3)
    save_picture(figure, path)
