"""Trains or loads a tokenizer, and adapts it to generation, chat or translation."""

import re
from collections import Counter
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, GPT2Tokenizer, PreTrainedModel, PreTrainedTokenizerBase, TokenizersBackend

from tattention_runtime.data.files import find_local
from tattention_runtime.data.text.chat import WORD_JOINER, with_escapes
from tattention_runtime.data.text.conversations import is_learned
from tattention_runtime.data.text.corpus import Conversations, Corpus
from tattention_runtime.data.text.encoding import ensure_chat_template, separator_id
from tattention_runtime.errors import InputError, one_line

END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|end_of_turn|>"

_BYTES = 256
_MAX_TRAINING_WORD_BYTES = 256
_USUAL_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]", "<s>", "<bos>", "[BOS]")


def train_tokenizer(corpus: Corpus, kind: Literal["bpe", "char"], vocab_size: int) -> PreTrainedTokenizerBase:
    """Returns a tokenizer of at most `vocab_size` tokens that can encode any text without loss.

    A vocabulary spells out its corpus. So of conversations, it is given only the roles and the learned replies.
    """
    if kind not in ("bpe", "char"):
        raise InputError(f"unknown kind of tokenizer {kind!r}; choose 'bpe' or 'char'")
    special = [END_OF_TEXT]
    if isinstance(corpus, Conversations):
        special.append(END_OF_TURN)
        turns = (f"{one['role']}\n{one['content'] if is_learned(one) else ''}" for chat in corpus for one in chat)
        corpus = Corpus.from_texts(corpus.name, turns)
    if vocab_size < _BYTES + len(special):
        raise InputError(
            f"vocab_size {vocab_size} is too small: a tokenizer needs at least {_BYTES + len(special)} tokens, "
            f"one for each byte and {' and '.join(special)}"
        )
    # GPT-2's class builds the same tokenizer on loading, and unlike the generic one it honours `add_prefix_space`.
    tokenizer_class: Any = GPT2Tokenizer if kind == "bpe" else TokenizersBackend
    return tokenizer_class(
        tokenizer_object=(_train_bpe if kind == "bpe" else _train_characters)(corpus, vocab_size, special),
        bos_token=END_OF_TEXT,
        eos_token=special[-1],
        pad_token=END_OF_TEXT,
        unk_token=None,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _train_bpe(corpus: Corpus, vocab_size: int, special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # The trainer's time is quadratic in the length of a word, so a run such as a DNA sequence is cut up for it.
    bounded = pre_tokenizers.Split(Regex(f".{{1,{_MAX_TRAINING_WORD_BYTES}}}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, bounded])
    trainer = trainers.BpeTrainer(
        # The trainer reserves memory for the size asked, and no corpus has more merges than bytes.
        vocab_size=min(vocab_size, _BYTES + len(special) + corpus.num_bytes),
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((passage.text for passage in corpus.passages()), trainer)
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _train_characters(corpus: Corpus, vocab_size: int, special: list[str]) -> Tokenizer:
    counts: Counter[str] = Counter()
    for passage in corpus.passages():
        if not passage.text.isascii():
            counts.update(passage.text)
    frequent = sorted((char for char in counts if not char.isascii()), key=lambda char: (-counts[char], char))
    # An ASCII character is its own byte, so only the upper 128 bytes need fallback tokens.
    tokens = [*special, *map(chr, range(128)), *(f"<0x{byte:02X}>" for byte in range(128, 256)), *frequent]
    vocab = {token: index for index, token in enumerate(tokens[:vocab_size])}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], byte_fallback=True))
    tokenizer.add_special_tokens(special)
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


def pad_on_the_left(tokenizer: PreTrainedTokenizerBase) -> None:
    """Makes a batch of prompts fit for `generate`, which continues the last column and takes no token types."""
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only what `init_kwargs` names is saved
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]


def ensure_pad_token(tokenizer: Any, model: PreTrainedModel) -> None:
    """Lets a language model take batches. Call it after training, since Llama freezes its pad token's embedding."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = separator_id(tokenizer)
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = tokenizer.pad_token_id


def for_chat(tokenizer: PreTrainedTokenizerBase, opener: int | None) -> PreTrainedTokenizerBase:
    """Returns the tokenizer with a chat template, under which a special token that a message holds stays text."""
    ensure_chat_template(tokenizer, opener)
    special = {i: one for i, one in tokenizer.added_tokens_decoder.items() if one.special and len(one.content) > 1}
    tokens, template = [one.content for one in special.values()], tokenizer.get_chat_template()
    escaping = with_escapes(template, tokens)
    tokenizer.sanitize_control_tokens = WORD_JOINER not in escaping  # what transformers can do for another's template
    if escaping == template or not tokenizer.is_fast:
        return tokenizer
    tokenizer.chat_template = escaping

    # The template's joiners are dropped after the special tokens have been matched, which restores the typed text.
    backend = deepcopy(tokenizer.backend_tokenizer)
    options: list[Any] = [one.__getstate__() | {"normalized": False} for one in special.values()]
    backend.add_special_tokens([AddedToken(**one) for one in options])
    joiners = "|".join(f"(?<={re.escape(token[0])}){WORD_JOINER}(?={re.escape(token[1:])})" for token in tokens)
    steps = [normalizers.Replace(Regex(joiners), ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    typed = backend.encode(" ".join(token[0] + WORD_JOINER + token[1:] for token in tokens), add_special_tokens=False)
    if special.keys() & typed.ids:  # a Unigram model finds them in plain text, so its joiners have to stay
        return tokenizer
    kept = ("chat_template", "model_max_length", "padding_side", "model_input_names", "clean_up_tokenization_spaces")
    settings = {name: getattr(tokenizer, name) for name in kept} | tokenizer.special_tokens_map
    # As the generic class, since most models' own classes would drop the normalizer on loading.
    return TokenizersBackend(tokenizer_object=backend, **settings)


def end_every_text(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Returns a tokenizer that closes each text with its separator and adds nothing else, as translation needs."""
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
