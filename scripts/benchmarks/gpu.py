"""Runs the GPU tests, and times a training step against Llama's, within a budget. Writes one JSON file.

    python scripts/benchmarks/gpu.py [--output FILE] [--budget SECONDS]

Each part has a process of its own and a share of the time that is left. One that fails or runs out of time is recorded
so, with what it had finished, and the next one starts. The file names the hardware, and holds no data of yours.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PRESETS = ["quick", "paper", "base"]
TESTS = ["tests/kernels/cuda", "tests/contract/test_gpu.py"]
VERDICT = "(?P<outcome>PASSED|FAILED|ERROR|SKIPPED)"
OUTCOMES = (
    rf"^\[gw\d+\] .*?{VERDICT} (?P<test>.+?) *$",
    rf"^(?P<test>\S+::.+?) {VERDICT}\b",
)  # with workers, and without


class Part(NamedTuple):
    name: str
    share: float  # of the budget
    arguments: list[str]  # Python's


def parts_of(args: argparse.Namespace) -> list[Part]:
    """The most telling part comes first. A slow compiler, which comes last, can cost no other."""
    steps = [str(Path(__file__).resolve().with_name("training_step.py")), "--device", args.device, *args.steps]
    workers = f"--numprocesses={args.workers}", "--dist=worksteal"  # the tests that compile stand side by side
    tests = ["-m", "pytest", "--verbose", "--tb=line", "--color=no", *workers, *args.tests]
    return [
        Part("eager", 0.25, [*steps, "--presets", *args.presets]),
        Part("tests", 0.4, tests),
        Part("compiled", 0.35, [*steps, "--compiled", "--presets", *args.presets]),
    ]


def run(part: Part, seconds: float) -> dict[str, Any]:
    """Returns how the part ended and what it printed, which is in a file so that a kill loses none of it."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [sys.executable, "-u", *part.arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(seconds) else "finished"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with suppress(ProcessLookupError, PermissionError):  # with the workers of pytest or of the compiler
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            process.wait()
        log.seek(0)
        printed = log.read().replace(str(ROOT), ".").replace(str(Path.home()), "~")
    result = {"status": status, "seconds": round(time.monotonic() - started, 1)}
    result |= outcomes_in(printed) if part.name == "tests" else records_in(printed)
    return result if status == "finished" else result | {"last_output": printed[-3000:]}


def outcomes_in(printed: str) -> dict[str, Any]:
    matches = [match for pattern in OUTCOMES for match in re.finditer(pattern, printed, re.MULTILINE)]
    outcomes = {match["test"]: match["outcome"].lower() for match in matches}
    failures = [name for name, outcome in outcomes.items() if outcome in ("failed", "error")]
    return {"outcomes": Counter(outcomes.values()), "failures": failures}


def records_in(printed: str) -> dict[str, Any]:
    """Joins the JSON lines of training_step.py."""
    records: dict[str, Any] = {"rows": []}
    for line in re.findall(r'^\{".*\}$', printed, re.MULTILINE):
        record = json.loads(line)
        records |= record | {"rows": records["rows"] + record.get("rows", [])}
    return records


def summary(name: str, result: dict[str, Any]) -> str:
    lines = [f"{name}: {result['status']} after {result['seconds']:.0f} s"]
    lines += [f"  {count} {outcome}" for outcome, count in result.get("outcomes", {}).items()]
    for row in result.get("rows", ()):
        figures = row.get("error") or "{ours_ms:.1f} ms, {ratio:.2f} of Llama's {peer_ms:.1f}".format(**row)
        lines.append(f"  {row['preset']}, {row['model']}: {figures}")
    return "\n".join(lines)


def measure(parts: list[Part], budget: float, output: Path) -> dict[str, Any]:
    """Writes the file anew after each part, so that Ctrl-C leaves what has ended."""
    end, results = time.monotonic() + budget, {}
    output.parent.mkdir(parents=True, exist_ok=True)
    for index, part in enumerate(parts):
        seconds = max(0, end - time.monotonic()) * part.share / sum(later.share for later in parts[index:])
        print(f"running {part.name}, for at most {seconds:.0f} s", file=sys.stderr)
        results[part.name] = result = run(part, seconds)
        if refusal := result.get("refusal"):
            raise SystemExit(refusal)
        output.write_text(json.dumps({"budget_seconds": budget} | results, indent=1) + "\n")
        print(summary(part.name, result), flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--budget", type=float, default=570, metavar="SECONDS", help="for all parts together")
    parser.add_argument("--device", default="auto", help="default: the GPU")
    parser.add_argument("--presets", nargs="+", default=PRESETS, choices=PRESETS)
    parser.add_argument("--tests", nargs="+", default=TESTS, help="what pytest runs")
    parser.add_argument("--workers", type=int, default=min(6, (os.cpu_count() or 2) // 2), help="pytest's processes")
    parser.add_argument("--steps", nargs=argparse.REMAINDER, default=[], help="the rest are flags of training_step.py")
    args = parser.parse_args()
    results = measure(parts_of(args), args.budget, args.output)
    print(f"wrote {args.output}", file=sys.stderr)
    if unfinished := [name for name, result in results.items() if result["status"] != "finished"]:
        raise SystemExit(f"not all went well in: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
