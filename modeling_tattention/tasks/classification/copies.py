"""Finds the examples that repeat another, exactly or nearly. A held-out example must have no copy in training."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

NEARNESS = 0.4  # near copies are at most this far apart, as a share of the distance to the next example
# In few dimensions, such gaps arise by chance, and the next examples' distances then spread as widely. So a gap must
# also be wider, in log, than GAP_OVER_SPREAD times the spread of the next OUTSIDERS.
GAP_OVER_SPREAD, OUTSIDERS = 3, 8
MOST_COPIES = 64
WIDTH = 64  # of a sketch, which roughly keeps an example's distance to the others; a hash has as many bits
SPECTRUM = 2  # its place among a series' sketches
RUN = 4  # steps, tokens or bytes
BLOCK = 2048  # examples that are compared at once
_ODD = 2 * np.random.default_rng(0).integers(1 << 63, size=RUN, dtype=np.uint64) + 1


def first_copies(inputs: Sequence[Any], classes: np.ndarray | None = None) -> np.ndarray:
    """Returns, for each series or text, the index of the first example of which it is a copy, or its own index.

    Near copies are a few examples that lie much closer to each other than to any other: value by value (a rounded or
    noisy copy), in the runs of values that they hold (a shifted, cropped or edited one), or in their spectra (a shifted
    and noisy one). More than a tenth of the data, or than half of one of the `classes`, are no copies: new data will
    have more of that kind.
    """
    sketches = np.stack([_sketches(inputs[index]) for index in range(len(inputs))])
    rows = sketches.reshape(len(sketches), -1)
    keys = rows.view(f"V{rows[0].nbytes}").ravel()
    _, distinct, exact = np.unique(keys, return_index=True, return_inverse=True)
    most = np.full(len(distinct), min(max(4, len(distinct) // 10), MOST_COPIES))
    if classes is not None:
        _, members, sizes = np.unique(classes[distinct], return_inverse=True, return_counts=True)
        most = np.minimum(most, sizes[members] // 2)
    links = [np.stack((np.arange(len(inputs)), distinct[exact]))]
    for view in range(sketches.shape[1]):
        for pairs in (distinct[found] for found in _near_pairs(sketches[distinct, view], most)):
            if view != SPECTRUM:
                links.append(pairs)
            elif classes is not None:  # a mirror image has the same spectrum, and is a copy only within a class
                links.append(pairs[:, np.equal(*classes[pairs])])
    ends = np.concatenate(links, axis=1)
    _, groups = connected_components(coo_array((np.ones(ends.shape[1]), ends), [len(inputs)] * 2), directed=False)
    return np.unique(groups, return_index=True)[1][groups]


def _sketches(example: Any) -> np.ndarray:
    """Returns [views, WIDTH]: random projections of its set of runs, and of a series' values and spectrum."""
    if isinstance(example, str):
        example = np.frombuffer(" ".join(example.casefold().split()).encode(errors="replace") or b" ", np.uint8)
    is_series = (values := np.asarray(example)).dtype.kind == "f"
    values = np.where(np.isnan(values), 0, values).reshape(len(values), -1).astype(np.float64)
    steps = _scrambled(values.view(np.uint64)).sum(1)
    runs = _scrambled(np.unique(np.convolve(steps, _ODD[: len(steps)], "valid")))
    views = [np.unpackbits(runs.view(np.uint8)).reshape(-1, WIDTH).sum(0, dtype=np.int32) - len(runs) / 2]
    if is_series:
        views += [_projected(values), _projected(abs(np.fft.rfft(values, axis=0)))]
    return np.stack(views)


def _projected(values: np.ndarray) -> np.ndarray:
    flat = np.concatenate((values.ravel(), np.zeros(-values.size % WIDTH)))
    signs = 0.5 - (_scrambled(np.arange(len(flat), dtype=np.uint64)) >> 63)
    return (flat * signs).reshape(-1, WIDTH).sum(0)


def _scrambled(keys: np.ndarray) -> np.ndarray:
    for factor in _ODD[:2]:
        keys = (keys ^ keys >> 32) * factor
    return keys


def _near_pairs(points: np.ndarray, most: np.ndarray) -> Iterator[np.ndarray]:
    """Yields [2, pairs] that link each point to the largest isolated group of at most `most` that it lies in."""
    for block in _blocks(points, np.arange(len(points)), np.random.default_rng(0)):
        centred = torch.from_numpy(points[block] - points[block].mean(0))
        distances = torch.cdist(centred, centred).clamp_(min=1e-6 * float(centred.norm(dim=1).median()))
        nearest = distances.fill_diagonal_(0).topk(min(most.max() + OUTSIDERS, len(block)), largest=False)
        logs, sizes = nearest.values.clamp(min=1e-300).log().numpy(), np.arange(1, nearest.values.shape[1])
        gaps, spreads = np.diff(logs), logs[:, np.minimum(sizes + OUTSIDERS, len(sizes))] - logs[:, 1:]
        is_isolated = (gaps > np.maximum(-np.log(NEARNESS), GAP_OVER_SPREAD * spreads)) & (sizes <= most[block, None])
        point, rank = np.nonzero(sizes <= (sizes * is_isolated).max(1, initial=0, keepdims=True))
        yield block[np.stack((point, nearest.indices.numpy()[point, rank]))]


def _blocks(points: np.ndarray, indices: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves the points along random directions, which seldom part near copies. So the time grows only linearly."""
    if len(indices) <= BLOCK:
        yield indices
        return
    order = np.argsort(points[indices] @ random.standard_normal(points.shape[1]))
    for half in np.array_split(indices[order], 2):
        yield from _blocks(points, half, random)
