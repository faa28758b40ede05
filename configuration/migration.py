"""Brings a stored recipe or comparison to today's format, by writing out what its absent fields meant in its own."""

from typing import Any

FORMAT_VERSION, COMPARISON_VERSION = 3, 2
# Up to format 2, setting a field of the poster's reservoir selected that wiring, unless one of the grouped was set too.
POSTER_FIELDS = {"num_scales", "min_leak", "max_leak", "input_fraction", "squash_features", "pooling"}
POSTER_FIELDS |= {"working_memory", "num_attention_only_units", "num_memory_only_units", "num_memories"}
GROUPED_FIELDS = {"max_gap", "updates_per_gap", "max_delay", "value_fraction", "num_thresholds"}
AS_RUNS_READ: dict[str, dict[str, Any]] = {
    "lm": {"strict": False},
    "convert": {"strict": False},
    "translation": {"prefix": "", "keep_copies": True},
    "classifier": {"holdout_with_copies": False},
}


def migrated(content: dict[str, Any], version: int, task: str | None) -> dict[str, Any]:
    """Returns the entries of a recipe file, which must hold all three sections, as format 3 has them."""
    if version >= 3 or task is None:
        return content
    data, model, training = content["data"], content["model"], content["training"]
    entries = {"base": f"{task}-adamw" if version == 1 and task in ("lm", "translation") else task}
    if task in ("lm", "convert"):
        data.setdefault("holdout_from", "end")
    if "data_fingerprint" in content:  # a run has saved it, and must go on with the data as it read them
        data = AS_RUNS_READ.get(task, {}) | data
    if task == "lm" and (version == 1 or "pretrained" in content) and "train" not in data:
        data.setdefault("default_corpus", "reference")
    if task == "lm" and "max_position_embeddings" in model:  # it did not lengthen the windows
        data.setdefault("context_length", None)
    if task == "lm" and version == 2:
        entries["base"] = "lm-no-memory"
    if task == "lm" and version == 1:
        training = {"keep_best": None, "bf16": None} | training
        if content.get("preset") == "quick":
            model = {"gate_and_path": False, "ngram_length": 1} | model
    if task == "translation" and "lr_scheduler_kwargs" in training:
        training.setdefault("lr_scheduler_type", "warmup_stable_decay")
    if task == "translation" and "pretrained" in content:  # a rate that is named is AdamW's
        training = {"learning_rate": 3e-4, "bf16": None} | training
    if task == "translation" and data.get("streaming"):
        data.setdefault("sample_from", "start")
    if task == "classifier" and "pretrained" not in content:
        is_ridge = data.get("method", "gradient" if training.keys() - {"seed", "use_cpu"} else "ridge") == "ridge"
        if model.get("pooling") == "shares":
            entries |= {} if is_ridge else {"preset": "reservoir"}
        elif is_ridge and model.keys() & POSTER_FIELDS and not model.keys() & GROUPED_FIELDS:
            model.setdefault("group_size", None)
    return entries | content | {"data": data, "model": model, "training": training}


def migrated_comparison(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a results file of `compare`, whose `data` gives the fields that its runs read their text with."""
    if content["format_version"] >= COMPARISON_VERSION:
        return content
    reading = {"holdout_from": "end", "strict": False}
    # Its runs were scored in separate windows, so no run of today can join them.
    return content | {"format_version": COMPARISON_VERSION, "data": reading, "is_closed": True, "counts": None}
