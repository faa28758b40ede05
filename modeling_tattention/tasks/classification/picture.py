"""The picture of what spoke for a series' label."""

import numpy as np
import torch
from matplotlib.figure import Figure

from modeling_tattention.tasks.classification.classifier import Classifier, encode_inputs
from modeling_tattention.tasks.classification.evidence import evidence_for
from modeling_tattention.training.placement import placement
from tattention_runtime.classification.labeller import reads_text
from tattention_runtime.data.series.schema import Layout
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.plot import picture_path, save_picture

MAX_CHANNELS = 12


def plot_evidence(source: str, data: str, number: int, output: str, device: str) -> None:
    """Draws each channel over the evidence of its steps. Of many channels, it draws those that weigh most."""
    path, place, classifier = picture_path(output), placement(device), Classifier.load(source)
    config, names = classifier.model.config, [one_line(name, 24) for name in classifier.labels.names]
    if classifier.normal_labels is not None:
        raise InputError(f"{source} is a detector, whose score is no sum over steps; see tattention plot events")
    if reads_text(config) or config.pooling != "shares" or config.squash_features:
        raise InputError(f"{source} is no sum over steps: evidence needs a model of series with unsquashed shares")
    examples = classifier.read(data, Layout(), needs_labels=False)
    if number >= len(examples):
        raise InputError(f"{examples.name}: has {len(examples):,} example(s), counted from 0, so no --example {number}")
    example = examples.select([number])
    series = torch.from_numpy(encode_inputs(classifier.preprocessor, example)[0])
    found = evidence_for(place(classifier.model), series.to(classifier.model.device))

    parts, channels = found.parts.numpy(), classifier.preprocessor.channel_names or range(1, series.shape[1] + 1)
    shown = np.sort(np.argsort(-abs(parts).sum(0))[:MAX_CHANNELS])
    figure = Figure(figsize=(10, 1.5 + 1.2 * len(shown)), layout="constrained")
    limit = float(np.quantile(abs(parts[:, shown]), 0.99)) or 1.0
    for axes, channel in zip(figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0], shown, strict=True):
        axes.plot(example.inputs[0][: len(parts), channel], color="black", linewidth=0.9)
        extent = (-0.5, len(parts) - 0.5, *axes.get_ylim())
        shading = axes.imshow(parts.T[[channel]], "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", extent=extent)
        axes.set_ylabel(f"{one_line(str(channels[channel]), 16)}\n{parts[:, channel].sum():+.2f}", parse_math=False)
    against = "" if found.rival is None else f" rather than {names[found.rival]}"
    total = f"{found.prior + parts.sum():.2f}, of which {found.prior:+.2f} is for any series"
    figure.suptitle(f"{names[found.output]}{against}: {total}", parse_math=False)
    figure.supxlabel("step")
    figure.colorbar(shading, ax=figure.axes, label="against  ←  →  for", extend="both")
    save_picture(figure, path, dpi=110)
