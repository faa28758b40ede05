"""Small files and models under the names that the docs' examples use."""

import json
from itertools import product

import numpy as np

from tests.support.command import run
from tests.support.llamas import new_llama, save
from tests.support.t5s import new_t5, save_t5

WORDS = ["the", "river", "bank", "a", "savings", "cat", "sat", "dog", "runs", "on", "beach", "money"]
SERIES = np.random.default_rng(0).normal(size=(12, 1, 8)) + 2 * (np.arange(12) % 2)[:, None, None]
LABELS = np.array(["walk", "run"] * 6)
HUB_IDS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "my-llama", "openai-community/gpt2": "my-llama"}
HUB_IDS |= {"google-t5/t5-small": "my-t5"}
MODEL = "runs/mine"  # for a page that uses a language model without training it
SMALL = "--max-steps", 1, "--set", "model.hidden_size=16", "training.save_strategy=no"


def _files():
    random = np.random.default_rng(0)
    sentences = [" ".join(random.choice(WORDS, 4)) for _ in range(400)]
    steps = [",".join(f"{value:.3f}" for value in series[0]) for series in SERIES]
    archive = "@problemName Walks\n@univariate true\n@classLabel true walk run\n@data\n"
    yield ("books/train/one.txt", "books/validation/two.txt"), "\n".join(sentences)
    yield ("corpus.txt", "test.txt", "shakespeare.txt", "alice.txt", "input.txt"), "\n".join(sentences)
    for names, lines in ((("train",), sentences[:40]), (("val", "test", "input"), sentences[40:43])):
        yield [f"{name}.en" for name in names], "\n".join(lines)
        yield [f"{name}.fr" for name in names], "\n".join(lines).upper()
    rows = list(zip(LABELS, steps, strict=True))
    yield ("JapaneseVowels_TRAIN.ts", "JapaneseVowels_TEST.ts"), archive + "\n".join(f"{x}:{y}" for y, x in rows)
    recording = (f"{step},{np.sin(step * (1 + step // 200 % 2)):.3f},{LABELS[step // 200]}" for step in range(800))
    yield ("recording.csv",), "\n".join(["time,x,activity", *recording])
    for subject, label in product("AB", LABELS[:2]):
        for sensor, step in (("Accelerometer", 80), ("Gyroscope", 40)):
            lines = [f"{1_547_219_408_000 + time},{random.normal():.3f}" for time in range(0, 8000, step)]
            yield (f"barbell/{subject}-{label}-heavy_{sensor}.csv",), "\n".join([f"epoch (ms),{sensor} x", *lines])
        lines = [
            f"{subject},{label},{500_000_000 * step},{x:.2f},{y:.2f},{z:.2f};"
            for step, (x, y, z) in enumerate(random.normal(size=(45, 3)))
        ]
        yield (f"wisdm/{subject}_{label}.txt",), "\n".join(lines)
    chats = ({"prompt": sentence, "completion": sentence.upper()} for sentence in sentences[:20])
    yield ("chats.jsonl", "dev.jsonl"), "\n".join(map(json.dumps, chats))
    reviews = (f"{sentence}\t{index % 2}" for index, sentence in enumerate(sentences[:60]))
    yield ("train.tsv", "dev.tsv"), "\n".join(["sentence\tlabel", *reviews])
    yield ("glove.txt",), "\n".join(f"{word} {' '.join(map(str, random.normal(size=6)))}" for word in WORDS)
    yield ("men.tsv",), "river\tbank\t8\ncat\tdog\t9\nmoney\tbeach\t2\nsat\truns\t5"


def lay_out(folder):
    for names, text in _files():
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text + "\n", encoding="utf-8")
    save(new_llama(num_hidden_layers=8), folder / "my-llama")
    save_t5(new_t5(num_decoder_layers=1), folder / "my-t5")
    outcome = run("train", "lm", "--train", folder / "corpus.txt", "--output", folder / MODEL, *SMALL)
    assert outcome.status == 0, outcome.err
