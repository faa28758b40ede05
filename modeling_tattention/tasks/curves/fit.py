"""Fits curves to embeddings, and scores embeddings against ratings of word similarity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from scipy.stats import spearmanr
from torch import Tensor

from modeling_tattention.data.vocabulary import Vocabulary, read_groups
from modeling_tattention.models.curves.embedding import TimeAwareEmbedding
from modeling_tattention.tasks.curves.files import check_output, load_embeddings, save_curves
from modeling_tattention.training.folder import RunFolder
from modeling_tattention.training.options import reported_as
from tattention_runtime.data.files import find_local
from tattention_runtime.data.text.word_pairs import RatedPair, read_word_pairs
from tattention_runtime.errors import InputError


def fit_curves(
    source: str,
    output: str,
    words_per_curve: int,
    num_harmonics: int | None,
    groups: str | None,
    similarity: Sequence[str],
    limit: int | None,
    overwrite: bool,
) -> dict[str, Any]:
    with (folder := RunFolder(output)).locked():
        check_output(folder.path, overwrite)
        ratings, groups_file = _read_ratings(similarity), None if groups is None else _local_file(groups)
        vocabulary, matrix, _ = load_embeddings(source, limit)
        own_groups = read_groups(groups_file, vocabulary, words_per_curve) if groups_file else []
        with reported_as(source):
            curves = TimeAwareEmbedding.from_vectors(matrix, words_per_curve, num_harmonics, own_groups)
        save_curves(curves, vocabulary, folder.path)
    fitted = curves._table().detach()
    scores = [
        {"file": name}
        | similarity_score(fitted, vocabulary, pairs)
        | {"source_spearman": similarity_score(matrix, vocabulary, pairs)["spearman"]}
        for name, pairs in ratings.items()
    ]
    return {
        "words": len(matrix),
        "curves": curves.num_curves,
        "weights": curves.weight.numel(),
        "source_weights": matrix.numel(),
        "relative_error": float(torch.dist(fitted, matrix) / matrix.norm().clamp(min=torch.finfo().tiny)),
        "similarity": scores,
    }


def score_embeddings(source: str, similarity: Sequence[str], limit: int | None) -> dict[str, Any]:
    ratings = _read_ratings(similarity)
    vocabulary, matrix, _ = load_embeddings(source, limit)
    scores = [{"file": name} | similarity_score(matrix, vocabulary, pairs) for name, pairs in ratings.items()]
    return {"words": len(matrix), "similarity": scores}


def similarity_score(matrix: Tensor, vocabulary: Vocabulary, pairs: Sequence[RatedPair]) -> dict[str, Any]:
    """Returns Spearman's correlation of cosines with ratings, which is None if either are all equal.

    A word of several tokens is their mean. A pair is covered if the vocabulary has both of its words.
    """
    cosines, ratings = [], []
    for pair in pairs:
        first, second = vocabulary.ids_of(pair.first), vocabulary.ids_of(pair.second)
        if first and second:
            one, other = (matrix[ids].double().mean(0) for ids in (first, second))
            cosines.append(float(F.cosine_similarity(one, other, dim=0)))
            ratings.append(pair.score)
    ranks = len(set(cosines)) > 1 and len(set(ratings)) > 1
    spearman = float(spearmanr(cosines, ratings).statistic) if ranks else None
    return {"spearman": spearman, "covered": len(ratings), "pairs": len(pairs)}


def _read_ratings(names: Sequence[str]) -> dict[str, list[RatedPair]]:
    return {name: read_word_pairs(_local_file(name)) for name in names}


def _local_file(name: str) -> Path:
    path = find_local(name)
    if path is None or not path.is_file():
        raise InputError(f"{name}: {'a folder, not a file' if path else 'no such file'}")
    return path
