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
        print(f"{name.replace('_', ' '):<14}", format(value, {int: ",", float: ".4f"}.get(type(value), "")))
