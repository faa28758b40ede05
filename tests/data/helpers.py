import pytest

from tattention_runtime.classification.recordings import read_series
from tattention_runtime.data.series.schema import Expected, Layout, Schema
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.errors import InputError

PIECES = [
    *["the", "cat", "it's", "NA", "007", " ", " ", " ", "  ", "\n", "\n\n", "\t", ",", ";", "|", ".", '"', "\\"],
    *["é", "e\u0301", "Ж", "語", "。", "🙂", "\u2028", "\xa0", "\x85", "<0x41>", "▁", "Ġ", " ."],
]


def random_text(rng, num_pieces):
    return "".join([rng.choice(PIECES[:5]), *rng.choices(PIECES, k=num_pieces)])


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def documents(source, **options):
    return list(read_corpus(str(source), **options).documents())


def refusal(source, **options):
    """The message for a source that must be refused, checked to be one line that names the source."""
    with pytest.raises(InputError) as caught:
        read_corpus(str(source), **options)
    message = str(caught.value)
    assert len(message.splitlines()) == 1
    assert str(source) in message
    return message


def read(path, content=None, expected=None, **layout):
    if content is not None:
        write(path, content)
    return read_series(str(path), Layout(**layout), expected or Expected())


def model(channels=None, schema=None, **facts):
    """What a trained model expects. `channels` are their names, or their number."""
    names = channels if isinstance(channels, list) else []
    facts = {"needs_labels": False, "channels": len(names) or channels} | facts
    return Expected(schema or Schema(channels=names), **facts)
