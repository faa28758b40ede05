"""`tattention curves`."""

import json
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoTokenizer

from modeling_tattention import TimeAwareEmbedding
from tests.support.command import assert_refused, contents, run, train

WORDS = ["east", "north", "west", "$x^2$", "<b>&", "_south"]


@pytest.fixture
def compass(tmp_path):
    """Six words on a circle, a sixth of a turn apart, and ratings that fall with the angle."""
    angles = np.arange(6) * np.pi / 3
    lines = [f"{word} {np.cos(angle)} {np.sin(angle)} 1\n" for word, angle in zip(WORDS, angles, strict=True)]
    (tmp_path / "vectors.txt").write_text("".join(lines))
    (tmp_path / "ratings.tsv").write_text("east\teast\t9\nEast\tnorth\t5\neast\twest\t1\neast\tunknown\t3\n")
    return tmp_path / "vectors.txt", tmp_path / "ratings.tsv"


def result(*arguments):
    outcome = run("curves", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


@pytest.fixture(autouse=True)
def _text_as_text(monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")


def texts_in(picture):
    return {element.text for element in ElementTree.parse(picture).iterfind(".//{*}text")}


def test_fit_score_and_plot(compass, tmp_path):
    (vectors, ratings), folder = compass, tmp_path / "my curves"
    fitted = result(
        "fit", vectors, "--output", folder, "--words-per-curve", 6, "--num-harmonics", 1, "--similarity", ratings
    )
    assert (fitted["words"], fitted["curves"], fitted["weights"], fitted["source_weights"]) == (6, 1, 9, 18)
    assert fitted["relative_error"] < 1e-6
    scored = {"file": str(ratings), "spearman": 1.0, "covered": 3, "pairs": 4}
    assert fitted["similarity"] == [scored | {"source_spearman": 1.0}]
    assert result("score", folder, "--similarity", ratings)["similarity"] == [scored]
    assert (
        "Spearman undefined, on 1 of 4 pairs"
        in run("curves", "score", vectors, "--similarity", ratings, "--limit", 1).out
    )

    drawn = result("plot", folder, "--word", "west", "--output", tmp_path / "curve.svg")
    steps = np.diff([WORDS.index(word) for word in drawn["words"]]) % 6
    assert set(steps) in ({1}, {5})
    assert set(WORDS) <= texts_in(tmp_path / "curve.svg")


def test_nothing_is_overwritten_unasked(compass, tmp_path):
    fit, folder = ("fit", compass[0], "--output"), tmp_path / "curves"
    result(*fit, folder)
    before = contents(folder)
    assert_refused(run("curves", *fit, folder), "--overwrite")
    (tmp_path / "groups.txt").write_text("east nowhere\n")
    assert_refused(run("curves", *fit, folder, "--overwrite", "--groups", tmp_path / "groups.txt"), "line 1: 'nowhere'")
    assert contents(folder) == before
    (tmp_path / "groups.txt").write_text("east west\n")
    result(*fit, folder, "--overwrite", "--groups", tmp_path / "groups.txt")
    assert TimeAwareEmbedding.load(folder).words_on_curve(0).tolist() == [0, 2]

    (tmp_path / "tokenizer").mkdir()
    assert_refused(run("curves", *fit, tmp_path, "--overwrite"), "belongs to no curves")
    assert_refused(run("curves", "plot", folder, "--word", "east", "--output", compass[0]), "must end in .png")


def test_curves_are_not_mixed_up_with_a_tokenizer_or_model_beside_them(compass, tmp_path):
    fit, folder = ("fit", compass[0], "--overwrite", "--output"), tmp_path / "curves"
    result(*fit, folder)
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "notes.txt").write_text("mine")
    before = contents(folder)
    assert result("score", folder, "--similarity", compass[1])["similarity"][0]["covered"] == 3
    assert_refused(run("curves", *fit, folder), "belongs to no curves")
    assert contents(folder) == before
    (tmp_path / "config.json").write_text("{}")
    assert_refused(run("curves", *fit, tmp_path), "holds a model")


def test_curves_are_fitted_to_a_model(trained, tmp_path):
    model, tokenizer = AutoModel.from_pretrained(trained[0]), AutoTokenizer.from_pretrained(trained[0])
    result("fit", trained[0], "--output", tmp_path / "curves")
    assert_close(TimeAwareEmbedding.load(tmp_path / "curves").weight, model.embed_tokens.weight)

    words = ["cat", "cup", "mat", "sells", "dog", "café"]
    (space,) = tokenizer.encode(" ")  # alone, it is no part of a word
    rows = {w: model.embed_tokens.weight[[i for i in tokenizer.encode(f" {w}") if i != space]] for w in words}
    assert min(map(len, rows.values())) > 1
    cosines = {(a, b): torch.cosine_similarity(rows[a].mean(0), rows[b].mean(0), 0) for a, b in combinations(words, 2)}
    ratings = "".join(f"{a},{b},{cosine.item():f}\n" for (a, b), cosine in cosines.items())
    (tmp_path / "ratings.csv").write_text(ratings, encoding="utf-8")
    (score,) = result("score", tmp_path / "curves", "--similarity", tmp_path / "ratings.csv")["similarity"]
    assert (score["spearman"], score["covered"]) == (pytest.approx(1), 15)
    picture = "--output", tmp_path / "picture.png"
    assert_refused(run("curves", "plot", trained[0], "--word", "a", *picture), "has no curves")
    assert_refused(run("curves", "plot", tmp_path / "curves", "--word", "cupboard", *picture), "is not one token")
    assert_refused(run("curves", "travel", trained[0], "--word", "a", "--sentence", "a", *picture), "time update")


def test_a_word_travels_differently_in_two_sentences(corpus, tmp_path):
    folder, picture = tmp_path / "model", tmp_path / "travel.svg"
    assert train(corpus, folder, "model.update=time", "model.num_phases=1", "--tokenizer", "char").status == 0
    sentences = ["--sentence", "the cat sat", "--sentence", "$a$ cat, a cats"]
    first, second = result("travel", folder, "--word", "cat", *sentences, "--output", picture)["sentences"]
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for way, prefix in ((first, "the cat"), (second, "$a$ cat")):
        ids = torch.tensor([tokenizer.encode(way["sentence"])])
        phases = torch.stack(model(ids, output_phases=True).phases)[:, 0, len(prefix) - 1, 0]
        assert way["phases"] == pytest.approx(phases.tolist(), abs=1e-5)
        assert way["moved"] == pytest.approx((phases - phases[0]).abs().tolist(), abs=1e-5)
        assert way["nearest"][0] == "t"
    assert first["phases"][1] != second["phases"][1]
    assert "2: $a$ cat, a cats" in texts_in(picture)
    assert_refused(run("curves", "travel", folder, "--word", "dog", *sentences, "--output", picture), "does not occur")


@pytest.mark.parametrize(
    "arguments",
    [
        ("plot", "--word", "a\udcff"),
        ("travel", "--word", "a\udcff", "--sentence", "a"),
        ("travel", "--word", "a", "--sentence", "a \udcff"),
    ],
)
def test_undecodable_arguments_are_refused(arguments, tmp_path):
    assert_refused(run("curves", *arguments, tmp_path, "--output", tmp_path / "a.png"), "not valid text")


def test_exact_curves_keep_the_scores_of_glove(shared_data, tmp_path):
    ratings = [shared_data / "wordsim" / f"{name}.tsv" for name in ("ws353", "ws353_sim", "men", "simlex999", "rg65")]
    scores = result("fit", shared_data / "glove" / "vectors.npz", "--output", tmp_path, "--similarity", *ratings)
    assert [round(100 * score["spearman"], 1) for score in scores["similarity"]] == [71.2, 80.2, 80.2, 40.8, 76.2]
    assert all(score["covered"] == score["pairs"] for score in scores["similarity"])
