"""The model card of a training run: Hub metadata, the measured results, and how to load the model."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.training.folder import RunFolder
from tattention_runtime.data.text.default_corpus import default_corpus

PIPELINES = {"lm": "text-generation", "translation": "text-translation", "classifier": "sequence-classification"}


def write_card(folder: RunFolder, recipe: Recipe, metrics: dict[str, Any]) -> None:
    name, config = folder.output.path.resolve().name, json.loads((folder.path / "config.json").read_bytes())
    task, train, base = str(recipe.task), recipe.data.get("train"), recipe.pretrained
    command, origin = f"train {task}", "fine-tuned"
    if recipe.data.get("method") == "detector":
        command = "train detector"
    if task == "convert":
        task, base, command, origin = "lm", recipe.data["original"], "convert", "distilled"
    data = _source_name(train) if train else default_corpus(recipe.data.get("default_corpus", "library"))[0]
    source = recipe.data.get("eval") or train
    scored = _source_name(source) if source else data
    how = metrics.get("scored_on", "validation data")
    hub_task = {"lm": "text-generation", "translation": "translation"}.get(task)
    hub_task = hub_task or ("text-classification" if config.get("vocab_size") else "other")
    results = [
        EvalResult(hub_task, _dataset_id(source, scored), f"{scored} ({how})", metric, value)
        for metric, value in metrics.items()
        if isinstance(value, float) and metric != "original_perplexity"  # which is another model's
    ]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=hub_task,
        tags=["tattention", config["model_type"]],
        datasets=[train] if _is_hub_id(train) else None,
        base_model=base if _is_hub_id(base) else None,
        model_name=name,
        eval_results=results,
    )
    origin = f"{origin} from {_as_text(_source_name(base))}" if base else "trained"
    overall = {metric: value for metric, value in metrics.items() if metric not in ("scored_on", "classes", "subjects")}
    rows = [f"| {metric} | {_as_text(_shown(value))} |" for metric, value in overall.items()]
    settings = {key: value for key, value in recipe.training.items() if not _is_private(key, value)}
    shown = {"model": dict(recipe.model), "training": settings}
    remote = ", trust_remote_code=True" if "auto_map" in config else ""
    is_stock = task == "classifier" and config["model_type"] != "reservoir_attention"
    pipeline = hub_task if is_stock else PIPELINES[task]
    code = f'from transformers import pipeline\n\nrun = pipeline("{pipeline}", model=NAME{remote})'
    if task == "translation" and not remote:
        code = f"import modeling_tattention  # transformers has no pipeline for translation\n{code}"
    t5 = config.get("converted_from")
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_as_text(name)}",
        f"A {_as_text(config['architectures'][0])}, {origin} on {_as_text(data)} with `tattention {command}`.",
        *([f"**It builds on the knowledge of {_as_text(t5)}**, under that model's licence."] if t5 else []),
        "## Results",
        f"On {_as_text(scored)} ({_as_text(how)}), from one run. "
        "It has not been tested on other data, or for bias or safety.",
        "\n".join(["| Measure | Value |", "|---|---|", *rows]),
        "## Use",
        f"```python\n{code}\n```",
        *(["After `import modeling_tattention`, no remote code is needed."] if remote else []),
        "## Training settings",
        # An indented block, which no value can close.
        "\n".join("    " + line for line in yaml.safe_dump(shown).splitlines()),
    ]
    folder.save_card("\n\n".join(sections) + "\n\n")


def _is_private(setting: str, value: object) -> bool:
    """Whether the setting is a token, or may hold a path."""
    return bool(re.search("token$|dir$|path$", setting) or re.search(r"[/\\]", str(value)))


def _shown(value: object) -> str:
    return format(value, {int: ",", float: ".4f"}.get(type(value), ""))


def _is_hub_id(source: str | None) -> bool:
    """A recipe holds local paths in absolute form, and data in memory as <train data>."""
    return source is not None and source[0] != "<" and not Path(source).expanduser().is_absolute()


def _dataset_id(source: str | None, name: str) -> str:
    """The Hub rejects a card unless this has the form of an id. The prefix keeps it from naming a public data set."""
    if source and _is_hub_id(source):
        return source
    words = re.findall("[A-Za-z0-9]+", name)
    return "-".join(["local", *words])[:96].rstrip("-")


def _source_name(source: str) -> str:
    """Leaves out the folders of a local path, which are private."""
    return source if _is_hub_id(source) else Path(source).name


def _as_text(text: str) -> str:
    """Keeps Markdown, HTML and mathematics from acting on a user's text."""
    return re.sub(r"[\\`*_\[\]<>&|$~#!]", lambda match: "\\" + match[0], " ".join(text.split()))
