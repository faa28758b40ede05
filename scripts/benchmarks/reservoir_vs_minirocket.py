"""The reservoir beside aeon's MiniRocket and MultiRocket-Hydra, and with parts of it taken away.

    python scripts/benchmarks/reservoir_vs_minirocket.py UCR_FOLDER OTHER_FOLDER --json FILE

A folder holds NAME_TRAIN files, each with its _TEST file beside it. The sets of the first are averaged, and those of
the second are listed. The contenders take turns on each set, already compiled, and their times are the process's CPU
time for fitting and predicting. The peers need `pip install aeon`, which the package does not, and get series padded
with zeros to one length, outside the timing. Results that are in FILE are not measured again.
"""

import argparse
import json
import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import environment

from modeling_tattention import ReservoirAttentionConfig, ReservoirAttentionEstimator
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.schema import Expected, Layout

EVERY_UNIT, LARGE = ReservoirAttentionConfig.from_preset("quick").num_units, 1024  # the first is for one channel
NO_RECURRENCE = {"group_size": 4, "input_fraction": 1, "min_leak": 1}
PEERS = {"MiniRocket": "MiniRocketClassifier", "MultiRocket-Hydra": "MultiRocketHydraClassifier"}
OURS = {"Reservoir": {}, f"Reservoir, {LARGE:,} units": {"num_units": LARGE}}
ABLATIONS: dict[str, dict[str, Any]] = {
    "No attention": {"group_size": 4, "num_memory_only_units": EVERY_UNIT},
    "No recurrence": NO_RECURRENCE,
    "The pooling alone": NO_RECURRENCE | {"num_attention_only_units": EVERY_UNIT, "context_length": 1},
}
Results = dict[str, dict[str, list[list[float]]]]  # by set and contender: [accuracy, seconds] for each seed


@cache
def splits_of(train: Path) -> list[tuple[Any, np.ndarray]]:
    """Series [channels, time] and labels, for training and for testing."""
    paths = train, train.with_name(train.name.replace("_TRAIN", "_TEST"))
    splits = [read_examples(str(path), Layout(), Expected()) for path in paths]
    return [([series.T.astype(np.float32) for series in split.inputs], np.array(split.labels)) for split in splits]


def measured(contender: str, splits: list[tuple[Any, np.ndarray]], seed: int) -> list[float]:
    lengths = {series.shape[1] for inputs, _ in splits for series in inputs}
    if contender in PEERS or len(lengths) == 1:
        splits = [(np.stack([np.pad(x, ((0, 0), (0, max(lengths) - x.shape[1]))) for x in xs]), y) for xs, y in splits]
    if contender in PEERS:
        from aeon.classification import convolution_based

        classifier = getattr(convolution_based, PEERS[contender])(random_state=seed, n_jobs=torch.get_num_threads())
    else:
        classifier = ReservoirAttentionEstimator((OURS | ABLATIONS)[contender], seed)
    start = time.process_time()
    accuracy = classifier.fit(*splits[0]).score(*splits[1])
    return [round(100 * accuracy, 3), round(time.process_time() - start, 3)]


@cache
def warm_up(contender: str, channels: int) -> None:
    inputs = np.random.default_rng(0).normal(size=(8, channels, 40)).astype(np.float32)
    measured(contender, [(inputs, np.arange(8) % 2)] * 2, 0)


def measure_all(args: argparse.Namespace, saved: dict[str, Any]) -> None:
    parts = [("archive", args.archive, [*OURS, *PEERS]), ("others", args.others, [*OURS, *PEERS])]
    for part, folder, contenders in (*parts, ("archive", args.archive, ABLATIONS)):
        for seed in range(args.seeds):
            for file in sorted(folder.glob("*_TRAIN.*")):
                results = saved[part].setdefault(file.name.partition("_TRAIN")[0], {})
                for contender in (name for name in contenders if len(results.get(name, ())) <= seed):
                    warm_up(contender, len(splits_of(file)[0][0][0]))
                    results.setdefault(contender, []).append(measured(contender, splits_of(file), seed))
                    args.json.with_suffix(".part").write_text(json.dumps(saved).replace("]]}, ", "]]},\n ") + "\n")
                    args.json.with_suffix(".part").replace(args.json)


def print_table(*rows: list[str]) -> None:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    print(head, "|---" * len(rows[0]) + "|", *body, "", sep="\n")


def print_tables(archive: Results, others: Results) -> None:
    def accuracy(contender: str, rival: str) -> list[str]:
        own, theirs = (np.array([one[name] for one in archive.values()])[..., 0] for name in (contender, rival))
        lead, by_seed = own.mean(1) - theirs.mean(1), own.mean(0)
        record = f"{sum(lead > 1e-6)}, {sum(abs(lead) <= 1e-6)}, {sum(lead < -1e-6)}"
        return [f"{own.mean():.2f} ({by_seed.min():.2f} to {by_seed.max():.2f})", record * (contender != rival)]

    seconds = {name: sum(np.mean(one[name], axis=0)[1] for one in archive.values()) for name in (*OURS, *PEERS)}
    print_table(
        ["Classifier", "Accuracy (seeds)", "Wins, ties, losses against MiniRocket", "Seconds"],
        *([name, *accuracy(name, "MiniRocket"), f"{time:.1f}"] for name, time in seconds.items()),
    )
    print_table(
        ["Data", *OURS, *PEERS],
        *([name, *(f"{np.mean(one[who], axis=0)[0]:.1f}" for who in seconds)] for name, one in others.items()),
    )
    print_table(
        ["Variant", "Accuracy (seeds)", "Wins, ties, losses against the default"],
        *([name, *accuracy(name, "Reservoir")] for name in ABLATIONS),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("others", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--json", type=Path, required=True)
    args = parser.parse_args()
    # Otherwise aeon hands all of Numba's threads back to OpenMP after each call, and so to torch.
    os.environ["NUMBA_NUM_THREADS"] = str(torch.get_num_threads())
    saved: dict[str, Any] = {"conditions": environment(torch.device("cpu")), "archive": {}, "others": {}}
    saved |= json.loads(args.json.read_text()) if args.json.exists() else {}
    measure_all(args, saved)
    if not saved["archive"]:
        raise SystemExit(f"{args.archive} holds no NAME_TRAIN files")
    print_tables(saved["archive"], saved["others"])
