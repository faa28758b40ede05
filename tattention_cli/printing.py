"""Results, on standard output."""

import json
import os
import re
from typing import Any

# Characters that end a line or a cell, steer a terminal, or reverse the text after them.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def as_cell(text: str) -> str:
    """Returns a label or an id as one cell of tab-separated text, which no spreadsheet takes for a formula."""
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    if text.lstrip().startswith(("=", "@", "+", "-")) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    return '"{}"'.format(text.replace('"', '""')) if '"' in text else text


def as_json(result: Any) -> str:
    """Returns one line of JSON that is safe to show. It keeps every text exact."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(result, ensure_ascii=False))


def print_metrics(metrics: dict[str, Any], in_json: bool) -> None:
    if in_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        if name not in ("classes", "subjects"):
            digits = ".4g" if name in ("rmse", "mae") and value < 0.1 else ".4f"  # these are in the targets' units
            print(f"{name.replace('_', ' '):<14}", format(value, {int: ",", float: digits}.get(type(value), "")))
    if subjects := metrics.get("subjects"):
        measure = next(iter(next(iter(subjects.values()))))
        print(f"\n{measure:>9}  examples  subject")
        for name, scores in subjects.items():
            print(f"{scores[measure]:9.4f}  {scores['examples']:8,} ", as_cell(name))
    if "classes" in metrics:
        print("\nprecision  recall  examples  class")
        for name, scores in metrics["classes"].items():
            print("{precision:9.4f}  {recall:6.4f}  {examples:8,} ".format(**scores), as_cell(name))
