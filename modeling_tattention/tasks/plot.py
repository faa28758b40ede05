"""The loss plot of a training run."""

from pathlib import Path

from matplotlib.figure import Figure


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
