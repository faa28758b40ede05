"""The config fields that follow from the data, for a preset. `fields` are the user's, which win over them."""

import math
from typing import Any

MAX_SCALES = 12
DEFAULT_EMBEDDING_SIZE = 64
OUTPUTS = 1024  # of all groups, for one channel
GAPS_IN_A_SERIES, LONGEST_GAP = 10, 128
MANY_EXAMPLES = 4096  # from here on, the readout costs more than the units, and by the square of its features
MAX_INPUT_SHARE = 0.6  # of the slots; beyond it, the reservoir grows so that outputs still circulate
MAX_ROUTED_SIZE = 1024  # many channels get fewer scales


def grouped_sizes(preset: Any, fields: dict[str, Any], length: float, are_many: bool) -> dict[str, Any]:
    """Sizes groups for series of up to about `length` steps.

    Several channels get twice the units, and are more often told apart by their values, unless they are
    the axes of a sensor that each person wears differently.
    """
    channels = (fields.get("input_size") or 1) + len(fields.get("axes") or ())
    roomy = max(preset.unit_size, math.ceil(channels / (fields.get("num_units") or math.inf)))
    size, group = max(1, fields.get("unit_size", roomy)), max(1, fields.get("group_size") or preset.group_size)
    units = group * math.ceil(max(OUTPUTS * (1 if are_many else min(channels, 2)), 2 * channels) / size / group)
    gap = min(max(1, round(length / GAPS_IN_A_SERIES)), LONGEST_GAP)
    gap = fields.get("max_gap", 1 if fields.get("working_memory") == "block" else gap)
    return {
        "num_units": units,
        "unit_size": size,
        "group_size": math.gcd(fields.get("num_units", units), group),
        "max_gap": gap,
        "max_delay": 3 if channels <= 3 else 1,  # many channels say more by what they do at the same time
        "num_scales": min(1 + round(math.log2(max(1, gap))), MAX_SCALES),
        "value_fraction": 0.25 if channels == 1 or fields.get("axes") else 0.5,
        "num_thresholds": 1 if are_many else 2,
        "input_fraction": 0.625 if channels == 1 else 0.75,
        "min_leak": min(0.15 if channels == 1 else 0.3, fields.get("max_leak", 1)),
    }


def ungrouped_sizes(preset: Any, fields: dict[str, Any], length: float) -> dict[str, Any]:
    """Gives one group room for its input. It spans a series by its scales if it has any, and else by its leaks."""
    channels = fields.get("input_size") or (DEFAULT_EMBEDDING_SIZE if fields.get("vocab_size") else 1)
    channels, size = channels + len(fields.get("axes") or ()), max(1, fields.get("unit_size", preset.unit_size))
    slots = fields["num_units"] * size if "num_units" in fields else MAX_ROUTED_SIZE
    scales = max(0, min(preset.num_scales, 1 + int(math.log2(max(1, length / 4))), (slots // channels - 1) // 2))
    needed = math.ceil(channels * (1 + 2 * fields.get("num_scales", scales)) / MAX_INPUT_SHARE / size)
    leak = preset.min_leak if preset.num_scales or preset.min_leak == 1 else float(f"{1 / length:.2g}")
    return {
        "num_units": max(preset.num_units, needed),
        "num_scales": scales,
        "min_leak": min(leak, fields.get("max_leak", 1)),
    }
