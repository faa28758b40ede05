"""The tables and the plot of the study of mixers."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from runs import Result, spread, table
from sweep import named


def language_table(final: dict[str, list[Result]], token_seconds: dict[str, float]) -> str:
    ranked = sorted(final.items(), key=lambda item: np.mean([result["loss"] for result in item[1]]))
    rows = [
        (
            named(name),
            f"{own[0]['weights']:,}",
            f"{own[0]['rate']:g}",
            spread(result["bits_per_byte"] for result in own),
            f"{1e6 * token_seconds[name]:.0f}",
        )
        for name, own in ranked
    ]
    return table(("Mixer", "Weights", "Rate", "Test bits per byte", "µs a token"), rows)


def recall_table(best: dict[tuple[str, int], Result]) -> str:
    names, lengths = (list(dict.fromkeys(part)) for part in zip(*best, strict=True))
    rows = [
        (named(name), *("{accuracy:.1%} after {steps}".format(**best[name, length]) for length in lengths))
        for name in names
    ]
    return table(("Mixer", *(f"{length} tokens: accuracy, steps" for length in lengths)), rows)


def plot_curves(groups: dict[str, dict[str, list[Result]]], token_seconds: dict[str, float], path: Path) -> None:
    """A row for each group: the same validation curves, as the mean over the seeds, against tokens and time."""
    groups = {title: final for title, final in groups.items() if final}
    colours = {name: f"C{index}" for index, name in enumerate(next(iter(groups.values())))}
    figure = Figure(figsize=(10, 3.8 * len(groups)), layout="constrained")
    rows = figure.subplots(len(groups), 2, sharey="row", squeeze=False)
    for (title, final), (by_tokens, by_time) in zip(groups.items(), rows, strict=True):
        for name, own in final.items():
            tokens, _, bits = np.mean([result["curve"] for result in own], axis=0).T[:, 1:]
            by_tokens.plot(tokens / 1e6, bits, ".-", color=colours[name], label=name)
            by_time.plot(tokens * token_seconds[name], bits, ".-", color=colours[name])
        by_tokens.set(xlabel="million tokens", ylabel="validation bits per byte", title=title)
        by_time.set(xlabel="seconds of training", title=title)
        by_tokens.legend(fontsize="small")
    for axes in rows.flat:
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=90)
