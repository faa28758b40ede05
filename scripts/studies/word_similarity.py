"""The T-Attention paper's Table 3: word similarity of embeddings, of their curves, and of an SVD of equal size.

    python scripts/studies/word_similarity.py RATINGS glove.npz openai-community/gpt2 google-bert/bert-base-uncased

The folder RATINGS holds ws353.tsv, ws353_sim.tsv, men.tsv, simlex999.tsv and rg65.tsv. Nothing is tuned on them.

The ratings were collected by Finkelstein et al. (2002), Agirre et al. (2009), Bruni et al. (2014), Hill et al. (2015),
and Rubenstein and Goodenough (1965). The published GloVe (Pennington et al., 2014) is 12,375 words of the vectors in
spaCy's en_core_web_lg. For a model, the input embeddings are scored. A curve has 8 words.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modeling_tattention import TimeAwareEmbedding
from modeling_tattention.tasks.curves.files import load_embeddings
from modeling_tattention.tasks.curves.fit import similarity_score
from tattention_runtime.data.text.word_pairs import read_word_pairs

SETS = {"WS353": "ws353", "WS353-SIM": "ws353_sim", "MEN": "men", "SimLex-999": "simlex999", "RG-65": "rg65"}


def truncated_svd(matrix: Tensor, budget: int) -> tuple[Tensor, int]:
    """The best approximation whose two factors fit into `budget` weights."""
    rank = max(1, budget // sum(matrix.shape))
    directions = torch.linalg.eigh((matrix.T @ matrix).double()).eigenvectors[:, -rank:].float()
    return matrix @ directions @ directions.T, rank * sum(matrix.shape)


@torch.no_grad()
def forms(matrix: Tensor, args: argparse.Namespace) -> Iterator[tuple[str, Tensor, int]]:
    """Each form's name, its vector for every word, and its weights."""
    ids, size = torch.arange(len(matrix)), args.words_per_curve
    yield "source", matrix, matrix.numel()
    exact = TimeAwareEmbedding.from_vectors(matrix, size)
    # At its phase, so that each word is computed from its curve's coefficients and not looked up.
    yield "exact curves", torch.cat([exact(part, exact.phase_of(part)) for part in ids.split(4096)]), matrix.numel()
    by_slot = exact.slots.argsort()
    similar = [group.tolist() for group in by_slot.split(exact.sizes.tolist())]
    random = [group.tolist() for group in torch.randperm(len(ids), generator=torch.manual_seed(0)).split(size)]
    for count in args.harmonics:
        for name, groups in (("", similar), (", random groups", random)):
            curves = TimeAwareEmbedding.from_vectors(matrix, size, count, groups)
            yield (
                f"harmonics: {count}{name}",
                torch.cat([curves(part) for part in ids.split(4096)]),
                curves.weight.numel(),
            )
        yield f"SVD, the size of {count}", *truncated_svd(matrix, curves.weight.numel())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("sources", nargs="+", help="vector files, model folders or Hub ids")
    parser.add_argument("--words-per-curve", type=int, default=8)
    parser.add_argument("--harmonics", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--json", type=Path, default=Path("runs/word_similarity.json"))
    args = parser.parse_args()

    ratings = {name: read_word_pairs(args.ratings / f"{stem}.tsv") for name, stem in SETS.items()}
    rows: list[dict[str, Any]] = []
    print("| Embeddings | Form | Weights |", " | ".join(SETS), "| Pairs covered |\n" + "|---" * (len(SETS) + 4) + "|")
    for source in args.sources:
        vocabulary, matrix, _ = load_embeddings(source)
        label = "/".join(Path(source).parts[-2:])
        for form, vectors, weights in forms(matrix, args):
            scores = {name: similarity_score(vectors, vocabulary, pairs) for name, pairs in ratings.items()}
            error = float((vectors - matrix).abs().max())
            rows.append({"source": label, "form": form, "weights": weights, "largest_error": error} | scores)
            shown = " | ".join("-" if s["spearman"] is None else f"{100 * s['spearman']:.1f}" for s in scores.values())
            covered, total = (sum(score[key] for score in scores.values()) for key in ("covered", "pairs"))
            print(f"| {label} | {form} | {weights / matrix.numel():.0%} | {shown} | {covered} of {total} |", flush=True)
    args.json.parent.mkdir(parents=True, exist_ok=True)
    args.json.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


if __name__ == "__main__":
    main()
