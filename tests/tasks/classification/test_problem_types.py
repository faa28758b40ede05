"""A starting model keeps its kind of labels, which the data may not have."""

import json
from contextlib import nullcontext

import pytest

from modeling_tattention import TAttentionForSequenceClassification
from modeling_tattention.tasks.classification.data import label_set_for
from tattention_runtime.data.series.examples import Examples
from tattention_runtime.data.series.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet
from tattention_runtime.errors import InputError
from tests.support.command import assert_refused, run
from tests.support.exports import language_model


@pytest.mark.parametrize(
    ("kind", "asked", "labels", "is_refused"),
    [
        (MULTI_LABEL, None, ["a", "b"], True),
        (MULTI_LABEL, None, ["x", "y"], True),
        (MULTI_LABEL, None, ["a;b", "b"], False),
        (MULTI_LABEL, MULTI_LABEL, ["a", "b"], False),
        (REGRESSION, None, ["0", "1"], True),
        (REGRESSION, None, ["0.5", "1"], False),
    ],
)
def test_labels_that_look_like_classes_need_a_problem_type(kind, asked, labels, is_refused):
    known = LabelSet(kind, ["value"] if kind == REGRESSION else ["a", "b"])
    examples = Examples("data", ["line 1", "line 2"], ["one", "two"], labels=labels)
    with pytest.raises(InputError, match="problem_type=") if is_refused else nullcontext():
        assert label_set_for(examples, asked, known).problem_type == kind


def test_the_advice_works_for_a_model_of_text(tmp_path):
    fields = {"id2label": dict(enumerate("ab")), "problem_type": MULTI_LABEL}
    language_model(tmp_path / "start", TAttentionForSequenceClassification, **fields)
    (tmp_path / "texts.csv").write_text("text,label\nthe cat,a\nthe mat,b\n")
    command = "train", "classifier", "--model", tmp_path / "start", "--train", tmp_path / "texts.csv", "--max-steps", 1
    assert_refused(run(*command, "--output", tmp_path / "a"), f"model.problem_type={SINGLE_LABEL}")
    assert run(*command, "--output", tmp_path / "b", "--set", f"model.problem_type={SINGLE_LABEL}").status == 0
    assert json.loads((tmp_path / "b" / "config.json").read_text())["problem_type"] == SINGLE_LABEL


@pytest.mark.parametrize("option", ["neftune_noise_alpha=5", "torch_compile=true"])
def test_what_cannot_apply_to_series_is_refused_by_name(option, tmp_path):
    (tmp_path / "a.csv").write_text("t1,t2,t3,label\n1,2,4,a\n3,1,0,b\n")
    command = "train", "classifier", "--train", tmp_path / "a.csv", "--method", "gradient", "--output", tmp_path / "run"
    outcome = run(*command, "--set", f"training.{option}")
    assert outcome.status == 1
    assert f"error: training.{option.partition('=')[0]}" in outcome.err
