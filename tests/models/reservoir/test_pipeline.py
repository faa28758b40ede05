"""The feature extractor, the pipeline, and a checkpoint in the hands of someone without the package."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from transformers import AutoFeatureExtractor, pipeline

from modeling_tattention import ReservoirAttentionEstimator, ReservoirAttentionFeatureExtractor
from tests.models.reservoir.models import build, waves
from tests.support.forks import forked

SERIES, LABELS = waves(12)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A checkpoint, and its probabilities for SERIES."""
    folder, inputs = tmp_path_factory.mktemp("reservoir"), [values.T for values in SERIES]
    estimator = ReservoirAttentionEstimator({"num_units": 8, "unit_size": 6}, 0).fit(inputs, LABELS)
    estimator.save_pretrained(folder)
    return folder, estimator.predict_proba(inputs)


def test_the_extractor_standardises_pads_and_masks(tmp_path):
    nan = np.nan
    ReservoirAttentionFeatureExtractor.from_series([[[1e9 + 1, 7], [nan, 7]], [[1e9 + 5, 7]]]).save_pretrained(tmp_path)
    extractor = AutoFeatureExtractor.from_pretrained(tmp_path)
    batch = extractor([[[1e9 + 7, 7], [nan, 8]], [[1e9 + 3, 7], [nan, nan]]], return_tensors="pt")
    assert_allclose(batch["input_values"], [[[2, 0], [nan, 1]], [[0, 0], [0, 0]]])
    assert batch["attention_mask"].tolist() == [[1, 1], [1, 0]]
    assert extractor([[nan, nan]], is_chunk=True)["attention_mask"].tolist() == [[1]]


@pytest.mark.parametrize(
    ("series", "shape"),
    [([1, 2, 3], (1, 3, 1)), ([[1], [2]], (1, 2, 1)), ([[1, 2, 3], [4]], (2, 3, 1)), (np.ones((4, 2, 1)), (4, 2, 1))],
)
def test_one_series_is_told_from_a_batch(series, shape):
    assert ReservoirAttentionFeatureExtractor()(series)["input_values"].shape == shape


@pytest.mark.parametrize(
    ("series", "cause"),
    [
        (np.ones((5, 3)), "has 3 channel"),
        ([[1, 2], [3, np.inf]], "series 1: step 1 holds an infinite"),
        ([np.nan], "every"),
    ],
)
def test_a_bad_series_is_refused(series, cause):
    with pytest.raises(ValueError, match=cause):
        ReservoirAttentionFeatureExtractor()(series)


def test_the_pipeline_agrees_with_the_estimator(saved):
    folder, probabilities = saved
    classify = pipeline("sequence-classification", str(folder))
    results = classify(SERIES, batch_size=5)
    assert [result["label"] for result in results] == LABELS
    assert_allclose([result["score"] for result in results], probabilities.max(1), atol=1e-4)
    (ranking,) = classify(SERIES[0].tolist(), top_k=None)
    assert_allclose([entry["score"] for entry in ranking], sorted(probabilities[0], reverse=True), atol=1e-4)


def test_the_pipeline_gives_a_result_for_each_real_step():
    extractor = ReservoirAttentionFeatureExtractor.from_series(SERIES)
    classify = pipeline("sequence-classification", build({"output_per_step": True}), feature_extractor=extractor)
    assert list(map(len, classify(SERIES[:3], batch_size=3))) == list(map(len, SERIES[:3]))


def test_the_script_fine_tunes_the_closed_form(saved, tmp_path, monkeypatch, capsys):
    """On labels that are each one class further on, so that the model starts with none right."""
    names = sorted(set(LABELS))
    shifted = [names[names.index(label) - 1] for label in LABELS]
    lines = [json.dumps({"series": x.tolist(), "label": y}) for x, y in zip(SERIES, shifted, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines * 2))
    files = map(str, (saved[0], tmp_path / "a.jsonl", tmp_path / "new"))
    monkeypatch.setattr(sys, "argv", ["", *files, "--max-steps=20", "--learning-rate=3e-2"])
    runpy.run_path(str(Path(__file__).parents[3] / "scripts" / "finetune_classifier.py"))
    assert "0.000 before, 1.000 after" in capsys.readouterr().out
    assert [result["label"] for result in pipeline("sequence-classification", str(tmp_path / "new"))(SERIES)] == shifted


STRANGER = """
import json, sys
sys.modules["modeling_tattention"] = None
from transformers import AutoFeatureExtractor, AutoModelForSequenceClassification

for source in sys.argv[1:3]:
    model = AutoModelForSequenceClassification.from_pretrained(source, trust_remote_code=True)
    extractor = AutoFeatureExtractor.from_pretrained(source, trust_remote_code=True)
    logits = model(**extractor(json.loads(sys.argv[3]), return_tensors="pt")).logits
    logits.sum().backward()
    model.save_pretrained(sys.argv[2])
    extractor.save_pretrained(sys.argv[2])
print(logits.softmax(-1).tolist())
"""


def test_someone_without_the_package_loads_it_and_saves_it_again(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    series = json.dumps([x.tolist() for x in SERIES])
    printed = forked("-c", STRANGER, saved[0], tmp_path / "again", series, cwd=tmp_path)
    assert_allclose(json.loads(printed), saved[1], atol=1e-4)


def test_a_data_frames_channels_are_matched_by_name():
    extractor = ReservoirAttentionFeatureExtractor([0, 10], [1, 2], ["x", "y"])
    assert_allclose(extractor(pd.DataFrame({"y": [12, 16], "x": [5, 7]}))["input_values"], [[[5, 1], [7, 3]]])
