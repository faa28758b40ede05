"""Results, on standard output."""

import json
import os
from typing import Any


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        if name != "classes":
            print(f"{name.replace('_', ' '):<14}", format(value, {int: ",", float: ".4f"}.get(type(value), "")))
    if "classes" in metrics:
        print("\nprecision  recall  examples  class")
        for name, scores in metrics["classes"].items():
            print("{precision:9.4f}  {recall:6.4f}  {examples:8,} ".format(**scores), name)
