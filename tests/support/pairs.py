"""A toy language pair, and the flags for a translation model that can learn it."""

import itertools
import random

SMALL = ["--set", "model.hidden_size=32", "model.num_attention_heads=2", "model.encoder_layers=1"]
SMALL += ["model.decoder_layers=1", "training.per_device_train_batch_size=16", "training.use_cpu=true"]
NOUNS = {"cat": "chat", "dog": "chien", "tea": "thé", "bird": "oiseau"}
COLOURS = {"red": "rouge", "blue": "bleu", "green": "vert"}
PHRASES = [(f"{colour} {noun}", f"{NOUNS[noun]} {COLOURS[colour]}") for colour in COLOURS for noun in NOUNS]
PAIRS = [(f"a {a} sees a {b}", f"un {x} voit un {y}") for (a, x), (b, y) in itertools.product(PHRASES, repeat=2)]
random.Random(0).shuffle(PAIRS)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_pairs(folder, pairs):
    return [
        write_lines(folder / name, side)
        for name, side in zip(("in.en", "in.fr"), zip(*pairs, strict=True), strict=True)
    ]
