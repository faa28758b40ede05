"""`tattention export`: traces a checkpoint, checks the result, and only then puts it in place."""

import logging
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.onnx import OnnxExporterError
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.tasks.classification.classifier import Classifier
from modeling_tattention.tasks.export.checks import both_logits, float_error
from modeling_tattention.tasks.export.decoders import backbone_graphs, translation_graphs
from modeling_tattention.tasks.export.description import describe, refuse_config, save_tokenizer
from modeling_tattention.tasks.export.int8 import BLOCKS, quantize
from modeling_tattention.tasks.export.int8_cost import LOSS_LIMIT, loss_increase
from modeling_tattention.tasks.export.reservoir import reservoir_graphs
from modeling_tattention.tasks.export.tracing import TracedGraph
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.loading import load_config, load_model, model_kind
from tattention_runtime import ExportedModel
from tattention_runtime.data.sources import RUN_LIST
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.exported.folder import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    LANGUAGE,
    RESERVOIR,
    TRANSLATION,
    is_exported,
    read_description,
    write_description,
)
from tattention_runtime.file_list import DRAFT, listed_in, moving

logger = logging.getLogger(__name__)

GENERATORS = {LANGUAGE: AutoModelForCausalLM, TRANSLATION: AutoModelForSeq2SeqLM}
USAGE = (
    "Each state starts as zeros, with 0 for the size named past, and is then fed from its output. One that is in_place "
    "may instead be a buffer with room for all tokens, bound as both. A decoder takes the encoder's outputs by name."
)


def export_model(source: str, output: str, int8: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Returns the folder's size, the largest error of a logit in fp32, and the share by which int8 raises the loss."""
    config, folder = load_config(source), RunFolder(output)
    refuse_config(source, config, kind := model_kind(config), int8)
    with folder.locked():
        replaced = _files_to_replace(folder.path, overwrite)
        model, preprocessor = _load(source, kind)
        description = {"format_version": FORMAT_VERSION, "kind": kind, "precision": "float32", "usage": USAGE}
        description |= describe(source, kind, model, preprocessor)
        logger.info("tracing the model, which takes a few seconds for each layer")
        graphs = _trace(source, kind, model, preprocessor)
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder.path, ignore_cleanup_errors=True) as name:
            draft = Path(name, "float32")
            exact = _save(draft, description, graphs, preprocessor)
            checks = {"logit_error": float_error(model.config, *both_logits(model, preprocessor, exact))}
            if int8:
                draft = Path(name, "int8")
                checks["int8_loss_increase"] = _save_int8(draft, description, graphs, model, preprocessor, exact)
            del exact  # On Windows it holds its files.
            size = sum(path.stat().st_size for path in draft.iterdir())
            _put_in_place(draft, folder.path, replaced, aside=Path(name))
    logger.info("saved the exported model in %s", folder.path)
    return {"kind": kind, "bytes": size} | checks


def _load(source: str, kind: str) -> tuple[Any, Any]:
    if kind in GENERATORS:
        return load_model(source, GENERATORS[kind], dtype=torch.float32).requires_grad_(False), load_tokenizer(source)
    classifier = Classifier.load(source)
    return classifier.model.requires_grad_(False), classifier.preprocessor


def _trace(source: str, kind: str, model: Any, preprocessor: Any) -> dict[str, TracedGraph]:
    try:
        if kind == RESERVOIR:
            return reservoir_graphs(model, preprocessor)
        return translation_graphs(model) if kind == TRANSLATION else backbone_graphs(model)
    except OnnxExporterError as error:  # as for a user's own mixer, with an operation that ONNX lacks
        parts = ", ".join(dict.fromkeys(getattr(model.config, "layer_mixers", [kind])))
        raise InputError(f"{source}: cannot export {parts}: {one_line(error.__cause__ or error)}") from error


def _save(folder: Path, description: dict[str, Any], graphs: dict[str, TracedGraph], tokenizer: Any) -> ExportedModel:
    folder.mkdir(exist_ok=True)
    if description["tokenizer"]:
        save_tokenizer(tokenizer, folder)
    entries = {name: graph.save(folder / f"{name}.onnx") for name, graph in graphs.items()}
    write_description(folder, description | {"graphs": entries})
    return ExportedModel(folder)


def _save_int8(
    folder: Path, description: dict[str, Any], graphs: dict[str, TracedGraph], model: Any, tokenizer: Any, exact: Any
) -> float:
    """Takes the largest blocks that leave a margin below the limit, since they are the quickest. Returns their cost."""
    logger.info("measuring what int8 costs")
    for block in [size for size in BLOCKS if model.config.hidden_size % size == 0] or BLOCKS[-1:]:
        rounded = {name: replace(graph, model=quantize(graph.model, model, block)) for name, graph in graphs.items()}
        shutil.rmtree(folder, ignore_errors=True)
        cost = loss_increase(exact, _save(folder, description | {"precision": "int8"}, rounded, tokenizer))
        if cost <= LOSS_LIMIT / 2:
            break
    if not cost <= LOSS_LIMIT:
        raise InputError(f"--int8 would raise this model's loss by {cost:.1%}, over {LOSS_LIMIT:.0%}: leave it out")
    return cost


def _put_in_place(draft: Path, folder: Path, replaced: set[str], aside: Path) -> None:
    """Moves the old files aside and the new ones in, or else undoes it. No description stands beside other graphs."""
    with moving() as move:
        for name in sorted(replaced, key=DESCRIPTION_FILE.__ne__):
            move(folder / name, aside / name)
        for path in sorted(draft.iterdir(), key=lambda path: path.name == DESCRIPTION_FILE):
            move(path, folder / path.name)


def _files_to_replace(folder: Path, overwrite: bool) -> set[str]:
    """Returns an earlier export's files, with any picture that `evaluate` drew of it. No other file is replaced."""
    own: set[str] = set()
    if is_exported(folder):
        earlier = read_description(folder)
        parts = [*earlier["graphs"].values(), earlier["tokenizer"] or {}]
        names = [part[key] for part in parts for key in ("file", "weights_file") if key in part]
        own = {Path(name).name for name in (DESCRIPTION_FILE, RUN_LIST, *names, *listed_in(folder))}
    if own and not overwrite:
        raise InputError(f"{folder} already holds an exported model: pass --overwrite, or another --output")
    for path in sorted(folder.glob("[!.]*")):
        if path.name not in own and (not own or ".onnx" in path.suffixes or path.name == "tokenizer.json"):
            raise InputError(f"{folder} holds {path.name}, which is no part of an export: use another --output")
    return own
