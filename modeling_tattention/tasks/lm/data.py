"""The text that an lm recipe names."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tattention_runtime.data.files import user_path
from tattention_runtime.data.text.corpus import Conversations, Corpus, read_corpus
from tattention_runtime.data.text.holdout import hold_out_end, hold_out_pieces, without_copies
from tattention_runtime.errors import InputError

logger = logging.getLogger(__name__)

DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES = 0.1, 2_000_000


@dataclass(kw_only=True)
class TextData:
    """The `data` section of an lm recipe.

    Args:
        holdout: The share of the text to validate on. None: a tenth, or about 2 MB if that is less.
        holdout_from: `everywhere` holds out pieces from all over the text, and keeps copies of validation documents out
            of training. `end` holds out the last part, as nanoGPT does, and looks for no copies.
        default_corpus: What is read without `train`: Python's standard `library`, or its language `reference`.
        context_length: The tokens in a window. None: a new model's `max_position_embeddings`, which is 128 unless
            set, or 512 for conversations.
        bos: Whether each document and window opens with the tokenizer's BOS token, as a model that rests its attention
            there needs. None: if the tokenizer adds one. With false, the saved tokenizer adds none.
        strict: Whether to refuse text that is probably misread, such as a folder with a test split, a chat that would
            be read as plain text, or text that the tokenizer hardly knows. It is false in the runs of earlier releases.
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
    strict: bool = True

    def __post_init__(self) -> None:
        if self.context_length is not None and self.context_length < 2:
            raise InputError(f"data.context_length must be at least 2, not {self.context_length}")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise InputError(f"data.holdout must lie between 0 and 1, not {self.holdout}")
        if self.holdout is not None and (self.eval or self.eval_split or self.eval_config):
            raise InputError("data.holdout cannot be used with --eval or --eval-split, which name the validation text")

    def read(self, takes_conversations: bool = False) -> tuple[Corpus, Corpus]:
        """Returns the training and the validation text."""
        options: dict[str, Any] = {"column": self.column, "default": self.default_corpus, "strict": self.strict}
        train, validation = self._divided(partial(read_corpus, takes_conversations=takes_conversations, **options))
        train.strict = validation.strict = self.strict
        return train, validation

    def _divided(self, read: Callable[..., Corpus]) -> tuple[Corpus, Corpus]:
        has_splits = self.train and self.eval_split and not self.eval and user_path(self.train).is_dir()
        split = self.train_split or ("train" if has_splits else None)  # otherwise a folder's splits are refused
        corpus = read(self.train, config_name=self.dataset_config, split=split)
        if self.eval is None and self.eval_split is None and self.eval_config is None:
            return self._hold_out(corpus)
        source = self.eval or self.train
        config_name = self.eval_config or (self.dataset_config if source == self.train else None)
        validation = read(source, config_name=config_name, split=self.eval_split)
        if type(validation) is not type(corpus):
            chats, text = (corpus, validation) if isinstance(corpus, Conversations) else (validation, corpus)
            raise InputError(f"{chats.name} holds conversations and {text.name} plain text; both must be of one kind")
        if self.holdout_from == "end":
            return corpus, validation
        if validation.fingerprint() == corpus.fingerprint():
            logger.info("%s is the training text, so only a held-out part of it is validated on", validation.name)
            return self._hold_out(corpus)
        return without_copies(corpus, validation), validation

    def _hold_out(self, corpus: Corpus) -> tuple[Corpus, Corpus]:
        share = self.holdout or min(DEFAULT_HOLDOUT, MAX_DEFAULT_HOLDOUT_BYTES / corpus.num_bytes)
        return (hold_out_end if self.holdout_from == "end" else hold_out_pieces)(corpus, share)


def fingerprint(train_text: Corpus, eval_text: Corpus) -> str:
    return f"{train_text.fingerprint()[:32]}-{eval_text.fingerprint()[:32]}"
