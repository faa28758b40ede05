"""The `data` section of a translation recipe, and the pairs that it names."""

import hashlib
import json
import logging
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

from tattention_runtime.data.files import InMemory, find_local
from tattention_runtime.data.parallel.pairs import Pair, ParallelText, read_parallel
from tattention_runtime.errors import InputError
from tattention_runtime.unknown import unknown_characters, unknown_id

logger = logging.getLogger(__name__)

MAX_HELD_OUT = 1000
STREAM_SAMPLE = 300_000  # pairs of a stream that the tokenizer is trained on, and that vouch for it on resuming
CHECKED_TARGETS, MOST_UNKNOWN = 2000, 0.05  # the share of their tokens that may be the unknown one


class TrainingPairs(NamedTuple):
    text: ParallelText
    train: list[Pair]  # all of them, or a sample of a stream
    validation: list[Pair]
    held_out: frozenset[Pair]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for pair in (*self.train, None, *self.validation):
            digest.update(json.dumps(pair).encode())
        return digest.hexdigest()


def check_vocabulary(tokenizer: Any, pairs: TrainingPairs) -> None:
    """Names the targets' characters that a published vocabulary lacks, and refuses targets that are full of them."""
    if (unknown := unknown_id(tokenizer)) is None:
        return
    texts = [pair.target[:1000] for pair in pairs.train[:: -(-len(pairs.train) // CHECKED_TARGETS)]]
    ids = [token for row in tokenizer(text_target=texts, verbose=False)["input_ids"] for token in row]
    if not (share := ids.count(unknown) / len(ids)):
        return
    lacking = unknown_characters(tokenizer, (character for character, _ in Counter("".join(texts)).most_common()))
    cause = f"{pairs.text.name}: {share:.2%} of the targets' tokens are not in the model's vocabulary"
    cause += f", such as {' '.join(lacking[:8])}" * bool(lacking)
    if share > MOST_UNKNOWN:
        raise InputError(f"{cause}: start from a model that knows this script, such as mT5, or leave out --model")
    logger.warning("%s. It can write these only where the source has them", cause)


@dataclass(kw_only=True)
class TranslationData:
    """The `data` section of a translation recipe.

    Args:
        prefix: Text to put before every source sentence, as T5 needs. It is saved as `config.prefix`.
        max_length: In tokens. Longer pairs, and pairs with an empty side, are not trained on and add nothing to the
            validation loss; a warning counts them. BLEU and chrF are of all validation pairs.
        streaming: In place of holding all pairs in memory, shuffles them in pools of 50,000, and trains the tokenizer
            on 300,000. Resuming reads the stream again up to its step.
        sample_from: Where in a streamed file those 300,000 lie, among which are the held-out pairs.
        keep_copies: Whether to train also on pairs that `eval` has too, which flatters the scores.
    """

    train: str | None = None
    train_target: str | None = None
    eval: str | None = None
    eval_target: str | None = None
    source_column: str | None = None
    target_column: str | None = None
    dataset_config: str | None = None
    eval_config: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    tokenizer: str | None = None
    prefix: str | None = None
    max_length: int = 256
    streaming: bool = False
    sample_from: Literal["everywhere", "start"] = "everywhere"
    keep_copies: bool = False

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise InputError(f"data.max_length must be at least 2, not {self.max_length}")
        has_table = not self.train_target or (self.eval and not self.eval_target)
        if (self.source_column or self.target_column) and not has_table:
            raise InputError("line-aligned files have no columns: to change the direction, swap the files")
        if self.eval_target and not self.eval:
            raise InputError("--eval-target needs --eval, the file that it translates")

    def read(self) -> TrainingPairs:
        if self.train is None:
            raise InputError("--train is needed: a file of sentences (with --train-target), a table or a Hub data set")
        text = self.open_train()
        pairs = self._sample(text) if self.streaming else list(text)
        if self.eval or self.eval_split or self.eval_config:
            source = self.eval or self.train
            config = self.eval_config or (self.dataset_config if source == self.train else None)
            validation = list(self._open(source, self.eval_target, config, self.eval_split))
            excluded = frozenset(() if self.keep_copies else validation)
            if train := [pair for pair in pairs if pair not in excluded]:
                return TrainingPairs(text, train, validation, excluded)
            logger.info("the validation pairs are the training pairs, so only a held-out part of them is validated on")

        # Evenly spaced, since corpora are often sorted; and repeats of a held-out pair go with it.
        held_out = pairs[:: -max(10, -(-len(pairs) // MAX_HELD_OUT))][::-1]
        excluded = frozenset(held_out)
        train = [pair for pair in pairs if pair not in excluded]
        if not train:
            raise InputError(f"{text.name}: too short: no pair is left after holding out {len(held_out)}; pass --eval")
        return TrainingPairs(text, train, held_out, excluded)

    def open_train(self) -> ParallelText:
        assert self.train is not None
        return self._open(self.train, self.train_target, self.dataset_config, self.train_split)

    def _sample(self, text: ParallelText) -> list[Pair]:
        """Returns evenly spaced pairs of a file, or the first of a Hub stream, which is too long to read through."""
        is_local = isinstance(self.train, InMemory) or find_local(str(self.train))
        step = -(-sum(1 for _ in text) // STREAM_SAMPLE) if is_local and self.sample_from == "everywhere" else 1
        return list(islice(text.shuffled(0), 0, step * STREAM_SAMPLE, step))

    def _open(self, source: str, target: str | None, config: str | None, split: str | None) -> ParallelText:
        is_table = target is None  # aligned files have no columns, but the other source may
        return read_parallel(
            source,
            target,
            source_column=self.source_column if is_table else None,
            target_column=self.target_column if is_table else None,
            config_name=config,
            split=split,
            streaming=self.streaming,
        )
