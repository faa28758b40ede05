"""The T-Attention paper's Tables 1 and 2: a tiny CNN on CIFAR-10, after one global transform of the colours.

    python scripts/studies/colour.py FILE.npz

The file holds x_train and x_test [images, 32, 32, 3] in uint8, and y_train and y_test. For the paper's settings, give
all of CIFAR-10 and --size 32. The paper does not say what reaches its network, so every transform is tried three ways.

The published runs have 4,000 training and 2,000 test images, shrunk to 16 × 16, so only the order of their accuracies
compares with the paper's. Each takes 64 epochs of Adam in batches of 64. The rate, for each reading, is the best of six
for unchanged images, on a fifth of the training images. An arrow marks a difference from no change, by a t-test paired
by seed, at a false discovery rate of 5% in its column. It takes about 20 minutes on one core.

The paper's order is most like ours when colours run up to 255 and are clipped at 0, so the input's scale may explain
much of its table. Negative matrices give chance only if the result is clipped, which makes every image black.
"""

import argparse
import statistics
import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from colour_network import LAYERS, SIZE_MULTIPLE, Networks, in_patch_order
from colour_transforms import TRANSFORMS, UNCHANGED
from matplotlib.figure import Figure
from runs import Result, Runs, study_parser, table
from scipy import stats
from torch import Tensor

from modeling_tattention.training.devices import clock

VALUES_AT_ONCE = 1 << 27  # of the images of the seeds that train together
FALSE_DISCOVERIES = 0.05

# Table 1 of Yang, Hou and Chen, in percent. We take its nine "random sets" to be from [0, 1], and give their mean.
PAPER = {UNCHANGED: 54.10, "random [0, 1]": 60.23, "random [0, 2]": 57.36, "random [1, 2]": 56.03}
PAPER |= {"random [-1, 1]": 62.99, "random [-2, 2]": 59.52, "random [-1, 0]": 10.00, "random [-2, 0]": 10.00}
PAPER |= {"random [0, 5]": 55.09, "random [0, 10]": 50.21, "random [-10, 10]": 56.62, "random [0, 0.01]": 63.66}
PAPER |= {"Sobel-X": 57.14, "Sobel-Y": 36.78, "Laplacian": 56.04, "sharpening": 56.23, "blur": 58.89}
PAPER |= {"Gaussian blur": 58.34, "high-pass": 55.10, "low-pass": 64.60, "motion blur": 58.74, "edge enhance": 57.80}


def standardised(colours: Tensor, num_training: int) -> Tensor:
    """Each channel to mean 0 and variance 1 over the training images, which undoes any scale and offset."""
    channels = colours[:num_training].flatten(0, -2).unbind(-1)
    mean, deviation = (torch.stack([measure(channel) for channel in channels]) for measure in (torch.mean, torch.std))
    return (colours - mean) / deviation.clamp(min=1e-6)


# What the network is given, from the transformed colours and the number of training images among them.
INPUTS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "clipped to [0, 1]": lambda colours, _: colours.clamp(0, 1),
    "× 255, clipped at 0": lambda colours, _: (255 * colours).clamp(min=0),
    "standardised": standardised,
}


class Settings(NamedTuple):
    size: int
    epochs: int
    batch: int
    seeds: int


class Trial(NamedTuple):
    transform: str
    inputs: str
    rate: float
    searching: bool  # scored on a fifth of the training images, so that the test images never choose a rate


class Data(NamedTuple):
    colours: Tensor  # [training and then test images, pixels in patch order, 3]
    labels: Tensor
    num_training: int


@lru_cache(maxsize=1)
def read_images(path: Path, size: int) -> Data:
    with np.load(path) as arrays:
        if missing := {"x_train", "y_train", "x_test", "y_test"} - set(arrays):
            raise SystemExit(f"{path} lacks {', '.join(sorted(missing))}")
        images, labels = (np.concatenate((arrays[f"{name}_train"], arrays[f"{name}_test"])) for name in "xy")
        num_training = len(arrays["y_train"])
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3:
        raise SystemExit(f"{path} must hold uint8 images [images, height, width, 3], not {images.dtype} {images.shape}")
    if labels.size != len(images) or not np.isin(labels, range(LAYERS[-1][1])).all():
        raise SystemExit(f"{path} must hold one label from 0 to {LAYERS[-1][1] - 1} for each image")
    order = torch.arange(len(images))  # shuffled, since a file sorted by class would leave classes out of the search
    order[:num_training] = torch.randperm(num_training, generator=torch.Generator().manual_seed(0))
    shrunk = F.adaptive_avg_pool2d(torch.from_numpy(images)[order].permute(0, 3, 1, 2).float(), size) / 255
    return Data(
        in_patch_order(shrunk.permute(0, 2, 3, 1)), torch.from_numpy(labels).long().view(-1)[order], num_training
    )


@lru_cache(maxsize=1)
def transformed(path: Path, size: int, name: str, *seed: int) -> Tensor:
    return TRANSFORMS[name].apply(read_images(path, size).colours, *seed)


def run(path: Path, settings: Settings, trial: Trial) -> Result:
    """The accuracy for each seed. A seed gives the starting weights, the order of the images and any random matrix."""
    started, data = clock(), read_images(path, settings.size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    split = data.num_training * 4 // 5 if trial.searching else data.num_training
    scored = slice(split, data.num_training if trial.searching else None)
    labels, is_random = data.labels.to(device), TRANSFORMS[trial.transform].is_random

    @lru_cache(maxsize=1)
    def inputs(*seed: int) -> Tensor:
        return INPUTS[trial.inputs](transformed(path, settings.size, trial.transform, *seed), split)

    accuracies, together = [], max(1, VALUES_AT_ONCE // data.colours.numel())
    for first in range(0, settings.seeds, together):
        seeds = range(first, min(first + together, settings.seeds))
        images = torch.stack([inputs(seed) if is_random else inputs() for seed in seeds]).to(device)
        networks = Networks(seeds).to(device)
        networks.fit(images, labels[:split], settings.epochs, settings.batch, trial.rate)
        accuracies += networks.accuracies(images[:, scored], labels[scored])
    return {"accuracies": accuracies, "seconds": clock() - started}


def study(args: argparse.Namespace) -> list[Result]:
    """Each kind of input keeps the best rate for unchanged images, so that no gain is over an untuned baseline."""
    settings = Settings(args.size, args.epochs, args.batch, args.seeds)
    data = read_images(args.file, args.size)
    counts = {"training_images": data.num_training, "test_images": len(data.labels) - data.num_training}
    runs = Runs(args, **settings._asdict(), **counts, labels_crc32=zlib.crc32(data.labels.numpy().tobytes()))
    run_trial, rates = partial(run, args.file, settings), dict.fromkeys(INPUTS, args.rates[0])
    for inputs in INPUTS if len(args.rates) > 1 else ():
        search = runs.complete(run_trial, [Trial(UNCHANGED, inputs, rate, True) for rate in args.rates])
        rates[inputs] = max(search, key=lambda result: sum(result["accuracies"]))["rate"]
    names = dict.fromkeys([UNCHANGED, *args.transforms])
    return runs.complete(run_trial, [Trial(name, inputs, rates[inputs], False) for name in names for inputs in INPUTS])


def percentages(results: list[Result], inputs: str) -> dict[str, np.ndarray]:
    """Test accuracy by transform, in the table's order, for each seed."""
    own = {result["transform"]: result for result in results if result["inputs"] == inputs and not result["searching"]}
    return {name: 100 * np.array(own[name]["accuracies"]) for name in TRANSFORMS if name in own}


def verdicts(scores: dict[str, np.ndarray]) -> dict[str, int]:
    """1 for a gain over unchanged images, -1 for a loss and 0 for neither.

    A t-test paired by seed, corrected for the number of transforms by Benjamini and Hochberg's rule.
    """
    gains = {name: own - scores[UNCHANGED] for name, own in scores.items() if name != UNCHANGED}
    errors = {name: max(gain.std(ddof=1) / len(gain) ** 0.5, 1e-9) for name, gain in gains.items()}
    chances = [2 * stats.t.sf(abs(gain.mean()) / errors[name], len(gain) - 1) for name, gain in gains.items()]
    corrected = stats.false_discovery_control(chances) if chances else []
    return {UNCHANGED: 0} | {
        name: int(np.sign(gain.mean())) if chance < FALSE_DISCOVERIES else 0
        for (name, gain), chance in zip(gains.items(), corrected, strict=True)
    }


def results_table(results: list[Result]) -> str:
    columns = [percentages(results, inputs) for inputs in INPUTS]
    rows = {name: [f"{PAPER[name]:.1f}" if name in PAPER else ""] for name in columns[0]}
    for scores in columns:
        for name, verdict in verdicts(scores).items():
            mark = {1: " ↑", 0: "", -1: " ↓"}[verdict]
            rows[name].append(f"{scores[name].mean():.1f} ± {scores[name].std(ddof=1):.1f}{mark}")
    if len(shared := [name for name in PAPER if name in rows]) > 2:
        theirs = [PAPER[name] for name in shared]
        agreements = [stats.spearmanr(theirs, [scores[name].mean() for name in shared])[0] for scores in columns]
        rows["*rank correlation with the paper*"] = ["", *(f"{agreement:.2f}" for agreement in agreements)]
    rates = {result["inputs"]: result["rate"] for result in results if not result["searching"]}
    rows["*learning rate*"] = ["", *(f"{rates[inputs]:g}" for inputs in INPUTS)]
    return table(("Transform", "Paper", *INPUTS), ([name, *cells] for name, cells in rows.items()))


def plot(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    for axes, inputs in zip(figure.subplots(1, len(INPUTS), sharex=True, sharey=True), INPUTS, strict=True):
        scores = percentages(results, inputs)
        for row, (name, verdict) in enumerate(verdicts(scores).items()):
            colour = {1: "tab:blue", 0: "dimgrey", -1: "tab:red"}[verdict]
            axes.plot(scores[name], [row] * len(scores[name]), ".", color=colour, alpha=0.7)
        axes.axvline(statistics.mean(scores[UNCHANGED]), color="black", linewidth=0.8)
        axes.set_yticks(range(len(scores)), list(scores), fontsize=8)
        axes.set(title=inputs, xlabel="Test accuracy, %", ylim=(len(scores), -1))
        axes.grid(alpha=0.25)
    figure.suptitle("A dot for each seed. Blue: better than no change (the line). Red: worse.", fontsize=10)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = study_parser(__doc__, "colour")
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, default=16, help="that the images are shrunk to")
    for name, default in {"epochs": 64, "batch": 64, "seeds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1])
    parser.add_argument("--transforms", nargs="+", choices=TRANSFORMS, default=list(TRANSFORMS), metavar="NAME")
    args = parser.parse_args()
    if args.size <= 0 or args.size % SIZE_MULTIPLE:
        parser.error(f"--size must be a positive multiple of {SIZE_MULTIPLE}")
    if args.seeds < 2:
        parser.error("--seeds must be at least 2, to tell a gain from noise")
    if not args.file.is_file():
        parser.error(f"{args.file} is not a file")
    results = study(args)
    plot(results, args.json.with_suffix(".png"))
    print(results_table(results))


if __name__ == "__main__":
    main()
