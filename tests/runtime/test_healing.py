"""Healing, with a model that knows a few texts by heart, in the tokens in which it would have been trained on them."""

from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, TokenizersBackend

from modeling_tattention.data.tokenizer import train_tokenizer
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.generation.prompter import Prompter
from tattention_runtime.generation.reader import Reader, State
from tattention_runtime.generation.sampling import Sampler

CODE = "def read(self):\n    if self.result:\n        return 'café 茶'\n\n    return retry(self)\n\n\nread(result)\n"


class ByHeart(Reader):
    def __init__(self, tokenizer, texts):
        super().__init__(4)
        self.size, end = len(tokenizer), tokenizer.eos_token_id
        self.texts = [[end, *tokenizer.encode(text, add_special_tokens=False), end] for text in texts]

    def advance(self, state, ids):
        seen = [*(state.memory if state else []), *ids]
        following = [text[len(seen)] for text in self.texts if text[:-1][: len(seen)] == seen]
        return State(seen, len(seen), np.log(np.bincount(following, minlength=self.size) + 1e-9))

    def stepper(self, state, steps):
        return lambda token: state.memory.append(token) or self.advance(state, []).logits


def tokenizer_of(kind, text=CODE):
    if kind == "byt5":
        return ByT5Tokenizer()
    if kind in ("bpe", "small bpe", "char"):
        return train_tokenizer(Corpus.from_texts("text", [text]), kind.split()[-1], 400 if kind == "bpe" else 272)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=55, special_tokens=["</s>"]))
    return TokenizersBackend(tokenizer_object=backend, eos_token="</s>")


def completer(tokenizer, texts, context=None, temperature=0):
    end, reader, choose = tokenizer.eos_token_id, ByHeart(tokenizer, texts), Sampler(temperature, 0, 1, 0)
    prompter = Prompter(tokenizer, context, [end], end, ())
    return lambda prompt, count=200, **options: "".join(prompter.begin(prompt, count, **options).pieces(reader, choose))


@pytest.mark.parametrize("context", [None, 200])
@pytest.mark.parametrize("kind", ["bpe", "small bpe", "sentencepiece", "char", "byt5"])
def test_a_text_is_continued_exactly_from_each_of_its_characters(kind, context):
    complete = completer(tokenizer_of(kind), [CODE], context)
    assert [cut for cut in range(len(CODE)) if complete(CODE[:cut]) != CODE[cut:]] == []
    failures = sum(complete(CODE[:cut], heal=False) != CODE[cut:] for cut in range(0, len(CODE), 3))
    assert (failures > 5) == (kind not in ("char", "byt5"))


def test_endings_are_sampled_by_the_probability_of_their_whole_text():
    """After "x", " re" is the likeliest token, but seldom goes on with "t"."""
    tokenizer = tokenizer_of("bpe", "x re re re return")
    texts = ["x re"] * 20 + ["x return"] * 3 + ["x retail"]
    assert completer(tokenizer, texts)("x ret") == "urn"
    complete = completer(tokenizer, texts, temperature=1)
    counts = Counter(complete("x ret") for _ in range(200))
    assert counts == {"urn": pytest.approx(150, abs=20), "ail": pytest.approx(50, abs=20)}


def test_only_a_token_that_adds_text_is_counted_and_it_may_hold_a_stop():
    complete = completer(tokenizer_of("bpe"), [CODE])
    assert [complete("def read", 1), complete("def re", 1), complete("def re", 0)] == ["(", "ad", ""]
    assert [complete("def re", stop=stop) for stop in ("d", "ad(", "d)")] == ["a", "", CODE[6:]]
    assert complete("de", 1) == "f"


def test_no_conversation_is_healed_and_no_text_that_the_tokenizer_changes():
    tokenizer = tokenizer_of("bpe")
    tokenizer.chat_template = "{{ messages[0].content }}"
    prompter = Prompter(tokenizer, None, [], 0, ())
    assert prompter.begin("def re", 1).endings
    assert prompter.begin([{"role": "user", "content": "def re"}], 1).endings is None
    words = Tokenizer(models.WordLevel({"</s>": 0, "a": 1, "ab": 2}, "</s>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    prompter = Prompter(TokenizersBackend(tokenizer_object=words, eos_token="</s>"), None, [], 0, ())
    assert [bool(prompter.begin(prompt, 1).endings) for prompt in ("a a", "a a ", "a x")] == [True, False, False]
