"""The command's three training jobs at their smallest, and ways to run a script here or in a process of its own."""

import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.command import TINY
from tests.support.pairs import PAIRS, SMALL, write_pairs

ROOT = Path(__file__).parents[2]
TASKS = ("lm", "translation", "classifier")
TOKENIZER = ROOT / "tests" / "released" / "tokenizers" / "v1-char"


def job(task, folder, steps=4):
    """Arguments that end in `--set` values, so that more may follow. The data is written into `folder`."""
    if task == "lm":
        (folder / "text.txt").write_text(" ".join(source for source, _ in PAIRS))
        data = ["--train", folder / "text.txt", *TINY, "model.hidden_dropout=0.1"]
    elif task == "translation":
        source, target = write_pairs(folder, PAIRS[:40])
        data = ["--train", source, "--train-target", target, *SMALL, "training.generation_num_beams=1"]
    else:
        series = np.random.default_rng(0).normal(size=(40, 6, 2))
        rows = [json.dumps({"series": one.tolist(), "label": "ab"[int(one.sum() > 0)]}) for one in series]
        (folder / "series.jsonl").write_text("\n".join(rows))
        data = ["--train", folder / "series.jsonl", "--channels-last", "--set", "model.num_units=4"]
        data += ["training.use_cpu=true"]
    return [str(part) for part in ("train", task, "--max-steps", steps, *data)]


def script(name, *arguments):
    """What a program in scripts/ prints, run in this process."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
    return printed.getvalue()


def python(*arguments, cwd=ROOT, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout
