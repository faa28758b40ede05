"""What the benchmarks' rows report."""

import argparse
import runpy
from pathlib import Path

import torch


def test_peak_memory_leaves_out_what_only_the_first_call_allocates():
    timed_rows = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/measure.py"))["timed_rows"]
    optimizer_state = []

    def step():
        if not optimizer_state:
            optimizer_state.append(torch.zeros(10_000))
        torch.zeros(250)

    calls = {"ours": step, "peer": lambda: torch.zeros(250)}
    (row,) = timed_rows("work", "peer", calls, argparse.Namespace(device="cpu", rounds=2))
    assert row["ours_mb"] == row["peer_mb"] == 0.001
