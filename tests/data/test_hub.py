import json
import os
import subprocess
import sys

from modeling_tattention.data.corpus import Corpus
from modeling_tattention.data.tokenizer import train_tokenizer
from tests.data.mock_hub import mock_hub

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

# The libraries read their endpoint on import, hence a process of its own.
CLIENT = """
import json, sys
import datasets, huggingface_hub

assert datasets.config.HF_ENDPOINT == huggingface_hub.constants.ENDPOINT == sys.argv[1]
assert sys.argv[1].startswith("http://127.0.0.1:")

datasets.config.USE_PARQUET_EXPORT = False  # the data set viewer lives on another host

def stay_on_loopback(event, args):
    assert event != "socket.getaddrinfo" or args[0] == "127.0.0.1", args

sys.addaudithook(stay_on_loopback)

from modeling_tattention.data.corpus import read_corpus
from modeling_tattention.data.tokenizer import load_tokenizer
from modeling_tattention.errors import InputError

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


def test_data_set_and_tokenizer_from_the_hub(tmp_path):
    train_tokenizer(Corpus.from_texts("c", ["é"]), "char", 300).save_pretrained(tmp_path / "tokenizer")
    files = {
        "README.md": CARD,
        "en-train.jsonl": b'{"id": 1, "text": "one"}\n{"id": 2, "text": "two"}\n',
        "en-test.jsonl": b'{"id": 3, "text": "three"}\n',
        "de.jsonl": b'{"id": 1, "text": "eins"}\n',
        **{path.name: path.read_bytes() for path in (tmp_path / "tokenizer").iterdir()},
    }
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    with mock_hub("someone/tales", files) as endpoint:
        env |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        env["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # the counter has an address of its own
        run = subprocess.run(
            [sys.executable, "-c", CLIENT, endpoint], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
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
