"""The loss plot of a training run, a classifier's confusion matrix, and how any picture is saved."""

import logging
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import font_manager, get_cachedir
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from tattention_runtime.data.files import user_path
from tattention_runtime.data.sources import holds_output
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.file_list import add_to_list, listed_in

logger = logging.getLogger(__name__)

CONFUSION_FILE = "confusion_matrix.png"  # in a run's folder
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
    save_picture(figure, path)
    if path.name == CONFUSION_FILE and holds_output(path.parent):
        add_to_list(path.parent, [CONFUSION_FILE])


def holds_our_confusion_plot(folder: Path) -> bool:
    """Whether a command has drawn the confusion matrix there. Users' own pictures often have its name."""
    return CONFUSION_FILE in listed_in(folder)


def save_picture(figure: Figure, path: Path, dpi: int = 120) -> None:
    """matplotlib's font lacks many scripts, such as Chinese. Takes them from other fonts, or says why not."""
    texts = figure.findobj(Text)
    missing = {letter for text in texts for letter in text.get_text() if letter.isprintable()}
    missing -= _letters_in(font_manager.findfont(font_manager.FontProperties()), missing)
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.weight != 400, font.name)):
        is_usable = missing and font.style == "normal" and "Last" not in font.name  # Last Resort has only boxes
        if is_usable and (found := _letters_in(font.fname, missing)):
            missing -= found
            for text in texts:
                text.set_fontfamily([*text.get_fontfamily(), font.name])
    if missing:
        logger.warning(
            "%s shows boxes for %s, which no installed font has: install one that does, such as Noto Sans CJK, "
            "and delete matplotlib's list of fonts in %s",
            *(path, one_line("".join(sorted(missing)), 12), get_cachedir()),
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # one for every letter
        figure.savefig(path, dpi=dpi)


def _letters_in(font_file: str, letters: set[str]) -> set[str]:
    with suppress(OSError, RuntimeError):  # a font that is listed may have gone
        font = font_manager.get_font(font_file)
        return {letter for letter in letters if font.get_char_index(ord(letter))}
    return set()


def picture_path(output: str, any_format: bool = False) -> Path:
    """Checks before any work that a picture can be saved there, without replacing a file of another kind."""
    path = user_path(output)
    is_other = any_format and path.suffix.lower()[1:] in ("", *FigureCanvasBase.get_supported_filetypes())
    if path.suffix.lower() not in PICTURE_FORMATS and not is_other:
        raise InputError(f"{path}: a picture's name must end in {', '.join(PICTURE_FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder")
    if (path.suffix and path.is_dir()) or not os.access(path if path.is_file() else path.parent, os.W_OK):
        raise InputError(f"{path}: cannot be written as a file")
    return path
