import pytest

from tattention_runtime import ExportedModel
from tattention_runtime.generation import Continuation, Prompter
from tests.support.exports import EXPORTS


@pytest.fixture(scope="module")
def tokenizer():
    return ExportedModel(EXPORTS / "v1-language")._tokenizer


@pytest.mark.parametrize(
    ("stops", "expected"),
    [((), [([1, 2, 3], 3), ([1, 11, 12], 3), ([1, 14, 15], 1)]), ([13], [([1, 2, 3], 3), ([1, 11, 12], 3)])],
)
def test_a_full_context_goes_on_from_its_later_half_behind_the_opening(stops, expected, tokenizer):
    text, tokens, windows = Continuation(tokenizer, [1], [2, 3], 5, 7, stops), iter(range(10, 99)), []
    for ids, steps in text.windows():
        windows.append((ids, steps))
        for _, token in zip(range(steps), tokens, strict=False):
            text.add(token)
            if token in stops:
                break
    assert windows == expected


def test_a_conversation_loses_its_oldest_exchanges_but_never_the_system_message_or_a_part_of_the_last(tokenizer):
    def turns(*texts):
        roles = ["system", *["user", "assistant"] * len(texts)]
        text = prompter.begin([{"role": role, "content": one} for role, one in zip(roles, texts, strict=False)], 1)
        return tokenizer.decode(text.window)

    prompter = Prompter(tokenizer, 70, [], 0, ())
    assert turns("S", "1", "2", "3") == "system\nSuser\n1assistant\n2user\n3assistant\n"
    assert turns("S", "1", "2", "3", "4", "5") == "system\nSuser\n3assistant\n4user\n5assistant\n"
    assert turns("S", "1", "2", "3" * 40) == f"system\nSuser\n{'3' * 40}assistant\n"
    with pytest.raises(ValueError, match="reads only 70: shorten it"):
        turns("S", "3" * 60)
