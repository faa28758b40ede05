"""How many held-out lines of code a language model completes exactly from their first half.

    python scripts/studies/completion.py MODEL VALIDATION_FOLDER --json FILE

A line counts if it is no comment and has at least 10 characters besides its indentation, and is cut in the middle of
those. The prompt is its file up to the cut. Decoding is greedy, and stops at a line break. The baseline copies the rest
of the line from the latest of the longest earlier occurrences, in the same file, of the text before the cut.

From every tenth cut, decoding also goes on for 200 tokens, to see how often it ends in a loop. That is also counted
under the command's default sampling. MODEL is a checkpoint or an export. If FILE exists, its results are only printed.
"""

import argparse
import json
import random
import re
import tempfile
from bisect import bisect_left
from pathlib import Path
from typing import Any

from tattention_runtime import ExportedModel
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.exported.folder import is_exported

SHORTEST_LINE, LINE_TOKENS, FREE_TOKENS, LOOP_EVERY = 10, 100, 200, 10
BASELINE = "copying the latest match"
METHODS: dict[str, dict[str, Any]] = {
    "greedy, without healing": {"heal": False},
    "greedy": {},
    "greedy, repetition penalty 1.2": {"repetition_penalty": 1.2},
}
SAMPLED = {"sampled, without a penalty": 1.0, "sampled, repetition penalty 1.1": 1.1}


def cuts(documents: list[str], count: int, seed: int) -> list[tuple[str, str]]:
    """Returns prompts and the rests of their lines. They are in the files' order, so that a file is read only once."""
    lines = [
        (number, (line.start(1) + line.end(1)) // 2, line.end(1))
        for number, text in enumerate(documents)
        for line in re.finditer(rf"(?m)^[ \t]*([^\s#].{{{SHORTEST_LINE - 2},}}\S)", text)
    ]
    chosen = sorted(random.Random(seed).sample(lines, min(count, len(lines))))
    return [(documents[number][:cut], documents[number][cut:end]) for number, cut, end in chosen]


def copied(prompt: str) -> str:
    length = bisect_left(range(1, len(prompt)), True, key=lambda size: prompt[-size:] not in prompt[:-1])
    return prompt[prompt.rfind(prompt[-length:], 0, -1) + length :].split("\n")[0] if length else ""


def ends_in_loop(text: str) -> bool:
    """Whether the text ends with three or more copies of one piece, which together have at least 60 characters."""
    return any(
        text[-period:] * (times := max(3, -(-60 // period))) == text[-period * times :] for period in range(1, 200)
    )


def measure(folder: str, cases: list[tuple[str, str]]) -> dict[str, dict[str, int]]:
    model, results = ExportedModel(folder), {name: {"exact": 0, "loops": 0} for name in METHODS}
    results |= {name: {"loops": 0} for name in SAMPLED}
    for index, (prompt, rest) in enumerate(cases):
        for name, options in METHODS.items():
            line = model.generate(prompt, LINE_TOKENS, temperature=0, stop="\n", **options)
            results[name]["exact"] += line.rstrip() == rest
            if index % LOOP_EVERY == 0:
                results[name]["loops"] += ends_in_loop(model.generate(prompt, FREE_TOKENS, temperature=0, **options))
        for name, penalty in SAMPLED.items() if index % LOOP_EVERY == 0 else ():
            text = model.generate(prompt, FREE_TOKENS, seed=index, repetition_penalty=penalty)
            results[name]["loops"] += ends_in_loop(text)
    return {BASELINE: {"exact": sum(copied(prompt).rstrip() == rest for prompt, rest in cases)}} | results


def study(args: argparse.Namespace) -> dict[str, Any]:
    documents = list(read_corpus(args.validation).documents())
    cases = cuts(documents, args.lines, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        if not is_exported(args.model):
            from modeling_tattention.tasks.export.export import export_model

            export_model(args.model, folder)
        results = measure(args.model if is_exported(args.model) else folder, cases)
    sizes = {"files": len(documents), "lines": len(cases), "free_runs": len(cases[::LOOP_EVERY]), "seed": args.seed}
    return sizes | {"results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("validation")
    parser.add_argument("--lines", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, default=Path("runs/completion.json"))
    args = parser.parse_args()
    if not args.json.exists():
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(study(args), indent=1) + "\n")
    saved = json.loads(args.json.read_text())
    print("| Method | Exact lines | Loops |", "|---|---|---|", sep="\n")
    for name, counts in saved["results"].items():
        loops = f"{counts['loops'] / saved['free_runs']:.0%}" if "loops" in counts else ""
        exact = f"{counts['exact'] / saved['lines']:.1%}" if "exact" in counts else ""
        print(f"| {name} | {exact} | {loops} |")


if __name__ == "__main__":
    main()
