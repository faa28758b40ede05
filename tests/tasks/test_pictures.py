"""`tattention plot`. The tests read what was drawn from the figure."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from transformers import AutoTokenizer

from modeling_tattention import ReservoirAttentionFeatureExtractor
from tests.contract.models import build, build_seq2seq
from tests.models.reservoir import models as reservoirs
from tests.support.command import assert_refused, run
from tests.support.jobs import TOKENIZER


@pytest.fixture
def draw(tmp_path, monkeypatch):
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or savefig(self, *a, **k))

    def panels(picture, *arguments):
        outcome = run("plot", picture, tmp_path, *arguments, "--output", tmp_path / "picture.png")
        assert outcome.status == 0, outcome.err
        return {axes.get_title(): axes for axes in figures[-1].axes if axes.get_title()}

    return panels


def saved(folder, make, settings):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    model = make(settings | {"vocab_size": len(tokenizer), "attn_implementation": "eager"})
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer("a $t$", return_tensors="pt")["input_ids"]


def test_a_hybrids_attention_and_projections(draw, tmp_path):
    model, ids = saved(tmp_path, build, {"mixers": ["ssm", "t_attention"]})
    (weights,) = model(ids, output_attentions=True).attentions
    (title, axes), *others = draw("attention", "--text", "a $t$").items()
    assert (title, others) == ("layer 1", [])
    assert "".join(label.get_text() for label in axes.get_xticklabels()) == "a $t$"
    assert np.allclose(axes.images[0].get_array(), weights[0].mean(0), atol=1e-6)
    head = draw("attention", "--text", "a $t$", "--layer", 1)["layer 1, head 3"]
    assert np.allclose(head.images[0].get_array(), weights[0, 3], atol=1e-6)

    z, drawn = list(draw("projections").values())[1].lines[5].get_data()
    projection, u = model.model.layers[1].mixer.projection, z / (1 + abs(z))
    terms = [projection.slope, projection.bias, *projection.coefficients]
    expected = sum(5 * float(term[1, 5]) * basis for term, basis in zip(terms, (z, 1, u, u**2, u**3), strict=True))
    assert np.allclose(drawn, expected, atol=1e-5)
    assert_refused(run("plot", "projections", tmp_path, "--layer", 0, "--output", tmp_path / "a.png"), "these have: 1")


def test_a_translations_attention(draw, tmp_path):
    model, ids = saved(tmp_path, build_seq2seq, {})
    panels = draw("attention", "--text", "a $t$")
    assert len(panels) == 1 + 2 + 2
    first_step = model(ids, labels=ids[:, :1], output_attentions=True).cross_attentions[1][0].mean(0)[0]
    assert np.allclose(panels["cross, layer 1"].images[0].get_array()[0], first_step, atol=1e-5)
    assert_refused(run("plot", "projections", tmp_path, "--output", tmp_path / "a.png"), "no t_attention layer")


def test_a_reservoirs_attention(draw, tmp_path):
    model = reservoirs.build({}, problem_type="single_label_classification").requires_grad_(False)
    series = torch.randn(1, 5, 2)
    for part in (model, ReservoirAttentionFeatureExtractor([0, 0], [1, 1])):
        part.save_pretrained(tmp_path)
    (tmp_path / "series.jsonl").write_text(f'{{"series": {series[0].tolist()}}}')
    drawn = draw("attention", "--data", tmp_path / "series.jsonl")["unit 2"].images[0].get_array()
    assert np.allclose(drawn, model(series, output_attentions=True).attentions[0][0, 2], atol=1e-6)
    assert_refused(run("plot", "attention", tmp_path, "--text", "a", "--output", tmp_path / "a.png"), "needs --data")


def test_undecodable_text_is_refused(tmp_path):
    outcome = run("plot", "attention", tmp_path, "--text", "a\udcff", "--output", tmp_path / "a.png")
    assert_refused(outcome, "--text is not valid text")
