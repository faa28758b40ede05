"""Whole folders and programs from the first release. Never regenerated: a failure means a break.

runs/v1.tar.xz holds data, and for each task a run of four steps, with its source and its checkpoint of step 2. The
tokenizer of `lm-bos` and `convert` adds a BOS token. There is also the program of that release's docs/extending.md,
and in expected.json what all these gave there.
"""

import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from torch.testing import assert_close

import modeling_tattention
from modeling_tattention.models.common.source import flat_source
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.configuration import MIXERS
from tests.support.command import assert_refused, contents, run, weights
from tests.support.forks import forked

FAMILIES = {"lm": "t_attention", "translation": "wiener", "classifier": "reservoir"}
STRANGER = """
import sys
sys.modules["modeling_tattention"] = None
from transformers.cli.serving import model_manager
from transformers import pipeline

for folder in sys.argv[1:]:
    task = {"l": "text-generation", "t": "text-translation", "c": "sequence-classification"}[folder[0]]
    example, options = ([[1, 2]] * 3, {}) if folder[0] == "c" else ("a cat", {"max_new_tokens": 1})
    run = pipeline(task, folder, trust_remote_code=True, device="cpu")
    assert run(example, **options)
    # This is how `transformers serve` finds a model's class.
    assert getattr(model_manager.transformers, run.model.config.architectures[0]).from_pretrained(folder)
    print(type(run.model).__module__.rpartition(".")[2])
"""


@pytest.fixture
def expected(unpack):
    return unpack("v1")


def source_in(folder):
    return {path.name for path in Path(folder).glob("*.py")}


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("name", ["lm", "lm-bos", "translation", "classifier", "convert"])
def test_a_half_finished_run_resumes_to_the_releases_own_weights(name):
    folder = Path(name)
    unbroken, scores = weights(shutil.copytree(folder, Path("copy"))), json.loads((folder / "metrics.json").read_text())
    for path in folder.iterdir():
        if path.is_file() and path.name != "training_recipe.yaml":
            path.unlink()
    command = ["convert", "llama"] if name == "convert" else ["train", name.removesuffix("-bos")]
    outcome = run(*command, "--output", folder, "--resume", "--device", "cpu", "--json")
    assert outcome.status == 0, outcome.err
    resumed = {key: weight for key, weight in weights(folder).items() if not key.startswith("novelty.")}  # it is newer
    assert_close(resumed, unbroken, atol=2e-5, rtol=0)  # a step moves a weight by 1e-4 or more
    for measure in {"loss", "perplexity", "tokens", "accuracy", "bleu"} & set(scores):
        assert json.loads(outcome.out)[measure] == pytest.approx(scores[measure], rel=1e-4)


def test_the_commands_print_what_they_did(expected):
    for command, printed in expected["printed"].items():
        now = run(*command.split(), "--device", "cpu", *["--no-heal"] * command.startswith("generate")).out
        if command.endswith("--json"):
            now, printed = json.loads(now), pytest.approx(json.loads(printed), rel=1e-5)
        assert now == printed, command


def test_a_program_that_adds_a_mixer_and_a_basis_gives_its_logits(expected, monkeypatch):
    monkeypatch.setitem(MIXERS, "shared_projection", None)  # so that both go again
    monkeypatch.setitem(BASES, "steps", BASES["haar"])
    # These are the changelog's upgrade steps.
    program = re.sub(r"modeling_tattention\.\w+ import", "modeling_tattention import", Path("extending.py").read_text())
    Path("extending.py").write_text(re.sub(r"Basis\(steps, .*", "Basis(steps)", program))
    assert np.allclose(runpy.run_path("extending.py")["logits"], expected["logits"], atol=1e-6)


@pytest.mark.usefixtures("expected")
def test_saving_over_a_released_checkpoint_gives_todays_source_and_keeps_the_users(tmp_path):
    folders = FAMILIES | {"classifier-extractor": "reservoir"}
    shutil.copytree("classifier", "classifier-extractor")
    for folder, family in folders.items():
        Path(folder, "mine.py").write_text("# Mine.")
        config, before = transformers.AutoConfig.from_pretrained(folder), source_in(folder)
        kind = "ReservoirAttentionFeatureExtractor" if "extractor" in folder else config.architectures[0]
        getattr(modeling_tattention, kind).from_pretrained(folder).save_pretrained(folder)
        assert source_in(folder) == {*flat_source(family), *before}  # that release's files bear no mark of ours
    printed = forked("-c", STRANGER, *folders, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
    assert printed.split() == [*(f"{family}_modeling" for family in FAMILIES.values()), "modeling_reservoir"]


@pytest.mark.usefixtures("expected")
def test_a_run_without_a_list_of_its_files_is_not_overwritten():
    before = contents(Path("translation"))
    outcome = run("train", "lm", "--recipe", "lm/training_recipe.yaml", "--output", "translation", "--overwrite")
    assert_refused(outcome, "no list of its files")
    assert contents(Path("translation")) == before


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize(("folder", "family"), FAMILIES.items())
def test_register_for_auto_class_changes_nothing(folder, family):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(modeling_tattention, config.architectures[0])
    kind.from_pretrained(folder).save_pretrained("before")
    for ours in (kind, type(config), modeling_tattention.ReservoirAttentionFeatureExtractor):
        ours.register_for_auto_class()
    kind.from_pretrained(folder).save_pretrained("after")
    assert source_in("after") == set(flat_source(family))
    assert Path("after", "config.json").read_bytes() == Path("before", "config.json").read_bytes()


@pytest.mark.parametrize("family", FAMILIES.values())
def test_a_checkpoint_holds_only_what_its_family_imports(family):
    files = flat_source(family)
    imported = {f"{name}.py" for text in files.values() for name in re.findall(r"from \.(\w+) import", text)}
    assert set(files) == {*imported, f"{family}_modeling.py"}
    assert [name for name in files if name.endswith("_modeling.py")] == [f"{family}_modeling.py"]
    unneeded = {
        "t_attention": "reservoir_",
        "wiener": "reservoir_|state_space_",
        "reservoir": "(?!common_|reservoir_|runtime_arrays)",
    }
    assert [name for name in files if re.match(unneeded[family], name)] == []
