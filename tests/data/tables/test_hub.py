import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modeling_tattention.data.tokenizer import train_tokenizer
from tattention_runtime.data.text.corpus import Corpus
from tests.support.mock_hub import run_client

CARD = b"""---
configs:
- config_name: en
  data_files:
  - {split: train, path: en-train.jsonl}
  - {split: test, path: en-test.jsonl}
- config_name: de
  data_files: de.jsonl
---
"""


CLIENT = """
from tattention_runtime.data.text.corpus import read_corpus
from modeling_tattention.data.tokenizer import load_tokenizer
from tattention_runtime.errors import InputError

def read(source, **options):
    try:
        return list(read_corpus(source, **options).documents())
    except InputError as error:
        return str(error)

print(json.dumps({
    "train": read("someone/tales", config_name="en"),
    "test": read("someone/tales", config_name="en", split="test"),
    "de": read("someone/tales", config_name="de"),
    "no config": read("someone/tales"),
    "wrong config": read("someone/tales", config_name="fr"),
    "wrong split": read("someone/tales", config_name="en", split="dev"),
    "wrong id": read("someone/else"),
    "tokens": load_tokenizer("someone/tales").tokenize("né"),
}))
"""

PARALLEL_CARD = b"""---
configs:
- config_name: fr-en
  data_files:
  - {split: train, path: "train-*"}
- config_name: damaged
  data_files: ["train-00.*", "damaged.*"]
---
"""

PARALLEL_CLIENT = """
from tattention_runtime.data.parallel.pairs import read_parallel
from tattention_runtime.errors import InputError

def read(config_name, seed=None, **options):
    try:
        text = read_parallel("someone/tales", config_name=config_name, **options)
        return list(text if seed is None else text.shuffled(seed))
    except InputError as error:
        return str(error)

results = {}
for streaming in (True, False):
    results[streaming] = {
        "pairs": read("fr-en", streaming=streaming),
        "reversed": read("fr-en", source_column="fr", streaming=streaming),
        "shuffled": [read("fr-en", seed, streaming=streaming) for seed in (0, 0, 1)],
        "wrong split": read("fr-en", split="dev", streaming=streaming),
        "wrong language": read("fr-en", source_column="de", streaming=streaming),
        "damaged": read("damaged", streaming=streaming),
        "cached": any(datasets.config.HF_DATASETS_CACHE.rglob("*.arrow")),
    }
print(json.dumps(results))
"""


def test_data_set_and_tokenizer_from_the_hub(tmp_path):
    train_tokenizer(Corpus.from_texts("c", ["é"]), "char", 300).save_pretrained(tmp_path / "tokenizer")
    files = {
        "README.md": CARD,
        "en-train.jsonl": b'{"id": 1, "text": "one"}\n{"id": 2, "text": "two"}\n',
        "en-test.jsonl": b'{"id": 3, "text": "three"}\n',
        "de.jsonl": b'{"id": 1, "text": "eins"}\n',
        **{path.name: path.read_bytes() for path in (tmp_path / "tokenizer").iterdir()},
    }
    results = run_client(CLIENT, files, tmp_path)
    assert (results["train"], results["test"], results["de"]) == (["one", "two"], ["three"], ["eins"])
    assert results["tokens"] == ["n", "é"]
    for case, words in {
        "no config": ["--dataset-config", "'en'", "'de'"],
        "wrong config": ["--dataset-config", "'fr'", "'de'"],
        "wrong split": ["--train-split", "dev", "'test'"],
        "wrong id": ["someone/else", "no such data set on the Hub"],
    }.items():
        assert all(word in results[case] for word in words), results[case]
        assert "\n" not in results[case]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_parallel_text_from_the_hub(tmp_path, suffix):
    pairs = [[f"cat {number}", f"chat {number}"] for number in range(40)]
    records = [{"translation": {"en": en, "fr": fr}} for en, fr in pairs]
    files = {"README.md": PARALLEL_CARD, f"damaged.{suffix}": b'{"translation": {"en": "a'}
    for start in (0, 20):
        shard, part = io.BytesIO(), records[start : start + 20]
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(part), shard)
        else:
            shard.write("\n".join(map(json.dumps, part)).encode())
        files[f"train-{start:02}.{suffix}"] = shard.getvalue()
    streamed, downloaded = run_client(PARALLEL_CLIENT, files, tmp_path).values()

    for results in (streamed, downloaded):
        assert results["pairs"] == pairs
        assert results["reversed"] == [[fr, en] for en, fr in pairs]
        for case, word in {"wrong split": "--train-split", "wrong language": "'en', 'fr'", "damaged": "cannot"}.items():
            assert word in results[case]
            assert "\n" not in results[case]
    assert (streamed["cached"], downloaded["cached"]) == (False, True)
    assert downloaded["shuffled"] == [pairs] * 3
    first, again, other = streamed["shuffled"]
    assert pairs != first == again != other
    assert sorted(first) == sorted(other) == sorted(pairs)
