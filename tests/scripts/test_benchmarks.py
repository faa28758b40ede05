"""What the benchmarks' rows report."""

import argparse
import json
import runpy
from pathlib import Path

import pytest
import torch

from tests.support.jobs import ROOT, python, script

TINY = [
    "--shape",
    2,
    8,
    "--rounds",
    2,
    "--set",
    "model.hidden_size=32",
    "model.num_hidden_layers=1",
    "model.ngram_rows=97",
]
TINY += ["model.num_attention_heads=2", "model.vocab_size=64", "model.match_reach=16"]


@pytest.fixture
def gpu():
    return argparse.Namespace(**runpy.run_path(str(ROOT / "scripts/benchmarks/gpu.py")))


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


def test_the_steps_rows_reach_the_file_also_from_a_part_that_runs_out_of_time(gpu, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    printed = script("benchmarks/training_step.py", "--device", "cpu", "--presets", "quick", *TINY)
    tests = "t.py::a[x y] PASSED [ 50%]\n[gw1] [ 75%] FAILED t.py::b[1] \nFAILED t.py::b[1] - assert 0"
    parts = [
        gpu.Part("tests", 100, ["-c", f"print({tests!r}); exit(1)"]),
        gpu.Part("eager", 100, ["-c", f"print({printed!r})"]),
    ]
    gpu.measure(parts, 600, tmp_path / "gpu.json")
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert (saved["tests"]["status"], saved["tests"]["failures"]) == ("failed", ["t.py::b[1]"])
    assert saved["tests"]["outcomes"] == {"passed": 1, "failed": 1}
    assert [(row["model"], row["ratio"] > 0) for row in saved["eager"]["rows"]] == [("default", True), ("plain", True)]
    assert saved["eager"]["conditions"]["autocast"] == "torch.bfloat16"

    endless = gpu.Part("compiled", 1, ["-S", "-c", f"print({printed!r}); import threading; threading.Event().wait()"])
    stopped = gpu.measure([endless], 2, tmp_path / "gpu.json")["compiled"]
    assert (stopped["status"], stopped["rows"]) == ("out of time", saved["eager"]["rows"])


@pytest.mark.slow
def test_the_command_for_a_gpu_runs_all_its_parts(tmp_path):
    options = "--device", "cpu", "--workers", 1, "--tests", "tests/training/test_plot.py", "tests/contract/test_gpu.py"
    options += "--presets", "quick", "base", "--output", tmp_path / "gpu.json", "--steps", "--backend", "eager", *TINY
    python("scripts/benchmarks/gpu.py", *options, CUDA_VISIBLE_DEVICES="")
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert saved["tests"]["outcomes"].keys() == {"passed", "skipped"}
    assert len(saved["eager"]["rows"]) == len(saved["compiled"]["rows"]) == 4
