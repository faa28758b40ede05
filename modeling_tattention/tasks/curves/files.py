"""Loads embeddings from a vector file, a model or fitted curves, and saves fitted curves."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModel

from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.data.vocabulary import TokenList, Vocabulary, WordList
from modeling_tattention.models.curves.embedding import CURVES_FILE, TimeAwareEmbedding
from modeling_tattention.training.folder import MODEL_FILE
from modeling_tattention.training.loading import no_load_report, reading_model
from tattention_runtime.data.files import find_local
from tattention_runtime.data.text.word_vectors import read_word_vectors
from tattention_runtime.errors import InputError, one_line
from tattention_runtime.file_list import DRAFT, moving

WORDS_FILE, TOKENIZER_FOLDER = "words.json", "tokenizer"
SAVED_NAMES = (CURVES_FILE, WORDS_FILE, TOKENIZER_FOLDER)


class Embeddings(NamedTuple):
    vocabulary: Vocabulary
    matrix: Tensor  # [words, width], fp32
    curves: TimeAwareEmbedding | None = None


def load_embeddings(source: str, limit: int | None = None) -> Embeddings:
    path = find_local(source, allow_bare_name=True)
    if path is not None and path.name == CURVES_FILE:
        path = path.parent
    if path is not None and path.is_file():
        words, vectors = read_word_vectors(path, limit)
        return Embeddings(WordList(words), torch.from_numpy(vectors))
    if limit is not None:
        raise InputError(f"--limit applies to a file of word vectors, and {source} is none")
    vocabulary, module = _from_folder(path) if path and (path / CURVES_FILE).is_file() else _from_model(source)
    if isinstance(module, TimeAwareEmbedding):
        return Embeddings(vocabulary, module._table(torch.float32).detach().float(), module)
    return Embeddings(vocabulary, module.weight.detach().float())


def _from_folder(folder: Path) -> tuple[Vocabulary, TimeAwareEmbedding]:
    try:
        curves = TimeAwareEmbedding.load(folder)
        if (folder / TOKENIZER_FOLDER).is_dir() and not (folder / WORDS_FILE).exists():
            return TokenList(load_tokenizer(str(folder / TOKENIZER_FOLDER))), curves
        words = json.loads((folder / WORDS_FILE).read_bytes())
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder}: cannot load the curves ({one_line(error)})") from error
    if len(words) != curves.num_embeddings:
        raise InputError(f"{folder}: {WORDS_FILE} has {len(words)} words, but the curves have {curves.num_embeddings}")
    return WordList(words), curves


def _from_model(source: str) -> tuple[Vocabulary, nn.Embedding | TimeAwareEmbedding]:
    with reading_model(source) as location, no_load_report():
        model, report = AutoModel.from_pretrained(
            location, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    try:
        module = model.get_input_embeddings()
    except NotImplementedError:
        module = None
    if not isinstance(module, nn.Embedding | TimeAwareEmbedding):
        raise InputError(f"{source}: {type(model).__name__} has no token embeddings")
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is module.weight]
    if set(names) <= set(report["missing_keys"]):
        raise InputError(f"{source}: the checkpoint lacks its token embeddings ({names[0]})")
    tokenizer = load_tokenizer(location)
    if len(tokenizer) > module.num_embeddings:
        raise InputError(f"{source}: its tokenizer has {len(tokenizer)} tokens, but it embeds {module.num_embeddings}")
    return TokenList(tokenizer), module


def check_output(folder: Path, overwrite: bool) -> None:
    if (folder / "config.json").exists():  # the curves would be read in place of the model
        raise InputError(f"{folder} holds a model (config.json): choose another --output")
    taken = [name for name in SAVED_NAMES if (folder / name).exists()]
    # Curves come with exactly one kind of vocabulary. Anything else is the user's, and must not be replaced.
    if taken and (CURVES_FILE not in taken or len(taken) == len(SAVED_NAMES)):
        found = " or ".join(name for name in taken if name != CURVES_FILE)
        raise InputError(f"{folder}: its {found} belongs to no curves: choose another --output")
    if taken and not overwrite:
        raise InputError(f"{folder} already holds curves: pass --overwrite to replace them, or another --output")


def save_curves(curves: TimeAwareEmbedding, vocabulary: Vocabulary, folder: Path) -> None:
    """Writes everything beside the old curves first, so that a failed save does not cost them."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=DRAFT) as draft:
        curves.save(draft)
        vocabulary.save(Path(draft, WORDS_FILE if isinstance(vocabulary, WordList) else TOKENIZER_FOLDER))
        # Any other file in the tokenizer's folder may be the user's, and would not be loaded with a new one.
        old = [path for path in folder.glob(f"{TOKENIZER_FOLDER}/*") if MODEL_FILE.fullmatch(path.name)]
        new = sorted(Path(draft).iterdir(), key=lambda path: path.name == CURVES_FILE)  # without it, nothing is loaded
        with moving() as move:
            for path in (folder / CURVES_FILE, folder / WORDS_FILE, *old):
                move(path, Path(draft, f"old-{path.name}"))
            for path in new:
                move(path, folder / path.name)
    with suppress(OSError):
        (folder / TOKENIZER_FOLDER).rmdir()
