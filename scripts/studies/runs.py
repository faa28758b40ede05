"""What the studies share: trials that run side by side, and a results file that a rerun resumes from."""

import argparse
import json
import multiprocessing
import os
import statistics
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
import transformers

Result = dict[str, Any]


def study_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--json", type=Path, default=Path(f"runs/{name}.json"), help="results; a rerun resumes from it")
    return parser


class Runs:
    """The finished trials of a study. Every result depends on `settings`, so a resumed run must share them."""

    def __init__(self, args: argparse.Namespace, **settings: Any) -> None:
        self.path: Path = args.json
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
        software = {"device": device, "torch": torch.__version__, "transformers": transformers.__version__}
        self.conditions = self.saved_conditions = json.loads(json.dumps(software | settings))
        self.results: list[Result] = []
        if self.path.exists():
            saved = json.loads(self.path.read_text())
            self.saved_conditions, self.results = saved["conditions"], saved["runs"]
        self._refuse_a_mixture(self.saved_conditions | software)  # finished runs can be reported anywhere
        self.path.parent.mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // args.jobs)))
        self.pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
        weakref.finalize(self, self.pool.shutdown)  # left to itself, a pool's end races with the interpreter's

    def complete(self, run: Callable[[Any], Result], trials: Sequence[Any]) -> list[Result]:
        """The fields of each trial, a named tuple of plain values, together with what `run` gives for it."""
        missing = [trial for trial in dict.fromkeys(trials) if not self._find(trial)]
        if missing:
            self._refuse_a_mixture(self.saved_conditions)
        pending = {self.pool.submit(run, trial): trial for trial in missing}
        try:
            for future in as_completed(pending):
                self.results.append(pending[future]._asdict() | _rounded(future.result()))
                self._save()
        finally:
            for future in pending:
                future.cancel()
        return [result for trial in trials if (result := self._find(trial)) is not None]

    def _refuse_a_mixture(self, saved: dict[str, Any]) -> None:
        for name in saved | self.conditions:
            if saved.get(name) != self.conditions.get(name):
                difference = f"{name} {saved.get(name)}, not {self.conditions.get(name)}"
                raise SystemExit(f"{self.path} holds runs with {difference}: choose another --json")

    def _find(self, trial: Any) -> Result | None:
        return next((result for result in self.results if trial._asdict().items() <= result.items()), None)

    def _save(self) -> None:
        runs = ",\n".join(sorted(f"  {json.dumps(result)}" for result in self.results))
        draft = self.path.with_suffix(".draft")  # an interruption must not cost the finished runs
        draft.write_text(f'{{"conditions": {json.dumps(self.conditions)},\n "runs": [\n{runs}\n]}}\n')
        draft.replace(self.path)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def spread(values: Iterable[float], digits: int = 3) -> str:
    """The mean, and the lowest and highest value if there are several."""
    ordered = sorted(values)
    mean = f"{statistics.mean(ordered):.{digits}f}"
    return mean if len(ordered) == 1 else f"{mean} ({ordered[0]:.{digits}f} to {ordered[-1]:.{digits}f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
