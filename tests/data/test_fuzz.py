"""Whatever is done to a file, its reader gives a result or a one-line error."""

import random

import numpy as np
import pytest

from tattention_runtime.data.text.word_pairs import read_word_pairs
from tattention_runtime.data.text.word_vectors import read_word_vectors
from tattention_runtime.errors import InputError
from tests.data.helpers import model, read, write

PIECES = [
    *(bytes([byte]) for byte in b":,;()[]{}'\"@#%?-.\t \n\r\0\\\xff"),
    *map(
        str.encode, ["nan", "inf", "1e999", "9" * 5000, "²", "٣", "\u2028", "\x85", "true", "@data\n", "0", "12/13/14"]
    ),
]
SAMPLES = {
    "plain.ts": "@dimensions 2\n@equalLength true\n@seriesLength 2\n@classLabel true a b\n@data\n1,2:3,?:a\n5,6:7,8:b",
    "stamped.ts": "@timeStamps true\n@classLabel false\n@data\n(1,2),(2,3):(1,4)\n(2024-01-01 00:00,5):(3,6):\n",
    "a.arff": "@attribute r relational\n@attribute t real\n@end r\n@attribute c {a}\n@data\n'1,2\\n3,4',a\n",
    "sparse.arff": "@attribute t1 real\n@attribute t2 real\n@attribute c {a,b}\n@data\n{0 1,2 b}\n{1 2}\n",
    "arrays.csv": 'series,label\n"[1. 2.]",a\n"[np.int64(3), 4]",b\n',
    "long.csv": "id,time,x,label\n1,1/2/24 9:00,1,a\n1,1/3/24 9:00,2,a\n2,2024-01-01,3,b\n",
    "wide.csv": "Q1 2021,Q2 2021,9am,label\n1,2,3,a\n4,5,6,b\n",
    "rows.tsv": "1\t.5\t.2\n2\t.1\t.7\n",
    "header.vec": "2 2\nthe 1 2\ncat 3e-1 -4\n",
    "glove.vec": "the 1 2\ncat 3e-1 -4\n",
    "a.ratings": "word1,word2,score\ncat,dog,7.5\ntea,cup,1\n",
}


def mutated(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(content))
        insert = rng.choice([b"", content[rng.randint(0, len(content)) :][:9], *rng.choices(PIECES, k=3)])
        content = content[:start] + insert + content[start + rng.choice([0, 0, 1, 3, 99]) :]
    return content


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_gives_a_result_or_one_line(name, tmp_path):
    rng, outcomes = random.Random(0), set()
    for _ in range(400 if name.endswith((".ts", ".vec")) else 100):
        content = mutated(SAMPLES[name].encode(), rng)
        path, message = write(tmp_path / name, content), None
        try:
            if name.endswith(".vec"):
                words, vectors = read_word_vectors(path)
                assert len(set(words)) == len(vectors), content
                assert np.isfinite(vectors).all(), content
            elif name.endswith(".ratings"):
                assert read_word_pairs(path), content
            elif not (examples := read(path, None, model())).is_text:
                assert all(one.ndim == 2 and one.size and not np.isinf(one).any() for one in examples.inputs), content
        except InputError as error:
            message = str(error)
        assert message is None or (message.startswith(str(path)) and len(message.splitlines()) == 1), content
        assert len(message or "") < 1000, content
        outcomes.add(message is None)
    assert outcomes == {True, False}
