import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import RepetitionPenaltyLogitsProcessor

from tattention_runtime import ExportedModel
from tattention_runtime.generation.continuation import Continuation
from tattention_runtime.generation.prompter import Prompter
from tattention_runtime.generation.reader import Reader, State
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


def test_a_model_of_any_length_gets_all_turns_and_only_the_new_ones_are_encoded(tokenizer, monkeypatch):
    prompter, messages, lengths = Prompter(tokenizer, None, [], 0, ()), [], []
    encode = prompter.template._tokens
    monkeypatch.setattr(prompter.template, "_tokens", lambda text: lengths.append(len(text)) or encode(text))
    for turn in range(30):
        messages += [{"role": role, "content": f"{turn} <|endoftext|> "} for role in ("assistant", "user")]
        assert prompter.begin(messages, 1).window == encode(prompter.template._render_prompt(messages))[0]
    assert max(lengths) < 120
    assert prompter.begin(messages[1:], 1).window == encode(prompter.template._render_prompt(messages[1:]))[0]


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [
        (["cb"], ["a", "b", "", "ca", "b", "", "cd", ""]),
        (["bcd"], ["a", "", "", "bca", "", "", ""]),
        (["abcab!", "ca"], ["", "", "", "ab"]),
        (["d!"], [*"abcabc", "", "d"]),
    ],
)
def test_what_may_begin_a_stop_text_is_held_back(stops, pieces, tokenizer):
    text = Continuation(tokenizer, [], tokenizer.encode("bc"), None, 7, (), stops)
    written = [text.add(tokenizer.encode(letter)[0]) for letter in "abcabcd" if text.count]
    assert "".join([*written, text.finish()]) == "".join(pieces)
    assert written == pieces[: len(written)]


def test_the_penalty_is_that_of_transformers_on_the_last_tokens(tokenizer):
    text, logits = Continuation(tokenizer, [], list(range(100)), None, 9, [90], penalty=1.5), torch.randn(1, 264)
    text.add(200)
    ids = torch.tensor([[*range(37, 90), *range(91, 100), 200]])
    assert_allclose(text.penalised(logits[0].numpy()), RepetitionPenaltyLogitsProcessor(1.5)(ids, logits)[0])


@pytest.mark.parametrize("loop", [[7], [7, 8, 9]])
def test_the_penalty_grows_with_a_loop(tokenizer, loop):
    for repeated, times in (16, 1), (19, 4):
        ids = [1, 2, *(loop * 30)[-repeated - len(loop) :]]
        logits = Continuation(tokenizer, [], ids, None, 9, (), penalty=1.1).penalised(np.ones(264))
        assert_allclose(logits[[loop[0], 2, 3]], [1.1**-times, 1 / 1.1, 1])


def test_a_token_is_decoded_without_the_prompt(tokenizer, monkeypatch):
    decode, lengths = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **_: lengths.append(len(ids)) or decode(ids))
    text = Continuation(tokenizer, [], tokenizer.encode("語" * 500), None, 9, ())
    assert "".join(map(text.add, tokenizer.encode("語 a"))) == "語 a"
    assert max(lengths) < 16


def test_a_prompt_that_goes_on_from_the_last_costs_only_its_new_tokens():
    class Copier(Reader):
        stepper, tokens_read = None, 0

        def advance(self, state, ids):
            self.tokens_read += len(ids)
            return State([*(state.memory if state else []), *ids], 0, np.zeros(1))

    reader = Copier(8)
    for length in range(100, 2001, 100):
        assert reader.read(ids := [*range(length), -length]).memory == ids
    assert reader.tokens_read < 2000 + 20 * 25
    for ids in (list(range(1984)), list(range(1, 3000)), [5]):
        assert reader.read(ids).memory == ids
