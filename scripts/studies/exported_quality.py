"""What exporting costs a trained model: its score as a checkpoint, exported, and exported in int8.

    python scripts/studies/exported_quality.py NAME CHECKPOINT --json FILE --data FILE [other flags of evaluate]

Adds the result to the JSON file under NAME, and prints all that the file holds.
"""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from tattention_cli.main import main as command

MEASURES = {"bits_per_byte": ".4f", "bleu": ".2f", "accuracy": ".4f"}


def printed(*arguments: object) -> dict[str, Any]:
    with redirect_stdout(io.StringIO()) as output:
        if status := command([*map(str, arguments), "--json"]):
            raise SystemExit(status)
    return json.loads(output.getvalue())


def measure(checkpoint: Path, flags: list[str]) -> dict[str, Any]:
    results = {"checkpoint": printed("evaluate", checkpoint, *flags)}
    for name, options in (("fp32", []), ("int8", ["--int8"])):
        with tempfile.TemporaryDirectory() as folder:
            export = printed("export", checkpoint, "--output", folder, *options)
            results[name] = printed("evaluate", folder, *flags) | {"export": export}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--json", type=Path, required=True)
    args, flags = parser.parse_known_args()
    saved = json.loads(args.json.read_text()) if args.json.exists() else {}
    if args.name not in saved:
        saved[args.name] = measure(args.checkpoint, flags)
        args.json.write_text(json.dumps(saved, indent=1) + "\n")
    print("| Model | Measure | Checkpoint | Exported | int8 | MB, exported / int8 |", "|---" * 6 + "|", sep="\n")
    for name, forms in saved.items():
        key = next(key for key in MEASURES if key in forms["checkpoint"])
        scores = " | ".join(format(result[key], MEASURES[key]) for result in forms.values())
        sizes = " / ".join(f"{forms[form]['export']['bytes'] / 1e6:.1f}" for form in ("fp32", "int8"))
        print(f"| {name} | {key.replace('_', ' ')} | {scores} | {sizes} |")


if __name__ == "__main__":
    main()
