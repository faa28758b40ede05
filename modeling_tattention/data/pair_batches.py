"""Sentence pairs as token ids, ordered so that each batch holds pairs of about one length and little padding."""

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice

import numpy as np
from torch.utils.data import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from tattention_runtime.data.parallel.pairs import Pair, ParallelText
from tattention_runtime.errors import InputError
from tattention_runtime.sentences import MAX_CHARACTERS_PER_TOKEN, with_prefix

logger = logging.getLogger(__name__)

Example = dict[str, list[int]]
BATCHES_PER_SORT = 50  # sorting more at once saves little padding, and makes batches ever more alike
STREAM_POOL = 50_000
ENCODING_CHUNK = 2048


def encode_pairs(
    name: str, pairs: Iterable[Pair], tokenizer: PreTrainedTokenizerBase, limit: int, prefix: str = ""
) -> list[Example]:
    """Pairs with an empty side, or a side of over `limit` tokens, are left out with a warning; none is cut."""
    examples, num_pairs, num_empty, remaining = [], 0, 0, iter(pairs)
    while chunk := list(islice(remaining, ENCODING_CHUNK)):
        whole = [pair for pair in chunk if pair.source and pair.target]
        num_pairs, num_empty = num_pairs + len(chunk), num_empty + len(chunk) - len(whole)
        if not (short := [pair for pair in whole if max(map(len, pair)) <= limit * MAX_CHARACTERS_PER_TOKEN]):
            continue
        sources, targets = [with_prefix(prefix, pair.source) for pair in short], [pair.target for pair in short]
        encoded = tokenizer(sources, text_target=targets, split_special_tokens=True, verbose=False)
        examples += [
            {"input_ids": source, "labels": target}
            for source, target in zip(encoded["input_ids"], encoded["labels"], strict=True)
            if max(len(source), len(target)) <= limit
        ]
    num_long = num_pairs - num_empty - len(examples)
    if num_empty and examples:
        logger.warning("%s: left out %d pair(s) with an empty side", name, num_empty)
    if num_long and examples:
        logger.warning("%s: left out %d pair(s) of over %d tokens (data.max_length)", name, num_long, limit)
    return examples


def batch_order(examples: list[Example], batch_size: int, seed: Iterable[int]) -> np.ndarray:
    """Returns the indices of whole batches, in random order. A few examples come twice, to fill the last batch."""
    random = np.random.default_rng(list(seed))
    lengths = np.array([len(example["input_ids"]) + len(example["labels"]) for example in examples])
    order = np.resize(random.permutation(len(examples)), -(-len(examples) // batch_size) * batch_size)
    groups = np.split(order, range(batch_size * BATCHES_PER_SORT, len(order), batch_size * BATCHES_PER_SORT))
    by_length = np.concatenate([group[np.argsort(lengths[group], kind="stable")] for group in groups])
    return random.permutation(by_length.reshape(-1, batch_size)).flatten()


class BatchedPairs(Dataset):
    """Examples that Trainer reads in sequence. Seed and epoch fix their order, so a resumed run repeats it."""

    def __init__(self, examples: list[Example], batch_size: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        self.order_for_epoch(0)

    def order_for_epoch(self, epoch: int) -> None:
        self.order = batch_order(self.examples, self.batch_size, (self.seed, epoch))

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        return self.examples[self.order[index]]


class StreamedPairs(IterableDataset):
    """An endless stream in flat memory: pass after pass over the pairs, batched within pools of STREAM_POOL.

    It opens the text itself, since an open one cannot be sent to a worker that is spawned, as on macOS and Windows.
    """

    def __init__(
        self,
        open_text: Callable[[], ParallelText],
        held_out: frozenset[Pair],
        encode: Callable[[list[Pair]], list[Example]],
        batch_size: int,
        seed: int,
    ) -> None:
        self.open_text, self.held_out, self.encode = open_text, held_out, encode
        self.batch_size, self.seed = batch_size, seed

    def __iter__(self) -> Iterator[Example]:
        text, pool_numbers = self.open_text(), count()
        for epoch in count():
            pairs, is_empty = (pair for pair in text.shuffled(self.seed + epoch) if pair not in self.held_out), True
            while pool := list(islice(pairs, STREAM_POOL)):
                if examples := self.encode(pool):
                    is_empty = False
                    order = batch_order(examples, self.batch_size, (self.seed, next(pool_numbers)))
                    yield from (examples[index] for index in order)
            if is_empty:
                raise InputError("the stream has no pair to train on: all are held out, empty or over data.max_length")
