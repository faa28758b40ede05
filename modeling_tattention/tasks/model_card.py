"""The model card of a training run: Hub metadata, the measured results, and how to load the model."""

import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from modeling_tattention.configuration.recipe import Recipe
from modeling_tattention.data.corpus import DEFAULT_CORPUS_NAME
from modeling_tattention.tasks.run_folder import CARD_FILE

logger = logging.getLogger(__name__)

SEAL = "<!-- Written by tattention, which replaces this card only while it is unedited: {} -->\n"
PIPELINES = {"lm": "text-generation", "translation": "text-translation", "classifier": "sequence-classification"}


def write_card(folder: Path, recipe: Recipe, metrics: dict[str, Any]) -> None:
    path = folder / CARD_FILE
    if path.exists() and not _is_unedited(path.read_bytes().decode(errors="replace")):
        logger.warning("%s was not written by tattention or has been edited, so it is kept without new results", path)
        return
    text = _card(folder.resolve().name, json.loads((folder / "config.json").read_bytes()), recipe, metrics)
    path.write_bytes((text + _seal(text)).encode(errors="replace"))


def _seal(text: str) -> str:
    return SEAL.format(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12])


def _is_unedited(card: str) -> bool:
    text = card[: -len(_seal(""))]
    return card in ("", text + _seal(text))


def _card(name: str, config: dict[str, Any], recipe: Recipe, metrics: dict[str, Any]) -> str:
    task, train = str(recipe.task), recipe.data.get("train")
    data = _source_name(train) if train else DEFAULT_CORPUS_NAME
    scored = _source_name(recipe.data["eval"]) if recipe.data.get("eval") else data
    how = metrics.get("scored_on", "validation data")
    hub_task = {"lm": "text-generation", "translation": "translation"}.get(task)
    hub_task = hub_task or ("text-classification" if config.get("vocab_size") else "other")
    results = [
        EvalResult(hub_task, scored, f"{scored} ({how})", metric, value)
        for metric, value in metrics.items()
        if isinstance(value, float)
    ]
    metadata = ModelCardData(
        library_name="transformers",
        pipeline_tag=hub_task,
        tags=["tattention", config["model_type"]],
        datasets=[train] if _is_hub_id(train) else None,
        base_model=recipe.pretrained if _is_hub_id(recipe.pretrained) else None,
        model_name=name,
        eval_results=results,
    )
    origin = f"fine-tuned from {_as_text(_source_name(recipe.pretrained))}" if recipe.pretrained else "trained"
    rows = [f"| {metric} | {_as_text(_shown(value))} |" for metric, value in metrics.items() if metric != "scored_on"]
    settings = {key: value for key, value in recipe.training.items() if not re.search("token$|dir$|path$", key)}
    remote = ", trust_remote_code=True" if "auto_map" in config else ""
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_as_text(name)}",
        f"A {_as_text(config['architectures'][0])}, {origin} on {_as_text(data)} with `tattention train {task}`.",
        "## Results",
        f"On {_as_text(scored)} ({how}), from one run. It has not been tested on other data, or for bias or safety.",
        "\n".join(["| Measure | Value |", "|---|---|", *rows]),
        "## Use",
        f'```python\nfrom transformers import pipeline\n\nrun = pipeline("{PIPELINES[task]}", model=NAME{remote})\n```',
        *(["After `import modeling_tattention`, no remote code is needed."] if remote else []),
        "## Training settings",
        # An indented block, which no value can close.
        "\n".join("    " + line for line in yaml.safe_dump({"model": recipe.model, "training": settings}).splitlines()),
    ]
    return "\n\n".join(sections) + "\n\n"


def _shown(value: object) -> str:
    return format(value, {int: ",", float: ".4f"}.get(type(value), ""))


def _is_hub_id(source: str | None) -> bool:
    """A recipe holds local paths in absolute form."""
    return source is not None and not Path(source).expanduser().is_absolute()


def _source_name(source: str) -> str:
    """Without the folders of a local path, which are nobody else's business."""
    return source if _is_hub_id(source) else Path(source).name


def _as_text(text: str) -> str:
    """Keeps Markdown, HTML and mathematics from acting on a user's text."""
    return re.sub(r"[\\`*_\[\]<>&|$~#!]", lambda match: "\\" + match[0], " ".join(text.split()))
