"""Cross-situational learning (Variengien and Hinaut, 2020): learn what a sentence says from scenes that show more."""

from itertools import product
from typing import NamedTuple

import numpy as np

OBJECTS = ("glass", "cup", "bowl", "orange")
POSITIONS = ("left", "middle", "right")
COLOURS = ("red", "orange", "blue", "green")
_GRAMMAR_WORDS = ("BEGIN", "END", "and", "a", "the", "this", "that", "there", "is", "on")
VOCABULARY = tuple(dict.fromkeys((*_GRAMMAR_WORDS, *OBJECTS, *POSITIONS, *COLOURS)))
GROUP_SIZES = (len(OBJECTS), len(POSITIONS), len(COLOURS)) * 2  # two slots, one for each clause
UNSTATED = -1
DECISION_FACTOR = 1.3  # an attribute is asserted if its probability is this many times that of chance
ONE_CLAUSE_SHARE = 0.3


class Sentences(NamedTuple):
    input_ids: list[list[int]]
    meanings: np.ndarray  # [sentences, 6]: for each group, the index of what is stated, or UNSTATED
    targets: np.ndarray  # [sentences, 22]: a scene that the sentence is true of, one-hot


def clauses() -> dict[str, tuple[int, int, int]]:
    """All 688, each with the object, position and colour that it states."""
    found: dict[str, tuple[int, int, int]] = {}
    places, colours = list(enumerate(POSITIONS)), [(UNSTATED, ""), *enumerate(COLOURS)]
    for article, (thing, noun), (colour, adjective) in product(("a", "the"), enumerate(OBJECTS), colours):
        phrase = " ".join(filter(None, (article, adjective, noun)))
        forms = {f"this is {phrase}": UNSTATED, f"that is {phrase}": UNSTATED}
        if adjective:
            forms[f"{article} {noun} is {adjective}"] = UNSTATED
            forms |= {f"{article} {noun} on the {side} is {adjective}": place for place, side in places}
        for form in ("{} is on the {}", "there is {} on the {}", "on the {1} is {0}", "on the {1} there is {0}"):
            forms |= {form.format(phrase, side): place for place, side in places}
        found |= {text: (thing, place, colour) for text, place in forms.items()}
    return found


def cross_situational(size: int = 1000, seed: int = 0) -> tuple[Sentences, Sentences]:
    """A training and a test set of `size` sentences each, 30% of them of one clause. No sentence occurs twice."""
    random, stated = np.random.default_rng(seed), clauses()
    texts, singles = list(stated), round(ONE_CLAUSE_SHARE * size)
    if not 0 < singles <= len(texts) // 2:
        raise ValueError(
            f"size ({size}) must be at least 2, and small enough for {len(texts)} clauses to fill two sets"
        )
    alone = random.choice(len(texts), (2, singles), replace=False)
    paired = random.choice(len(texts) ** 2, (2, size - singles), replace=False)

    def build(ones: np.ndarray, pairs: np.ndarray) -> Sentences:
        sentences = [[texts[index]] for index in ones] + [
            [texts[i] for i in divmod(pair, len(texts))] for pair in pairs
        ]
        words = [f"BEGIN {' and '.join(parts)} END".split() for parts in sentences]
        meanings = np.full((size, 6), UNSTATED)
        for meaning, parts in zip(meanings, sentences, strict=True):
            meaning[: 3 * len(parts)] = [attribute for part in parts for attribute in stated[part]]
        scenes = np.where(meanings == UNSTATED, random.integers(GROUP_SIZES, size=meanings.shape), meanings)
        scenes[random.choice(singles, singles // 2, replace=False), 3:] = UNSTATED  # the others show a second object
        targets = np.hstack([scenes[:, [group]] == np.arange(count) for group, count in enumerate(GROUP_SIZES)])
        return Sentences([list(map(VOCABULARY.index, line)) for line in words], meanings, targets.astype(np.float32))

    return build(alone[0], paired[0]), build(alone[1], paired[1])


def meaning_errors(outputs: np.ndarray, meanings: np.ndarray) -> dict[str, float]:
    """The share of sentences that miss something stated ("valid"), and that miss or add something ("exact")."""
    decoded = []
    for group in np.split(outputs, np.cumsum(GROUP_SIZES)[:-1], axis=1):
        best = 1 / np.exp(group - group.max(1, keepdims=True)).sum(1)
        decoded.append(np.where(best >= DECISION_FACTOR / group.shape[1], group.argmax(1), UNSTATED))
    is_wrong = np.stack(decoded, axis=1) != meanings
    is_missed = is_wrong & (meanings != UNSTATED)
    return {"valid_error": float(is_missed.any(1).mean()), "exact_error": float(is_wrong.any(1).mean())}
