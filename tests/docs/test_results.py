"""The figures in the docs and the model cards are those of the committed results."""

import json
import re
import runpy
import shutil
import sys

import pytest
from huggingface_hub import ModelCard
from matplotlib.figure import Figure

from modeling_tattention.tasks.comparison.report import table
from modeling_tattention.tasks.lm.dial import RUNGS
from tests.docs.pages import ROOT, assert_current, for_each, prose_of, text_of

RESULTS = ROOT / "docs" / "results"
PRETRAINED = "studies/pretrained_wiener.py WMT14 MULTI30K --json pretrained_wiener.json --parts"
# A table is named by its heading and its place under it. With their results there, scripts read and train nothing.
PRINTED = [
    ("Sizing by time", 0, "studies/ladder.py TRAIN VALIDATION --json ladder.json"),
    ("Mixers", 0, "studies/shakespeare.py TEXT --seeds 2 --json shakespeare.json"),
    ("Mixers", 1, "studies/mixers.py FOLDER --json mixers.json"),
    ("Recall", 0, "studies/recall.py --json recall.json"),
    ("Speed", 0, "benchmarks/suite.py --output ."),
    ("Launches", 0, "benchmarks/launches.py --json launches.json"),
    ("Completing code", 0, "studies/completion.py MODEL FOLDER --json completion.json"),
    ("Text classification", 0, "studies/sst2.py FOLDER MODEL --seeds 2 --json sst2.json"),
    ("A pretrained translator", 0, f"{PRETRAINED} news"),
    ("A pretrained translator", 1, f"{PRETRAINED} speed"),
    ("A pretrained translator", 2, f"{PRETRAINED} gains"),
    ("A pretrained translator", 3, f"{PRETRAINED} tuned"),
    ("The parts of Wiener attention", 0, "studies/wiener.py FOLDER --json wiener.json"),
    ("Time series", 0, "benchmarks/reservoir_vs_minirocket.py UCR OTHERS --json reservoir_archive.json"),
    ("Time series", 1, "benchmarks/reservoir_at_scale.py TRAIN --json reservoir_scale.json"),
    *(("New people", place, "studies/new_people.py WISDM BARBELL --json new_people.json") for place in (0, 1)),
    *(("The unknown", place, "studies/new_people.py WISDM BARBELL --json new_people.json") for place in (0, 1)),
    ("Events", 0, "studies/events.py WISDM --json events.json"),
    ("The poster's model", 0, "studies/reservoir_map.py --train TRAIN --test TEST --json reservoir_map.json"),
    ("Bases", 0, "studies/bases.py FOLDER --json bases.json"),
]
COMPARED = [
    ("Time to Llama's loss", 0, "compare_books"),
    ("The rest of the recipe", 0, "compare_parts"),
]


def saved(name):
    return json.loads(text_of(RESULTS / f"{name}.json"))


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def section(heading):
    return re.split(r"(?m)^#+ ", re.split(rf"(?m)^#+ {heading}\n", prose_of(ROOT / "docs" / "results.md"))[1])[0]


def assert_drawn_from(rows, heading, place):
    """The page may leave out rows and columns, and join the rows that have one name."""
    _, *shown = rows_of(re.findall(r"(?m)(?:^\|.*\n)+", section(heading))[place])
    assert len(shown) > 1
    for name, *cells in shown:
        known = iter([cell for row in rows if row[0] == name for cell in row[1:]])
        assert [cell for cell in cells if cell and cell not in known] == [], name  # in this order


@pytest.mark.parametrize(("heading", "place", "command"), PRINTED)
def test_a_table_is_what_its_script_prints(heading, place, command, tmp_path, monkeypatch, capsys):
    script, *arguments = command.split()
    path = ROOT / "scripts" / script
    monkeypatch.chdir(shutil.copytree(RESULTS, tmp_path / "results"))
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    monkeypatch.setattr("platform.processor", lambda: "")  # which starts a process
    for start in ("concurrent.futures.ProcessPoolExecutor.submit", "subprocess.run"):
        monkeypatch.setattr(start, lambda *job, **_: pytest.fail(f"no result is saved for {job[-1]}"))
    runpy.run_path(str(path), run_name="__main__")
    assert_drawn_from(rows_of(capsys.readouterr().out), heading, place)


@pytest.mark.parametrize(("heading", "place", "name"), COMPARED)
def test_a_comparisons_table_is_that_of_its_runs(heading, place, name):
    assert_drawn_from(rows_of(table(saved(name))), heading, place)


@pytest.mark.parametrize(("place", "name"), [(0, "multi30k"), (1, "multi30k_v1")])
def test_a_translations_table_is_that_of_its_runs(place, name):
    measures = "validation_bleu", "bleu", "minutes"
    rows = [[run["contender"], *(f"{run[key]:.1f}" for key in measures if key in run)] for run in saved(name)["runs"]]
    assert_drawn_from(rows, "Translation", place)


@pytest.mark.parametrize(
    ("heading", "script", "function", "name", "key"),
    [
        ("Exported models", "benchmarks/measure.py", "rows_table", "exported_models", "rows"),
    ],
)
def test_a_table_is_that_of_its_saved_rows(heading, script, function, name, key, monkeypatch):
    path = ROOT / "scripts" / script
    monkeypatch.syspath_prepend(path.parent)
    assert_drawn_from(rows_of(runpy.run_path(str(path))[function](saved(name)[key])), heading, 0)


def test_the_table_of_the_memory_is_that_of_its_runs():
    columns = []
    for counts, plain, *remembering in (saved(f"memory_{text}")["runs"] for text in ("books", "code")):
        readings = [plain[key] for key in ("in_separate_windows", "bits_per_byte", "sliding")]
        columns.append([counts["bits_per_byte"], *readings, *(run["bits_per_byte"] for run in remembering)])
    shown = list(zip(*rows_of(section("The memory"))[1:], strict=True))[1:]
    for cells, scores in zip(shown, columns, strict=True):
        assert [float(cell) for cell in cells if cell] == pytest.approx(scores, abs=5.1e-4)


def test_the_table_of_rungs_is_the_dials():
    shown = [row[:5] for row in rows_of(section("Sizing by time")) if " × " in row[0]][1:]
    sizes = [[f"{rung.layers} × {rung.width}", *(f"{size:,}" for size in rung[2:5]), rung.rate] for rung in RUNGS]
    assert [[*row[:4], float(row[4])] for row in shown] == sizes


def test_the_table_of_training_from_python_is_that_of_its_runs():
    rows = [[run["trained_by"], f"{run['bits_per_byte']:.3f}"] for run in saved("from_python")["runs"]]
    assert rows_of(section("From Python"))[1:] == rows


def test_the_conversions_table_is_that_of_its_runs():
    runs = saved("convert"), saved("convert_90_steps")
    names = {"original": "none", "removed-8": "8 with attention removed"}
    names |= {f"t_attention-{count}": f"{count} to `t_attention`" for count in (4, 8)}
    rows = [
        [shown, f"{run[key]:.2f}"]
        for name, shown in names.items()
        for run in runs
        if (key := f"perplexity of {name}") in run
    ]
    rows += [[shown, f"{runs[0]['speed'][name]['cache_bytes'] / 2**20:.1f}"] for name, shown in names.items()]
    assert_drawn_from(rows, "Conversion", 0)


def test_the_colour_study_has_the_gains_and_losses_that_the_page_counts(monkeypatch):
    """Its command first checks the images against the results, and they are not in the repository."""
    monkeypatch.syspath_prepend(ROOT / "scripts" / "studies")
    printed = runpy.run_path(str(ROOT / "scripts" / "studies" / "colour.py"))["results_table"](saved("colour")["runs"])
    rows = [row for row in rows_of(printed)[1:] if not row[0].startswith(("no change", "control", "*"))]
    cells = [cell for row in rows for cell in row[2:]]
    counts = [len(cells), *(sum(arrow in cell for cell in cells) for arrow in "↓↑")]
    assert [int(count) for count in re.findall(r"(\d+) (?:cases|are)", section("Colours"))] == counts


def test_the_cards_have_the_measured_results():
    assert_current("cards")


@for_each(sorted(ROOT.glob("model_cards/*.md")))
def test_a_card_has_the_hubs_metadata(page):
    card = ModelCard.load(page)
    assert (card.data.license, card.data.library_name) == ("mit", "transformers")
