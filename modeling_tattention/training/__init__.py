"""One run on the stock Trainer: its recipe, folder, callbacks and card."""

from pathlib import Path

CONFUSION_FILE = "confusion_matrix.png"  # in a run's folder; named here, where no torch is needed to read it


def holds_our_confusion_plot(folder: Path) -> bool:
    """`evaluate` draws it after the run, and users' own pictures often have its name. Ours are square, at 120 dpi."""
    try:
        with (folder / CONFUSION_FILE).open("rb") as file:
            header = file.read(256)
    except OSError:
        return False
    return not header or (header[16:20] == header[20:24] and b"pHYs" + round(120 / 0.0254).to_bytes(4) in header)
