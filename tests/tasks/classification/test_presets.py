"""The command's reservoirs, from Python."""

import pytest
from datasets import Dataset
from torch.testing import assert_close
from transformers import set_seed

from modeling_tattention import (
    ReservoirAttentionClassifier,
    ReservoirAttentionConfig,
    ReservoirAttentionFeatureExtractor,
    fit_readout,
)
from modeling_tattention.tasks.train import train
from tests.models.reservoir.models import waves
from tests.support.command import weights

SERIES, LABELS = waves(12, names=(0, 1, 2), lengths=(20, 60))
DATA = Dataset.from_dict({"series": [one.tolist() for one in SERIES], "label": LABELS})


def test_the_preset_and_fit_readout_give_what_train_gives_for_a_data_set(tmp_path):
    train("classifier", train=DATA, output=tmp_path)
    inputs = ReservoirAttentionFeatureExtractor.from_series(SERIES)(SERIES, padding=False)["input_values"]
    set_seed(42)
    config = ReservoirAttentionConfig.from_preset("quick", series=inputs, num_labels=3, wiring_seed=42)
    fit_readout(model := ReservoirAttentionClassifier(config), inputs, LABELS)
    assert_close(dict(model.state_dict()), weights(tmp_path))


def test_a_preset_is_sized_by_its_fields():
    sizes = {"input_size": 3, "series_length": 250}
    config = ReservoirAttentionConfig.from_preset("reservoir", **sizes)
    assert config == ReservoirAttentionConfig.from_preset("quick", **sizes)
    assert (config.num_units, config.max_gap) == (512, 25)
    assert ReservoirAttentionConfig.from_preset("gradient", **sizes).min_leak == 0.004


@pytest.mark.parametrize(("preset", "min_leak", "truncation"), [(None, 0.025, None), ("reservoir-poster", 1, 4)])
def test_gradient_descent_takes_a_preset(preset, min_leak, truncation, tmp_path):
    data = DATA.map(lambda row: {"series": (row["series"] * 2)[:40]})
    train("classifier", train=data, output=tmp_path, preset=preset, max_steps=1)
    config = ReservoirAttentionConfig.from_pretrained(tmp_path)
    assert (config.group_size, config.min_leak, config.truncation_length) == (None, min_leak, truncation)
