"""Every example in the docs runs, page by page and in order, on stand-ins for its files and for a step of training."""

import io
import re
import shutil
from pathlib import Path

import pytest

from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.configuration import MIXERS
from tests.contract.models import NUM_BASIS
from tests.docs.pages import WRITTEN, examples_of, for_each, text_of
from tests.docs.stand_ins import HUB_IDS, LABELS, MODEL, SERIES, lay_out
from tests.support.command import run
from tests.support.parsing import assert_accepted, check_script

LAUNCHERS = "torchrun", "accelerate"  # tests/contract/ starts these
ONE_LAYER = "model.num_hidden_layers=1"
NOT_OURS = "transformers", "make", "hf", "pip", "git", "cd", ".", "npm", "node"


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    lay_out(folder := tmp_path_factory.mktemp("docs"))
    return folder


@pytest.fixture(scope="module")
def exports():
    """The folder that each `export` has written, since tracing takes seconds."""
    return {}


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch, short_conversions):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setattr("modeling_tattention.training.run.Run.steps_for", lambda *_: 1)
    monkeypatch.setattr("modeling_tattention.training.trainer.save_loss_plot", lambda *_: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    before = [(registry, dict(registry)) for registry in (MIXERS, BASES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


def run_command(*written, exports):
    words = [HUB_IDS.get(word, word) for word in written[: written.index(">") if ">" in written else None]]
    assert_accepted(lambda: run(*words))
    if "--push-to-hub" in words:  # tests/training/ uploads to a mock
        words = words[: words.index("--push-to-hub")]
    if words[0] == "train" and "--output" in words and words[words.index("--output") + 1] == MODEL:
        shutil.rmtree(MODEL)
    if "--train" in words and words[1] not in ("classifier", "detector"):
        words += ["--max-steps", "1", "--set", "training.per_device_train_batch_size=1", "training.save_strategy=no"]
    if "--train" in words and "--model" not in words and (words[0] == "compare" or words[1] == "lm"):
        words += [ONE_LAYER, *["--reference-set", ONE_LAYER] * (words[0] == "compare")]
    if words[0] in ("generate", "chat"):
        words += ["--max-new-tokens", "8"]
    if written in exports:  # another page has run this very line
        shutil.copytree(exports[written], words[words.index("--output") + 1])
        return
    outcome = run(*words, *(["--seeds", "1", "--lengths", "1"] if words[0] == "compare" else []))
    assert outcome.status == 0, f"{' '.join(written)}\n{outcome.err}"
    if words[0] == "export":
        exports[written] = Path(words[words.index("--output") + 1]).resolve()


@for_each([page for page in WRITTEN if any(examples_of(page))])
@pytest.mark.usefixtures("workplace")
def test_the_examples_run(page, exports):
    given = {"X": SERIES, "y": LABELS, "series": SERIES[0].T, "chunks": [SERIES[0].T[:5], SERIES[0].T[5:]]}
    for example in examples_of(page):
        if isinstance(example, str):
            exec(compile(re.sub(r"step in range\(\d+\)", "step in range(1)", example), page.name, "exec"), given)
        elif example[0] == "tattention":
            run_command(*example[1:], exports=exports)
        elif example[0] == "python":
            check_script(*example[1:])
        elif example[0] in LAUNCHERS:
            words = example[example.index("modeling_tattention") + 1 :]
            assert_accepted(lambda: run(*words))  # noqa: B023
        else:
            assert example[0] in NOT_OURS


@for_each([page for page in WRITTEN if "```yaml" in text_of(page)])
@pytest.mark.usefixtures("workplace")
def test_the_recipes_run(page):
    Path("recipe.yaml").write_text(text_of(page).partition("```yaml\n")[2].partition("```")[0], encoding="utf-8")
    size = "--set", f"model.num_basis={NUM_BASIS['fourier']}"  # whose kernel other tests have compiled
    outcome = run("train", "lm", "--recipe", "recipe.yaml", "--max-steps", 1, "--output", "runs/recipe", *size)
    assert outcome.status == 0, outcome.err
