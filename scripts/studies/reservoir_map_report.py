"""The tables and the plot of reservoir_map.py."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from runs import Result, spread, table


def distinct(results: list[Result], field: str) -> list[Any]:
    return list(dict.fromkeys(result[field] for result in results))


def where(results: list[Result], **fields: Any) -> list[Result]:
    return [result for result in results if fields.items() <= result.items()]


def percent(results: list[Result]) -> str:
    return spread((100 * result["accuracy"] for result in results), 1) if results else ""


def print_tables(cells: list[Result], ablations: list[Result], timings: list[Result]) -> None:
    sizes = sorted(distinct(cells, "size"))
    for task in distinct(cells, "task"):
        rows = [
            [units, *(percent(where(cells, task=task, units=units, size=size)) for size in sizes)]
            for units in sorted(distinct(cells, "units"))
        ]
        rows.append(["Learning rate", *(where(cells, task=task, size=size)[0]["rate"] for size in sizes)])
        print(
            f"{task}, accuracy in percent\n", table(["Units", *(f"D = {size}" for size in sizes)], rows), "", sep="\n"
        )
    for task in distinct(ablations, "task"):
        rows = []
        for variant in distinct(ablations, "variant"):
            seeds = where(ablations, task=task, variant=variant)
            losses = spread(seed["loss"] for seed in seeds), spread(seed["training_losses"][0] for seed in seeds)
            rows.append([variant, f"{seeds[0]['weights']:,}", percent(seeds), *losses])
        print(table([task, "Trained weights", "Accuracy, %", "Test loss", "Training loss, first quarter"], rows), "\n")
    rows = [
        [name.replace("x", " × "), *(f"{timing['microseconds'][name]:,.0f}" for timing in timings)]
        for name in sorted(timings[0]["microseconds"], key=lambda name: name.startswith("block"))
    ]
    print(table(["Memory, units × context", *(f"µs a step, batch {timing['batch']}" for timing in timings)], rows))


def save_plot(cells: list[Result], timings: list[Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.3), layout="constrained")
    *maps, times = figure.subplots(1, 1 + len(distinct(cells, "task")))
    units, sizes = sorted(distinct(cells, "units")), sorted(distinct(cells, "size"))
    for axes, task in zip(maps, distinct(cells, "task"), strict=True):
        means = np.full((len(units), len(sizes)), np.nan)
        for row, column in np.ndindex(means.shape):
            if seeds := where(cells, task=task, units=units[row], size=sizes[column]):
                means[row, column] = 100 * np.mean([seed["accuracy"] for seed in seeds])
        image = axes.imshow(means, cmap="viridis", origin="lower", aspect="auto")
        for row, column in np.argwhere(~np.isnan(means)):
            colour = "black" if image.norm(means[row, column]) > 0.55 else "white"
            axes.text(column, row, f"{means[row, column]:.1f}", ha="center", va="center", color=colour)
        axes.set(title=f"{task}: accuracy, %", xlabel="unit size D", ylabel="units U")
        axes.set_xticks(range(len(sizes)), sizes)
        axes.set_yticks(range(len(units)), units)

    curves: dict[tuple[str, str], dict[int, float]] = {}
    for name, microseconds in timings[0]["microseconds"].items():
        kind, context = name.split("x")
        if context.isdigit():
            memory, count = kind.split()
            curves.setdefault((memory, count), {})[int(context)] = microseconds
    for (memory, count), curve in sorted(curves.items()):
        style = ("o--" if count == "1" else "o-") + ("C0" if memory == "queue" else "C1")
        times.loglog(curve.keys(), curve.values(), style, markersize=4, label=f"{memory}, U = {count}")
    times.set(title=f"Time of a step, batch {timings[0]['batch']}", xlabel="context length C", ylabel="µs")
    times.grid(alpha=0.3)
    times.legend()
    figure.savefig(path, dpi=90)
