"""A data set in memory is read as the same rows in a file are."""

import json
import pickle

import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from modeling_tattention.tasks.translation.data import TranslationData
from tattention_runtime.data.parallel.pairs import read_parallel
from tattention_runtime.data.series.labelled import read_examples
from tattention_runtime.data.series.schema import Expected, Layout
from tattention_runtime.data.sources import as_source
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.errors import InputError
from tests.data.helpers import write

FORMS = {
    "plain": lambda rows: rows,
    "formatted": lambda rows: rows.with_format("numpy"),
    "selected": lambda rows: rows.select([3, 2, 1, 0]).select([3, 2, 1, 0]),
    "splits": lambda rows: DatasetDict(test=rows.select([0]), train=rows),
    "stream": lambda rows: rows.to_iterable_dataset().with_format("numpy"),
}
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "No", "weight": 0}]


def corpus(source):
    return list(read_corpus(source, takes_conversations=True).documents())


def examples(source):
    read = read_examples(source, Layout(), Expected())
    return [one if isinstance(one, str) else one.tolist() for one in read.inputs], read.labels


READERS = {
    "text": (lambda i: {"text": f"Row {i}."}, corpus),
    "chat": (lambda i: {"messages": [*TURNS, TURNS[0], {"role": "assistant", "content": str(i)}]}, corpus),
    "pairs": (lambda i: {"source": f"one {i}", "target": f"un {i}"}, lambda source: list(read_parallel(source))),
    "series": (lambda i: {"series": [[i, 0.1], [2.5, i], [1, 3]], "label": "ab"[i % 2]}, examples),
    "labelled text": (lambda i: {"text": f"Row {i}.", "label": i % 2}, examples),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", READERS)
def test_a_data_set_is_read_as_its_file_is(tmp_path, kind, form):
    row, read = READERS[kind]
    rows = list(map(row, range(4)))
    path = write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    source = as_source(FORMS[form](Dataset.from_list(rows)), "train")
    assert read(pickle.loads(pickle.dumps(source))) == read(as_source(path, "train"))


def test_messages_that_datasets_stores_as_json_text_are_read(tmp_path):
    rows = [READERS["chat"][0](i) for i in range(2)]
    path = str(write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows))))
    dataset = Dataset.from_json(path, cache_dir=str(tmp_path))
    dataset.to_parquet(tmp_path / "rows.parquet")
    assert corpus(as_source(dataset, "train")) == corpus(str(tmp_path / "rows.parquet")) == corpus(path)


@pytest.mark.parametrize("form", ["plain", "stream"])
def test_classes_keep_their_names(form):
    rows = Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]}).cast_column(
        "label", ClassLabel(names=["no", "yes"])
    )
    assert examples(as_source(FORMS[form](rows), "train"))[1] == ["yes", "no"]


def test_what_cannot_be_read_is_refused():
    rows = Dataset.from_dict({"text": ["a"]})
    for data, cause in [(["a"], "not a list"), (rows.with_transform(dict), "map"), ("<train data>", "pass it again")]:
        with pytest.raises(InputError, match=cause):
            corpus(as_source(data, "train"))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("validated", "sizes"), [(5, (35, 5)), (40, (36, 4))])
def test_no_validation_pair_is_trained_on(validated, sizes, streaming):
    rows = Dataset.from_list([{"source": f"cat {number}", "target": f"chat {number}"} for number in range(40)])
    sources = {"train": as_source(rows, "train"), "eval": as_source(rows.take(validated), "eval")}
    pairs = TranslationData(**sources, streaming=streaming).read()
    assert (len(pairs.train), len(pairs.validation)) == sizes
    assert pairs.held_out == set(pairs.validation)
    assert pairs.held_out.isdisjoint(pairs.train)
    assert len(TranslationData(**sources, keep_copies=True).read().train) == 40
