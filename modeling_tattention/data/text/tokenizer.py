"""Trains or loads a tokenizer, and turns a corpus into one stream of token ids."""

import logging
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedTokenizerBase, TokenizersBackend

from modeling_tattention.data.files import find_local
from modeling_tattention.data.text.corpus import Corpus, Passage, spill_to_disk
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
MIN_VOCAB_SIZE = 257  # a token for each byte, and END_OF_TEXT

_MAX_TRAINING_WORD_BYTES = 256
_BATCH_CHARACTERS = 1 << 18
_BATCH_PASSAGES = 2048
_CONTEXT_CHARACTERS = 64
_USUAL_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", "<s>", "<bos>", "[BOS]")


def train_tokenizer(corpus: Corpus, kind: Literal["bpe", "char"], vocab_size: int) -> PreTrainedTokenizerBase:
    """A tokenizer of at most `vocab_size` tokens that can encode any text without loss."""
    if kind not in ("bpe", "char"):
        raise InputError(f"unknown kind of tokenizer {kind!r}; choose 'bpe' or 'char'")
    if vocab_size < MIN_VOCAB_SIZE:
        raise InputError(
            f"vocab_size {vocab_size} is too small: a tokenizer needs at least {MIN_VOCAB_SIZE} tokens, "
            f"one for each byte and {END_OF_TEXT}"
        )
    # GPT-2's class builds the same tokenizer on loading, and unlike the generic one it honours `add_prefix_space`.
    tokenizer_class: Any = GPT2Tokenizer if kind == "bpe" else TokenizersBackend
    return tokenizer_class(
        tokenizer_object=_train_bpe(corpus, vocab_size) if kind == "bpe" else _train_characters(corpus, vocab_size),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        unk_token=None,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _train_bpe(corpus: Corpus, vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # The trainer's time is quadratic in the length of a word, so a run such as a DNA sequence is cut up for it.
    bounded = pre_tokenizers.Split(Regex(f".{{1,{_MAX_TRAINING_WORD_BYTES}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bounded])
    trainer = trainers.BpeTrainer(
        # The trainer reserves memory for the size asked, and no corpus has more merges than bytes.
        vocab_size=min(vocab_size, MIN_VOCAB_SIZE + corpus.num_bytes),
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((passage.text for passage in corpus.passages()), trainer)
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _train_characters(corpus: Corpus, vocab_size: int) -> Tokenizer:
    counts: Counter[str] = Counter()
    for passage in corpus.passages():
        if not passage.text.isascii():
            counts.update(passage.text)
    frequent = sorted((char for char in counts if not char.isascii()), key=lambda char: (-counts[char], char))
    # An ASCII character is its own byte, so only the upper 128 bytes need fallback tokens.
    tokens = [END_OF_TEXT, *map(chr, range(128)), *(f"<0x{byte:02X}>" for byte in range(128, 256)), *frequent]
    vocab = {token: index for index, token in enumerate(tokens[:vocab_size])}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], byte_fallback=True))
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def load_tokenizer(name_or_path: str) -> PreTrainedTokenizerBase:
    """Loads a folder, a tokenizer.json or a Hub id. Code that comes with a tokenizer is never run."""
    path = find_local(name_or_path, allow_bare_name=True)
    if path is not None and path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        path = path.parent  # only the config says which special token has which role
    elif path is not None and path.is_dir() and not any(path.glob("*config.json")):
        path = path / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{name_or_path}: holds no tokenizer (no tokenizer.json or tokenizer_config.json)")
    try:
        if path is not None and path.is_file():
            tokenizer = _load_tokenizer_file(path)
        else:
            tokenizer = AutoTokenizer.from_pretrained(str(path or name_or_path), trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        cause = (
            "cannot load a tokenizer from it" if path else "no such folder, and no tokenizer could be had from the Hub"
        )
        raise InputError(f"{name_or_path}: {cause} ({one_line(error, 200)})") from error
    # Given only a model's config, transformers builds a tokenizer with an empty vocabulary.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"{name_or_path}: holds no tokenizer vocabulary (such as tokenizer.json)")
    return tokenizer


def _load_tokenizer_file(path: Path) -> PreTrainedTokenizerBase:
    backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    roles = {
        "eos_token": next((token for token in _USUAL_SEPARATORS if backend.token_to_id(token) is not None), None),
        "unk_token": getattr(backend.model, "unk_token", None) or "<unk>",
    }
    known = {role: token for role, token in roles.items() if token and backend.token_to_id(token) is not None}
    return TokenizersBackend(tokenizer_object=backend, name_or_path=str(path), **known)


def end_every_text(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A tokenizer that closes each text with its separator and adds nothing else, as a translation model needs."""
    separator = separator_id(tokenizer)
    if not tokenizer.is_fast:  # written in Python, as ByT5's and Marian's are, and so not to be changed
        if tokenizer.encode("a")[-1] != tokenizer.eos_token_id or tokenizer.pad_token is None:
            raise InputError(f"{tokenizer.name_or_path}: a translation model's tokenizer must pad and end each text")
        return tokenizer
    token, backend = tokenizer.convert_ids_to_tokens(separator), deepcopy(tokenizer.backend_tokenizer)
    backend.post_processor = processors.TemplateProcessing(single=["$A", token], special_tokens=[(token, separator)])
    roles = {**tokenizer.special_tokens_map, "eos_token": token, "pad_token": tokenizer.pad_token or token}
    # As the generic class, since most models' own classes would rebuild their post-processor on loading.
    tokenizer_class: Any = GPT2Tokenizer if type(tokenizer) is GPT2Tokenizer else TokenizersBackend
    return tokenizer_class(
        tokenizer_object=backend,
        **{"bos_token": None, "unk_token": None, **roles},
        add_prefix_space=tokenizer.add_prefix_space,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def separator_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """The token that stands between documents."""
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id, tokenizer.bos_token_id):
        if token_id is not None:
            return int(token_id)
    raise InputError(
        f"{tokenizer.name_or_path or 'the tokenizer'}: has no eos, sep or bos token to put between documents; "
        "name an eos_token in its tokenizer_config.json"
    )


def opening_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token, such as BOS, that the tokenizer puts before every text."""
    first = tokenizer.encode("a")[:1]
    return first[0] if first != tokenizer.encode("a", add_special_tokens=False)[:1] else None


def encode_corpus(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, opener: int | None = None) -> np.ndarray:
    """Separator, document, separator, ..., separator, as uint16, or as uint32 if the vocabulary needs it.

    An `opener` stands before each document, and in place of the first separator.
    """
    separator = separator_id(tokenizer)
    dtype = np.uint16 if max(tokenizer.get_vocab().values()) <= np.iinfo(np.uint16).max else np.uint32
    unknown_id = tokenizer.unk_token_id
    num_tokens = num_unknown = 0

    def chunks() -> Iterator[bytes]:
        nonlocal num_tokens, num_unknown
        before = [separator if opener is None else opener]
        for ids, ends_document in _encode_passages(corpus, tokenizer):
            num_tokens += len(ids)
            num_unknown += 0 if unknown_id is None else ids.count(unknown_id)
            yield np.array([*before, *ids, *[separator] * ends_document], dtype).tobytes()
            before = [opener] if ends_document and opener is not None and opener != separator else []

    tokens = spill_to_disk(chunks(), dtype, corpus.name)
    if num_unknown:
        logger.warning(
            "%s: %.3g%% of the tokens (%d of %d) are unknown to the tokenizer, and their text is lost",
            corpus.name,
            100 * num_unknown / num_tokens,
            num_unknown,
            num_tokens,
        )
    return tokens


def _encode_passages(corpus: Corpus, tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[list[int], bool]]:
    # A Unigram model finds "</s>" in its vocabulary even when special tokens are split, so such a find is spelled out.
    spellings: dict[int, Any] = {
        token_id: tokenizer.convert_tokens_to_ids(list(token))
        for token, token_id in zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        if token_id != tokenizer.unk_token_id
    }
    context = ""
    for batch in _batches(corpus):
        # A passage that continues a document is encoded behind the end of the one before, whose tokens are then
        # dropped. Otherwise a tokenizer that adds a space at the start of a text would add one at every cut.
        contexts = []
        for passage in batch:
            contexts.append(context)
            context = "" if passage.ends_document else passage.text[-_CONTEXT_CHARACTERS:]
        encoded = _encode(tokenizer, [before + passage.text for before, passage in zip(contexts, batch, strict=True)])
        for before, passage, ids in zip(contexts, batch, encoded, strict=True):
            if before:
                (prefix,) = _encode(tokenizer, [before])
                # If a token spans the cut after all, the passage is encoded alone, which loses no text.
                ids = ids[len(prefix) :] if ids[: len(prefix)] == prefix else _encode(tokenizer, [passage.text])[0]
            if not spellings.keys().isdisjoint(ids):
                ids = [part for token_id in ids for part in spellings.get(token_id, [token_id]) if part is not None]
            yield ids, passage.ends_document


def _encode(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    return tokenizer(
        texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
    )["input_ids"]


def _batches(corpus: Corpus) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    size = 0
    for passage in corpus.passages():
        batch.append(passage)
        size += len(passage.text)
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
