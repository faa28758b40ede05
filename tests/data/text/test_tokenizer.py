import logging
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GPT2Config, TokenizersBackend

from modeling_tattention.data.tokenizer import end_every_text, load_tokenizer, train_tokenizer
from tattention_runtime.data.text import corpus as corpus_module
from tattention_runtime.data.text.corpus import Corpus
from tattention_runtime.data.text.encoding import encode_corpus, separator_id
from tattention_runtime.errors import InputError
from tests.data.helpers import random_text, write

TEXTS = [random_text(random.Random(seed), 600) for seed in range(4)]
CORPUS = Corpus.from_texts("sample", TEXTS)


def foreign_tokenizer(style):
    specials = ["<unk>", "<s>", "</s>"]
    if style == "t5":
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        trainer = trainers.UnigramTrainer(vocab_size=90, special_tokens=specials, unk_token="<unk>")
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=specials)
    backend.train_from_iterator([*TEXTS, "s / "], trainer)
    if style == "llama":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return TokenizersBackend(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>", model_max_length=8)


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_lossless_after_saving(tmp_path, kind):
    trained = train_tokenizer(CORPUS, kind, 300)
    trained.save_pretrained(tmp_path)
    rng = random.Random(0)
    unseen = "".join(chr(rng.choice([rng.randrange(0xD800), rng.randrange(0x10000, 0x110000)])) for _ in range(300))
    for tokenizer in trained, AutoTokenizer.from_pretrained(tmp_path):
        assert tokenizer.all_special_tokens == ["<|endoftext|>"]
        assert tokenizer.bos_token_id == tokenizer.eos_token_id == tokenizer.pad_token_id == 0
        assert dict(tokenizer("")) == {"input_ids": [], "attention_mask": []}
        for text in [*TEXTS, unseen, " a , b n't \r\n\0 ", "a <|endoftext|> b"]:
            assert tokenizer.encode(text) == trained.encode(text)
            assert tokenizer.decode(tokenizer.encode(text)) == text


def test_bpe_is_deterministic_and_fills_its_vocabulary():
    first, second = (train_tokenizer(CORPUS, "bpe", 320) for _ in range(2))
    assert first.backend_tokenizer.to_str() == second.backend_tokenizer.to_str()
    assert len(first) == 320
    assert first.tokenize("the cat") == ["the", "Ġcat"]


def test_character_vocabulary_keeps_the_most_frequent():
    corpus = Corpus.from_texts("c", ["aé語語"])
    assert train_tokenizer(corpus, "char", 1000).tokenize("aé語") == ["a", "é", "語"]
    capped = train_tokenizer(corpus, "char", 258)
    assert len(capped) == 258
    assert capped.tokenize("aé語") == ["a", "<0xC3>", "<0xA9>", "語"]


@pytest.mark.parametrize("kind", ["bpe", "char"])
def test_vocabulary_too_small(kind):
    with pytest.raises(InputError, match=r"256 is too small.*257"):
        train_tokenizer(CORPUS, kind, 256)


@pytest.mark.parametrize("style", ["bpe", "char", "metaspace", "llama", "t5"])
def test_cutting_into_passages_keeps_the_tokens(monkeypatch, caplog, style):
    tokenizer = train_tokenizer(CORPUS, style, 500) if style in ("bpe", "char") else foreign_tokenizer(style)
    # Tokenizers in the style of SentencePiece end their tokens only at spaces.
    texts = TEXTS if style in ("bpe", "char") else [text.replace("cat", "a b").replace(".", ".a b") for text in TEXTS]
    monkeypatch.setattr(corpus_module, "BLOCK_SIZE", 16 if style in ("bpe", "char") else 300)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    corpus = Corpus.from_texts("c", texts)
    assert len(list(corpus.passages())) > 4 * len(texts)

    tokens = encode_corpus(corpus, tokenizer)
    expected = [tokenizer.eos_token_id]
    for text in texts:
        expected += [*tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.eos_token_id]
    assert tokens.tolist() == expected
    assert tokens.dtype == np.uint16
    assert "longer than" not in caplog.text


@pytest.mark.parametrize("style", ["bpe", "char", "t5"])
def test_special_token_in_the_text_stays_text(style):
    tokenizer = foreign_tokenizer(style) if style == "t5" else train_tokenizer(CORPUS, style, 300)
    text = f"the{tokenizer.eos_token}cat"
    first, *middle, last = encode_corpus(Corpus.from_texts("c", [text]), tokenizer).tolist()
    assert first == last == tokenizer.eos_token_id
    assert tokenizer.eos_token_id not in middle
    assert tokenizer.decode(middle).replace(" ", "").removeprefix("▁") == text
    assert tokenizer.encode(tokenizer.eos_token, add_special_tokens=False) == [tokenizer.eos_token_id]


def word_tokenizer(size, **special_tokens):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(size)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=backend, unk_token="w0", **special_tokens)


def test_large_ids_and_unknown_tokens(caplog):
    tokenizer = word_tokenizer(65_537, eos_token="w1")
    tokens = encode_corpus(Corpus.from_texts("c", ["w65536 w2 what w3 w4"]), tokenizer)
    assert tokens.tolist() == [1, 65_536, 2, 0, 3, 4, 1]
    assert "1 of 5 tokens are unknown" in caplog.text
    with pytest.raises(InputError, match="2 of 3 tokens are unknown"):
        encode_corpus(Corpus.from_texts("c", ["w2 what else"]), tokenizer)


def test_separator_is_eos_then_sep_then_bos():
    assert separator_id(word_tokenizer(4, bos_token="w1", sep_token="w2", eos_token="w3")) == 3
    assert separator_id(word_tokenizer(4, bos_token="w1", sep_token="w2")) == 2
    assert separator_id(word_tokenizer(4, bos_token="w1")) == 1
    with pytest.raises(InputError, match="no eos, sep or bos"):
        separator_id(word_tokenizer(4))


def test_loading(tmp_path):
    trained = train_tokenizer(CORPUS, "bpe", 300)
    trained.save_pretrained(tmp_path / "saved")
    bare = write(tmp_path / "bare" / "tokenizer.json", trained.backend_tokenizer.to_str())
    for path in tmp_path / "saved", tmp_path / "saved" / "tokenizer.json", bare, bare.parent:
        loaded = load_tokenizer(str(path))
        assert loaded.encode(TEXTS[0]) == trained.encode(TEXTS[0])
        assert separator_id(loaded) == 0


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.json", "no such file"),
        ("empty", "holds no tokenizer"),
        ("config_only", "holds no tokenizer"),
        ("broken.json", "cannot load"),
        ("nobody/no-such-model", "Hub"),
    ],
)
def test_loading_errors(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    GPT2Config().save_pretrained("config_only")
    write(tmp_path / "broken.json", "{")
    with pytest.raises(InputError, match=f"^{name}: .*{cause}.*$"):
        load_tokenizer(name)


@pytest.mark.parametrize("prepare", [lambda tokenizer: tokenizer, end_every_text], ids=["lm", "translation"])
def test_a_saved_bpe_tokenizer_is_the_same_and_honours_add_prefix_space(prepare, tmp_path):
    trained = prepare(train_tokenizer(CORPUS, "bpe", 320))
    trained.save_pretrained(tmp_path)
    loaded = load_tokenizer(str(tmp_path))
    assert (loaded(TEXTS).input_ids, loaded.special_tokens_map) == (
        trained(TEXTS).input_ids,
        trained.special_tokens_map,
    )
    assert loaded.unk_token is None
    spaced = AutoTokenizer.from_pretrained(tmp_path, add_prefix_space=True)
    assert spaced(["the", "cat"], is_split_into_words=True).input_ids == trained.encode(" the cat")
