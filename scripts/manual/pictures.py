"""Draws the picture on each page of docs/models/. They explain, and show no trained model.

python scripts/manual/pictures.py
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from modeling_tattention import TimeAwareEmbedding, WienerLoss

FOLDER = Path(__file__).parents[2] / "docs" / "models"
ARROW = {"arrowstyle": "-|>", "color": "0.25", "shrinkA": 3, "shrinkB": 3}


def t_attention(figure: Figure) -> None:
    dense, ours, function = figure.subplots(1, 3)
    channels, own = 6, 3
    sources = {dense: [(2, channel) for channel in range(channels)], ours: [(token, own) for token in range(3)]}
    for axes, title in ((dense, "Standard: a matrix over channels"), (ours, "T-Attention: a kernel over tokens")):
        axes.scatter(*np.meshgrid([0, 1, 2, 4], range(channels)), s=130, color="0.85")
        axes.scatter(*zip(*sources[axes], strict=True), s=130, color="C0")
        axes.scatter(4, own, s=130, color="C1")
        for source in sources[axes]:
            bend = {"connectionstyle": f"arc3,rad={-0.15 * (2 - source[0])}", "shrinkA": 7, "shrinkB": 8}
            axes.annotate("", (4, own), source, arrowprops=ARROW | bend)
        axes.set_xticks([0, 1, 2, 4], ["$x_{t-2}$", "$x_{t-1}$", "$x_t$", "$q_t$" if axes is dense else "$z_t$"])
        axes.set(title=title, yticks=[], ylabel="channels", xlim=(-0.5, 4.5), ylim=(-0.6, channels - 0.4))
        axes.spines[:].set_visible(False)
    z = np.linspace(-3, 3, 200)
    u = z / (1 + abs(z))
    function.plot(z, z, ":", color="0.4", label="at the start")
    function.plot(z, 0.3 * z + 2 * u + 2 * u**2 - 2 * u**3, color="C1", label="one that it can learn")
    function.set(title="and then a learned function", xlabel="$z_t$", ylabel="$q_t = f(z_t)$")
    function.legend(frameon=False)


def curves(figure: Figure) -> None:
    words = ["river", "stream", "shore", "bank", "loan", "money", "coin", "pebble"]
    points = [[-3, 0.2], [-2.3, 1.2], [-1, 1.3], [0.3, 0.7], [2, 1.2], [3, 0.1], [1.8, -1], [-1.2, -0.9]]
    embedding, bank = TimeAwareEmbedding(len(words), 2), torch.tensor(3)
    embedding.weight.copy_(torch.tensor(points))
    axes, start = figure.subplots(), float(embedding.phase_of(bank))
    axes.plot(*embedding(bank, torch.linspace(0, 2 * np.pi, 200)).T, color="C0")
    axes.plot(*embedding.weight.T, "o", color="C0")
    for word, (x, y) in zip(words, points, strict=True):
        offset = (9 * x, -3) if abs(x) == 3 else (0, 9 if y > 0 else -16)
        axes.annotate(word, (x, y), offset, textcoords="offset points", ha="center")
    for step, colour, context in ((-0.55, "C2", "the river bank"), (0.55, "C1", "a savings bank")):
        way = embedding(bank, torch.linspace(start, start + step, 30))
        axes.plot(*way.T, color=colour, linewidth=4, label=f"Δt = {step:+} in “{context}”")
        axes.plot(*way[-1], "D", color=colour, markersize=9)
    axes.legend(frameon=False, loc="center", bbox_to_anchor=(0.5, 0.42))
    axes.set(ylim=(-1.5, 1.7))
    axes.axis("off")


def state_space(figure: Figure) -> None:
    fixed, selective = figure.subplots(1, 2)
    back = np.arange(40)
    fixed.stem(-back, np.exp((-0.08 + 0.45j) * back).real, basefmt="0.6")
    fixed.set(title="ssm: the same weights for every text", ylabel="weight in the state")
    steps = np.full(40, 0.02)
    steps[[6, 17, 30]] = 0.3, 0.6, 0.9
    selective.stem(-back, steps * np.exp(steps - steps.cumsum()), linefmt="C1", markerfmt="C1o", basefmt="0.6")
    selective.set(title="selective_ssm: tokens with a large Δ are kept")
    for axes in (fixed, selective):
        axes.set(xlabel="tokens from the present one")


def wiener(figure: Figure) -> None:
    query, other = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))
    keys = {"k = q": query, "k is q with noise": query + 0.4 * other, "k is unrelated": other}
    metric = WienerLoss(filter_scale=1, eps=1.0)
    rows = figure.subplots(2, 3, sharey="row")
    for (title, key), signals, taps in zip(keys.items(), *rows, strict=True):
        signals.plot(query, label="q")
        signals.plot(key, "--", label="k")
        signals.set(title=title, xticks=[])
        taps.stem(np.arange(16) - 8, metric.filters(query, key), linefmt="C2", markerfmt="C2.", basefmt="0.6")
        taps.set(xlabel="lag", xticks=[-8, -4, 0, 4], title=f"WSM = {float(metric(query, key)):.2f}")
    rows[0, 0].set(ylabel="channels' values")
    rows[0, 0].legend(frameon=False, ncols=2, loc="lower right")
    rows[1, 0].set(ylabel="filter v")


def reservoir(figure: Figure) -> None:
    axes = figure.subplots()

    def box(x: float, y: float, text: str, colour: str) -> Any:
        return axes.text(x, y, text, ha="center", va="center", bbox={"boxstyle": "round,pad=0.6", "fc": colour})

    def link(start: Any, end: Any) -> None:
        axes.annotate(
            "", (0, 0.5), (1, 0.5), xycoords=end, textcoords=start, arrowprops=ARROW | {"shrinkB": 9, "shrinkA": 9}
        )

    series, readout = box(0.4, 1, "series", "white"), box(9.3, 1, "linear\nreadout", "moccasin")
    for y, gap in zip((2, 1, 0), (1, 4, 16), strict=True):
        inputs = box(2.4, y, f"values and slopes,\ndelayed by gaps of {gap}", "0.93")
        units = box(5, y, f"4 recurrent units that attend\nto steps {gap} apart", "lightblue")
        shares = box(7.5, y, "shares of steps\nabove thresholds", "0.93")
        for start, end in ((series, inputs), (inputs, units), (units, shares), (shares, readout)):
            link(start, end)
    axes.text(5, 2.6, "random, and never trained", ha="center", style="italic")
    axes.text(9.3, 2.6, "fitted", ha="center", style="italic")
    axes.set(xlim=(0, 9.8), ylim=(-0.5, 2.9))
    axes.axis("off")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    torch.set_grad_enabled(False)
    for draw in (t_attention, curves, state_space, wiener, reservoir):
        figure = Figure(figsize=(10, 3.6 if draw is wiener else 2.8), layout="constrained")
        draw(figure)
        figure.savefig(FOLDER / f"{draw.__name__.replace('_', '-')}.png", dpi=90)
