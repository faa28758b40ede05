"""The reservoir's time and memory for long series, for many series, and on a live stream.

    python scripts/benchmarks/reservoir_at_scale.py BasicMotions_TRAIN.ts --json FILE

Each size is fitted and predicted in a process of its own, with the defaults, on sines in noise. The stream is the
_TEST file beside the given one, with its series joined end to end. Results that are in FILE are not measured again.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import environment
from reservoir_vs_minirocket import print_table, splits_of

from modeling_tattention import ReservoirAttentionEstimator
from modeling_tattention.tasks.classification.classifier import load_labeller
from tattention_runtime.classification.predict import classify_stream
from tattention_runtime.data.series.schema import Layout

SIZES = [(32, 10_000), (32, 100_000), (10_000, 50), (100_000, 50)]  # series, steps
WINDOWS, STRIDE = (100, 50, 25), 5


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def fitted_and_predicted(count: int, length: int) -> list[float]:
    """Seconds to fit and to predict, how far the peak memory rose, and the accuracy on as many new series."""
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    angles = (0.3 + 0.1 * labels[:, None]) * np.arange(length) + random.uniform(0, 7, (2, count, 1))
    train, test = (np.sin(angles) + random.normal(size=angles.shape)).astype(np.float32)
    estimator = ReservoirAttentionEstimator(random_state=0).fit(train[:4, :20], labels[:4])
    before, start = peak_mb(), time.process_time()
    estimator.fit(train, labels)
    middle, accuracy = time.process_time(), estimator.score(test, labels)
    return [middle - start, time.process_time() - middle, peak_mb() - before, 100 * accuracy]


def streamed(train: Path, window: int) -> list[float]:
    """Of the windows that lie within one series: their number and accuracy. And milliseconds for any window."""
    training, (series, labels) = splits_of(train)
    owners = np.repeat(range(len(series)), [one.shape[1] for one in series])
    lines = [",".join(map(str, step)) for one in series for step in one.T]
    with tempfile.TemporaryDirectory() as folder:
        ReservoirAttentionEstimator(random_state=0).fit(*training).save_pretrained(folder)
        stream = classify_stream(load_labeller(folder, "cpu"), lines, Layout(window=window, stride=STRIDE))
        first, start = next(stream), time.process_time()
        results = [first, *stream]
        milliseconds = 1e3 * (time.process_time() - start) / (len(results) - 1)
    within = [one for one in results if owners[one["start"]] == owners[one["end"] - 1]]
    return [len(within), 100 * np.mean([one["label"] == labels[owners[one["start"]]] for one in within]), milliseconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    saved: dict[str, Any] = {"conditions": environment(torch.device("cpu"))}
    saved |= json.loads(args.json.read_text()) if args.json.exists() else {}

    def row(name: str, digits: list[int], *job: Any) -> list[str]:
        if name not in saved:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                saved[name] = [round(float(figure), 2) for figure in process.submit(*job).result()]
            args.json.write_text(json.dumps(saved).replace('], "', '],\n "') + "\n")
        return [name, *(f"{figure:,.{places}f}" for figure, places in zip(saved[name], digits, strict=True))]

    print_table(
        ["Window", "Windows within one series", "Accuracy", "ms for each"],
        *(row(f"{window} steps", [0, 1, 0], streamed, args.train, window) for window in WINDOWS),
    )
    print_table(
        ["Data", "Fit, s", "Predict, s", "Added peak memory, MB", "Accuracy"],
        *(row("{:,} series of {:,} steps".format(*size), [1, 1, 0, 1], fitted_and_predicted, *size) for size in SIZES),
    )
