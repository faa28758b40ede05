"""`tattention compare`."""

import json
import math

import pytest

from modeling_tattention.tasks.comparison import ladder, report
from tests.support.command import TINY, assert_refused, contents, run
from tests.support.pairs import PAIRS

SMALL = "--max-steps", 10, "--reference-set", "model.hidden_size=16", "model.num_hidden_layers=1", *TINY


@pytest.fixture
def compare(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(source for source, _ in PAIRS))
    return lambda *options: run(
        "compare", "--train", tmp_path / "text.txt", "--output", tmp_path / "out", *SMALL, *options
    )


def full_disk(_, path):
    path.write_bytes(b"half a picture")
    raise OSError("No space left on device")


def test_it_trains_what_train_lm_trains_and_resumes(compare, tmp_path, monkeypatch):
    first = json.loads(compare("--seeds", 1, "--json").out)
    assert list(first["models"]) == ["llama", "tattention", "dot_product"]
    assert first["models"]["tattention"]["share_of_reference_time"]["mean"] > 0
    assert (tmp_path / "out" / "comparison.png").read_bytes().startswith(b"\x89PNG")
    options = "--train", tmp_path / "text.txt", "--output", tmp_path / "alone", "--max-steps", 10, "--json"
    alone = json.loads(run("train", "lm", *options, *TINY, "training.seed=0", "training.keep_best=false").out)
    assert first["models"]["tattention"]["bits_per_byte"]["mean"] == pytest.approx(alone["bits_per_byte"], abs=1e-4)

    (tmp_path / "mine.yaml").write_text(
        "model: {hidden_size: 16, num_hidden_layers: 1, vocab_size: 260}\n"
        "data: {context_length: 8}\ntraining: {max_steps: 5}"
    )
    more = compare("--seeds", 1, "--lengths", 1, "--mixer", "ssm", "--recipe", tmp_path / "mine.yaml")
    assert [line.split()[1] for line in more.err.splitlines() if line.startswith("training")] == ["ssm", "mine"]
    assert "One seed cannot" in more.out
    assert f"{first['counts']['bits_per_byte']:.3f}" in more.out
    assert "tattention has not passed the counts" in more.out
    saved = json.loads((tmp_path / "out" / "comparison.json").read_text())
    assert saved["runs"][:-2] == first["runs"]
    assert saved["runs"][-1]["tokens"] == 10 * 8 * 8  # steps, the batch of its recipe, and its own context
    assert saved["recipes"]["dot_product"]["model"]["temporal_kernel"] == 3
    before = contents(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(report, "save_picture", full_disk)
        assert "run the command again" in compare("--seeds", 1, "--lengths", 1).err
    assert contents(tmp_path / "out") == before
    assert_refused(compare("model.basis=haar"), "other settings for tattention")
    (tmp_path / "text.txt").write_text("another text " * 100)
    assert_refused(compare(), "another text")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--mixer", "nope"], "unknown mixer 'nope'"),
        (["training.seed=3"], "--seeds"),
        (["--recipe", "shakespeare-char"], "all models share one"),
        (["--reference-set", "model.basis=haar"], "takes only"),
        (["--seeds", "0"], "at least 1"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(compare, tmp_path, options, cause):
    assert_refused(compare(*options), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("needed", [30, 120, 250, 300, 350, 900, 1500])
def test_the_ladder_finds_the_time_to_a_loss(needed):
    def point(steps):
        return ladder.Point(steps, 0.1 * steps, 5 - math.log(steps))

    points, goal = [point(1000)], point(needed).loss
    while steps := ladder.next_length(points, goal, 1000):
        points.append(point(steps))
    expected = None if needed > 1000 else (5, True) if needed < 50 else (pytest.approx(0.1 * needed), False)
    assert ladder.arrival(points, goal) == expected
    assert len(points) <= (3 if 200 < needed < 400 else 6)


def test_a_difference_within_the_noise_is_called_so():
    scores = {"llama": (2.00, 2.01), "tattention": (1.80, 1.82), "dot_product": (1.81, 1.83)}
    common = {"weights": 1, "table_weights": 0, "steps": 9, "tokens": 9, "bf16": False}
    runs = [
        common | {"model": name, "seed": seed, "bits_per_byte": score, "seconds": 10 + seed + 90 * (name == "llama")}
        for name in scores
        for seed, score in enumerate(scores[name])
    ]
    printed = report.table(report.summarise(runs, 9))
    assert "at most 0.10 (0.10 to 0.11)" in printed
    assert [line for line in printed.splitlines() if "noise" in line] == [
        "In bits per byte and in time, the difference between tattention and dot_product is within the noise."
    ]
