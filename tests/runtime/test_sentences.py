"""The loop around the search, with stand-ins for models that fail in known ways."""

import re

import pytest

from tattention_runtime.errors import InputError
from tattention_runtime.sentences import split_sentences, translate_lines

END = 1


class Characters:
    def encode(self, text, **_):
        return [*map(ord, text), END]

    def decode(self, ids, **_):
        return "".join(chr(token) for token in ids if token > END)


def translate(model, line, limit=200, **how):
    """`model` maps a text to its translation, or to None if it never ends."""

    def search(sources):
        for index, ids in enumerate(sources):
            text = model(Characters().decode(ids))
            yield index, [0, *([ord("x")] * 30 if text is None else Characters().encode(text))]

    return translate_lines(search, Characters(), [line], limit, [END], **how)[0]


def first_sentence(text):
    name, place = re.search(r"(\w+) lives on (\w+)", text).groups() if "lives on " in text else ("Hugo", "Mill")
    return f"{name} habite la rue {place}."


def blend(text):
    """Takes the name from the first sentence and the street from the last."""
    found = re.findall(r"(\w+) lives on (\w+)", text) or [("Hugo", "Mill")]
    return f"{found[0][0]} habite la rue {found[-1][1]}."


@pytest.mark.parametrize("model", [first_sentence, blend])
@pytest.mark.parametrize(
    "between", [" St. ", " U.S. ", " J. ", " Inc. ", "; ", ";", ": ", ".", " St.", ", ", " - ", "\t", "\u2028", "。"]
)
def test_no_sentence_is_lost(model, between):
    line = between.join(["Anna lives on Oak", "Ben lives on Elm", "Carl lives on Main"])
    assert translate(model, line) == "Anna habite la rue Oak. Ben habite la rue Elm. Carl habite la rue Main."


def test_a_small_letter_may_open_a_sentence_and_a_line_break_is_kept():
    line = "Anna lives on Oak. ben lives on Elm\r\nCarl lives on Main\n\nDora lives on Hill"
    expected = "Anna habite la rue Oak. ben habite la rue Elm.\nCarl habite la rue Main.\n\nDora habite la rue Hill."
    assert translate(first_sentence, line) == expected


@pytest.mark.parametrize(
    ("line", "whole"),
    [
        ("Anna lives in St. Louis.", "Anna habite à Saint-Louis."),
        ("Dr. Smith is here.", "Le docteur est là."),
        ("Anna sings; Ben too.", "Anna et Ben chantent."),
        ("it rains; we stay at home.", "il pleut, donc nous restons chez nous."),
        ("Anna lives on\nOak Street.", "Anna habite rue Oak."),
    ],
)
def test_one_sentence_stays_whole_though_the_model_invents_sentences_for_its_fragments(line, whole):
    assert translate(lambda text: whole if text == line.replace("\n", " ") else first_sentence(text), line) == whole


def test_a_text_without_marks_is_halved_until_all_of_it_is_translated():
    words = [f"w{number:02}" for number in range(32)]

    def two_words(text):
        return " ".join(text.split()[:2]) if len(text) > 40 else text

    assert translate(two_words, " ".join(words)).split() == words
    with pytest.raises(InputError, match="line 1 leaves most of it out: leave out --whole-lines"):
        translate(two_words, " ".join(words), whole_lines=True)
    with pytest.raises(InputError, match="line 1 leaves most of it out"):
        translate(lambda _: "a", "b" * 60)


def test_a_translation_that_does_not_end_is_made_in_pieces(caplog):
    def short_only(text):
        return text if len(text) < 15 else None

    assert translate(short_only, "one two, three four") == "one two, three four"
    assert translate(short_only, "one two three four", positions=31) == "one two three four"
    assert not caplog.text


def test_for_a_validation_score_a_long_sentence_is_cut_to_fit():
    line = "a red cat sees a blue dog"
    assert translate(str.upper, line, limit=12, refuse=False) == line.upper()
    with pytest.raises(InputError, match="line 1 has 26 tokens, but the model takes 12"):
        translate(str.upper, line, limit=12)


@pytest.mark.parametrize("prefix", ["say:", "say: "])
def test_the_prefix_goes_before_every_sentence(prefix):
    assert translate(str.upper, "One is here. Two is not.", prefix=prefix) == "SAY: ONE IS HERE. SAY: TWO IS NOT."


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "I met Dr. J. Smith of the U.S. Army. ",
            "He paid 3.50, etc. and left! ",
            '"Why?" she asked. ',
            "So did I. ",
            "Go",
        ],
        ["a cat sleeps . ", "a dog barks , e.g. at night ."],
        ["« Viens ! » ", "Il vient. ", "1. Mai... ?"],
        ["他来了。", "「好！」", "走吧"],
        ["Er rief: „Ja.“ ", "Er rief: »Ja!« ", "It is old.[1][23] ", "“Next.”"],
        [f"ab{mark} " for mark in "۔։።။។॥"] + ["cd"],
    ],
)
def test_where_a_sentence_surely_ends(sentences):
    assert split_sentences("".join(sentences)) == sentences
    assert translate(str, "".join(sentences)) == "".join(sentences)
