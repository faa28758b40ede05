"""Runs every benchmark against its peer, and gives one table, a JSON file for each, and plots against length.

    python scripts/benchmarks/suite.py [--output FOLDER] [--device cuda --dtype bfloat16]

Each benchmark has a process of its own, and the compiler starts from an empty cache. A benchmark whose file is already
in the output folder is not run again. It takes about 7 minutes. Memory is the peak of a call's tensors, weights
aside. FLOPs include element-wise work, and the full square of scores on both sides.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from measure import LENGTHS, Row, add_device_options, rows_table

BENCHMARKS = "mixer_vs_llama", "model_vs_llama", "wiener_attention", "seq2seq_vs_marian"
# Where the time goes, by torch's profiler. The first entry that is part of a row's name counts.
BOUNDS = {
    "Mixer, `": "SDPA, then the basis's arithmetic",
    "Mixer": "SDPA, which the peer runs too",
    "Block": "the MLP's products",
    "control": "the MLP's and attention's products",
    "compiled": "the same products, which compiling leaves as they are",
    "second run": "having half of each core",
    "`base`, `generate": "reading the weights",
    "`generate": "the number of calls",
    "beam search": "the number of calls",
    "training step": "the products, then the features and the wider heads",
    "per pair": "a transform for every pair",
    "as published": "a transform for every pair",
    "Wiener": "SDPA on wider heads, then the features",
    "forward and backward": "the MLP's products",
}


def run(name: str, result: Path, args: argparse.Namespace, compiler_cache: str) -> None:
    command = [sys.executable, str(Path(__file__).with_name(f"{name}.py"))]
    command += ["--device", args.device, "--dtype", args.dtype, "--json", str(result)]
    print(f"running {name}", file=sys.stderr)
    subprocess.run(command, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": compiler_cache}, stdout=sys.stderr)


def curves_of(rows: list[Row]) -> dict[str, list[Row]]:
    by_work = defaultdict(list)
    for row in rows:
        if row["length"] and not row["compiled"]:
            by_work[row["work"]].append(row)
    return {work: own for work, own in by_work.items() if {row["length"] for row in own} >= set(LENGTHS)}


def plot(curves: dict[str, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    (times, ratios), (memory, key) = figure.subplots(2, 2)
    for index, (work, rows) in enumerate(curves.items()):
        column = {name: [row[name] for row in sorted(rows, key=lambda row: row["length"])] for name in rows[0]}
        lengths, colour = column["length"], f"C{index}"
        for axes, unit in ((times, "ms"), (memory, "mb")):
            axes.loglog(lengths, column[f"ours_{unit}"], ".-", lengths, column[f"peer_{unit}"], ":", color=colour)
        ratios.loglog(lengths, column["ratio"], ".-", color=colour, label=f"{work} / {rows[0]['peer']}")
        ratios.fill_between(lengths, column["ratio_q1"], column["ratio_q3"], color=colour, alpha=0.15)
    ratios.axhline(1, color="black", linewidth=0.8)
    ratios.set_yticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    for axes, label in ((times, "ms"), (ratios, "our time over the peer's, with quartiles"), (memory, "peak MB")):
        axes.minorticks_off()
        axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
        axes.set(xlabel="tokens", ylabel=label)
        axes.grid(alpha=0.3)
    key.axis("off")
    key.legend(*ratios.get_legend_handles_labels(), loc="center", title="Solid: ours. Dotted: the peer.")
    figure.savefig(path, dpi=85)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    add_device_options(parser)
    args = parser.parse_args()

    rows, failed = [], []
    with tempfile.TemporaryDirectory() as compiler_cache:
        for name in args.only:
            result = args.output / f"{name}.json"
            if not result.exists():
                run(name, result, args, compiler_cache)
            if not result.exists():
                failed.append(name)
                continue
            saved = json.loads(result.read_text())
            if any(saved["conditions"][option] != getattr(args, option) for option in ("device", "dtype")):
                raise SystemExit(f"{result} is from another device or dtype: choose another --output")
            rows += saved["rows"]

    curves = curves_of(rows)
    if curves:
        plot(curves, args.output / "lengths.png")
    single = [row for row in rows if row not in curves.get(row["work"], ())]
    print(rows_table(single, lambda work: next((BOUNDS[part] for part in BOUNDS if part in work), "")))
    if failed:
        raise SystemExit(f"these benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
