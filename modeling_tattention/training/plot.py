"""The loss plot of a training run, a classifier's confusion matrix, and where a picture may go."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from modeling_tattention.errors import InputError, one_line

MAX_NAMED_CLASSES = 60
PICTURE_FORMATS = (".png", ".svg", ".pdf")


def save_loss_plot(log_history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss (nats)"})
    for key, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o-")):
        entries = [entry for entry in log_history if key in entry]
        if entries:
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
            axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def save_confusion_plot(labels: np.ndarray, predicted: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Each cell is shaded by its share of the true class, and shows its count."""
    counts = np.zeros((len(names), len(names)), np.int32)
    np.add.at(counts, (labels, predicted), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    inches = 4 + 0.3 * min(len(names), MAX_NAMED_CLASSES)
    figure = Figure(figsize=(inches, inches), layout="constrained")
    title = f"accuracy {counts.trace() / len(labels):.1%} of {len(labels):,}"
    axes = figure.subplots(subplot_kw={"xlabel": "predicted", "ylabel": "true", "title": title})
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    if len(names) <= MAX_NAMED_CLASSES:
        shown = [one_line(name, 24) for name in names]
        # Without parse_math, a label with two dollar signs would be typeset as a formula.
        axes.set_xticks(range(len(names)), shown, rotation=90 if max(map(len, shown)) > 3 else 0, parse_math=False)
        axes.set_yticks(range(len(names)), shown, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size="small")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # one for every letter of another script
        figure.savefig(path, dpi=120)


def picture_path(output: str) -> Path:
    """Checked before any work, and never the name of a file that is no picture."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in PICTURE_FORMATS:
        raise InputError(f"{path}: a picture's name must end in {', '.join(PICTURE_FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder")
    return path
