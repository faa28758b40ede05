"""The text that an lm recipe names."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tattention_runtime.data.text.corpus import Conversations, Corpus, read_corpus
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES = 0.1, 2_000_000


@dataclass(kw_only=True)
class TextData:
    """The `data` section of an lm recipe.

    Args:
        holdout: The share of the text to validate on. None: a tenth, at most 2 MB.
        holdout_from: `everywhere` holds out pieces from all over the text, and `end` its last part.
        default_corpus: What is read without `train`: Python's standard `library`, or its language `reference`.
        context_length: The tokens in a window. None: 128 for a new model, or 512 for conversations.
        bos: Whether each document and window opens with the tokenizer's BOS token, as a model that rests its attention
            there needs. None: if the tokenizer adds one. With false, the saved tokenizer adds none.
    """

    train: str | None = None
    eval: str | None = None
    column: str | None = None
    dataset_config: str | None = None
    eval_config: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    holdout: float | None = None
    holdout_from: Literal["everywhere", "end"] = "everywhere"
    default_corpus: Literal["library", "reference"] = "library"
    tokenizer: str | None = None
    context_length: int | None = None
    bos: bool | None = None  # see opening.py

    def __post_init__(self) -> None:
        if self.context_length is not None and self.context_length < 2:
            raise InputError(f"data.context_length must be at least 2, not {self.context_length}")
        if self.holdout is not None and (self.eval or self.eval_split or self.eval_config):
            raise InputError("data.holdout cannot be used with --eval or --eval-split, which name the validation text")

    def read(self, recipe_version: int | None = 1, takes_conversations: bool = False) -> tuple[Corpus, Corpus]:
        """The training and the validation text."""
        default = "reference" if recipe_version == 1 else self.default_corpus
        read = partial(read_corpus, column=self.column, default=default, takes_conversations=takes_conversations)
        corpus = read(self.train, config_name=self.dataset_config, split=self.train_split)
        if self.eval is None and self.eval_split is None and self.eval_config is None:
            share = min(DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES / corpus.num_bytes)
            return corpus.split(share if self.holdout is None else self.holdout)
        source = self.eval or self.train
        config_name = self.eval_config or (self.dataset_config if source == self.train else None)
        validation = read(source, config_name=config_name, split=self.eval_split)
        if type(validation) is not type(corpus):
            chats, text = (corpus, validation) if isinstance(corpus, Conversations) else (validation, corpus)
            raise InputError(f"{chats.name} holds conversations and {text.name} plain text; both must be of one kind")
        if validation.fingerprint() == corpus.fingerprint():
            logger.warning("the validation text is the training text, so its scores say nothing about new text")
        return corpus, validation


def fingerprint(train_text: Corpus, eval_text: Corpus) -> str:
    return f"{train_text.fingerprint()[:32]}-{eval_text.fingerprint()[:32]}"
