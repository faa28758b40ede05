"""Labelled text, and telling it from series."""

import datasets
import pytest

from tests.data.helpers import model, read

TEXTS = ['a 5" disk is fine', "not\u2028good at all, no", "yes"]


@pytest.mark.parametrize(
    ("name", "header", "form"),
    [
        ("a.tsv", "sentence\tlabel\n", "{text}\t{label}"),
        ("a.tsv", "", "{label}\t{text}"),
        ("a.txt", "", "{text}\t{label}"),
        ("a.txt", "", "__label__{label} {text}"),
        ("a.csv", "Review;Sentiment\n", "{text};{label}"),
    ],
)
def test_labelled_text(name, header, form, tmp_path):
    labels = ["pos", "neg", "pos"]
    lines = [form.format(text=text, label=label) for text, label in zip(TEXTS, labels, strict=True)]
    examples = read(tmp_path / name, header + "\n".join(lines))
    assert (examples.inputs, examples.labels) == (TEXTS, labels)


def test_a_data_sets_classes_have_their_names(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    datasets.Dataset.from_dict({"text": TEXTS, "label": [1, 0, 1]}, features).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved").labels == ["good", "bad", "good"]


def test_text_beside_an_id_and_a_label_is_no_series(tmp_path):
    content = "17\t1\tthe best film of the year\n4\t0\tdull\n9\t0\tnot one that I would see again\n"
    examples = read(tmp_path / "a.tsv", content, label_column="2")
    assert (examples.inputs[1], examples.labels) == ("dull", ["1", "0", "0"])


def test_one_line_of_numbers_does_not_make_text_a_series(tmp_path):
    examples = read(tmp_path / "a.tsv", "sentence\tlabel\nfine\t1\n1, 2, 3, 4, go\t1\ndull\t0\nslow\t0\n")
    assert examples.inputs == ["fine", "1, 2, 3, 4, go", "dull", "slow"]


@pytest.mark.parametrize("header", ["", "text\n", "Tweet\n"])
def test_the_first_text_to_classify_is_no_header(header, tmp_path):
    content = header + '"the best film of the year, by far"\ndull\n'
    examples = read(tmp_path / "a.csv", content, model(is_text=True))
    assert examples.inputs == ["the best film of the year, by far", "dull"]


def test_a_short_first_text_taken_for_a_header_is_named(tmp_path, caplog):
    read(tmp_path / "a.csv", "great\ndull\n", model(is_text=True))
    assert "'great' is read as a header" in caplog.text
