"""The figures in the docs and the model cards are those of the committed results."""

import json
import runpy
import shutil
import statistics
import sys

import pytest
from huggingface_hub import ModelCard
from matplotlib.figure import Figure

from modeling_tattention.tasks.comparison.report import table
from tests.docs.pages import ROOT, text_of

RESULTS = ROOT / "docs" / "results"
# For each page, the scripts whose output it holds. With their results in place, they read no data and train nothing.
PRINTED = [
    ("performance.md", "benchmarks/suite.py --output ."),
    ("reservoir.md", "benchmarks/reservoir_vs_minirocket.py UCR OTHERS --json reservoir_archive.json"),
    ("reservoir.md", "benchmarks/reservoir_at_scale.py TRAIN --json reservoir_scale.json"),
    ("quality.md", "studies/shakespeare.py TEXT --seeds 2 --json shakespeare.json"),
    ("quality.md", "studies/recall.py --json recall.json"),
    ("studies/bases.md", "studies/bases.py FOLDER --json bases.json"),
    ("studies/mixers.md", "studies/mixers.py FOLDER --json mixers.json"),
    ("studies/wiener.md", "studies/wiener.py FOLDER --json wiener.json"),
    ("studies/reservoir.md", "studies/reservoir_map.py --train TRAIN --test TEST --json reservoir_map.json"),
]


def saved(name):
    return json.loads(text_of(RESULTS / f"{name}.json"))


def assert_holds(page, printed):
    lines, text = [line for line in printed.splitlines() if line], " ".join(text_of(ROOT / "docs" / page).split())
    assert len(lines) > 5
    assert [line for line in lines if " ".join(line.split()) not in text] == []


@pytest.mark.parametrize(("page", "command"), PRINTED)
def test_a_page_holds_what_its_script_prints(page, command, tmp_path, monkeypatch, capsys):
    script, *arguments = command.split()
    path = ROOT / "scripts" / script
    monkeypatch.chdir(shutil.copytree(RESULTS, tmp_path / "results"))
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    for start in ("concurrent.futures.ProcessPoolExecutor.submit", "subprocess.run"):
        monkeypatch.setattr(start, lambda *job, **_: pytest.fail(f"no result is saved for {job[-1]}"))
    runpy.run_path(str(path), run_name="__main__")
    assert_holds(page, capsys.readouterr().out)


def test_the_colour_study_holds_its_table(monkeypatch):
    """Its command first checks the images against the results, and they are not in the repository."""
    monkeypatch.syspath_prepend(ROOT / "scripts" / "studies")
    results_table = runpy.run_path(str(ROOT / "scripts" / "studies" / "colour.py"))["results_table"]
    assert_holds("studies/colour.md", results_table(saved("colour")["runs"]))


@pytest.mark.parametrize("name", ["compare_books", "compare_wikitext", "compare_parts"])
def test_a_comparisons_table_is_that_of_its_runs(name):
    results = saved(name)
    rows = [line for line in table(results).splitlines() if line.startswith("| ")]
    text = " ".join(text_of(ROOT / "docs" / "quality.md").split())
    assert [row for row in rows if " ".join(row.split()) not in text] == []


def mean_of(name, metric, **fields):
    return statistics.mean(run[metric] for run in saved(name)["runs"] if fields.items() <= run.items())


def measured(card):
    if card == "t-attention":
        return [round(mean_of("shakespeare", "loss", contender="t_attention", searching=False), 3)]
    if card == "wiener":
        return [round(mean_of("multi30k", metric, contender="wiener"), 1) for metric in ("bleu", "chrf")]
    seeds = saved("reservoir_archive")["others"]["JapaneseVowels"]["Reservoir"]
    return [round(statistics.mean(accuracy for accuracy, _ in seeds) / 100, 3)]


@pytest.mark.parametrize("name", ["t-attention", "wiener", "reservoir"])
def test_a_card_has_the_hubs_metadata_and_the_measured_results(name):
    card = ModelCard.load(ROOT / "model_cards" / f"{name}.md")
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
    assert [result.metric_value for result in card.data.eval_results] == measured(name)
