"""Which words share a curve, and in what order. The same matrix always gives the same answer."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_BLOCK = 16_384  # words that are compared all with all; more are halved first, so time grows about linearly
CHUNK_ELEMENTS = 1 << 23
CANDIDATES_PER_WORD = 4


def similar_groups(vectors: Tensor, ids: Tensor, size: int) -> list[list[int]]:
    """Splits `ids` into groups of `size` whose rows of `vectors` point in like directions. One group may be short."""
    if len(ids) <= size or size == 1:
        return [group.tolist() for group in ids.split(size) if len(group)]
    if len(ids) > MAX_BLOCK:
        return _groups_by_halves(vectors, ids, size)
    groups, is_free = _tightest_groups(_directions(vectors[ids]), size)
    rest = ids[is_free]
    # Many equal rows all want the same few neighbours, and would take a round for every few groups.
    group_rest = _groups_by_halves if len(rest) > 0.8 * len(ids) else similar_groups
    return ids[groups].tolist() + group_rest(vectors, rest, size)


def _directions(rows: Tensor) -> Tensor:
    """Unit vectors from the mean, without which a few central words would be everyone's neighbours."""
    rows = rows.float() / rows.abs().max().float().clamp(min=torch.finfo(torch.float32).tiny)
    return F.normalize(rows.sub_(rows.mean(0)), dim=1)


def _groups_by_halves(vectors: Tensor, ids: Tensor, size: int) -> list[list[int]]:
    """Cuts across the direction of most variance, at a multiple of `size`."""
    directions = _directions(vectors[ids])
    axis = directions[0]
    for _ in range(8):  # power iteration
        axis = F.normalize(directions @ axis @ directions, dim=0)
    ids, middle = ids[(directions @ axis).argsort(stable=True)], max(1, len(ids) // (2 * size)) * size
    del directions
    return similar_groups(vectors, ids[:middle], size) + similar_groups(vectors, ids[middle:], size)


def _tightest_groups(directions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Words take their nearest free neighbours, the closest knit first. Gives [groups, size], and who is left."""
    count = min(len(directions), CANDIDATES_PER_WORD * size)
    chunks = directions.split(max(1, CHUNK_ELEMENTS // len(directions)))
    nearest = [(chunk @ directions.T).topk(count) for chunk in chunks]
    closeness = torch.cat([found.values[:, :size].mean(1) for found in nearest])
    neighbours = torch.cat([found.indices for found in nearest]).numpy()
    groups, is_free = [], torch.ones(len(directions), dtype=torch.bool).numpy()
    for word in closeness.argsort(descending=True, stable=True).tolist():
        if not is_free[word]:
            continue
        candidates = neighbours[word]
        group = [word, *candidates[is_free[candidates] & (candidates != word)][: size - 1].tolist()]
        if len(group) == size:
            groups.append(group)
            is_free[group] = False
    return torch.tensor(groups), torch.from_numpy(is_free)


def closed_tours(vectors: Tensor, groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Each group in the order of a short round trip. Short steps leave little for the high harmonics to carry."""
    by_size, tours = defaultdict(list), [list(group) for group in groups]
    for index, group in enumerate(groups):
        by_size[len(group)].append(index)
    for size, indices in by_size.items():
        if size <= 3:  # every order is the same tour
            continue
        for chunk in torch.tensor(indices).split(max(1, CHUNK_ELEMENTS // (8 * size * max(size, vectors.shape[1])))):
            members = torch.tensor([tours[index] for index in chunk.tolist()])
            points = vectors[members].double()
            order = _two_opt(torch.cdist(points, points).square())
            for index, tour in zip(chunk.tolist(), members.gather(1, order).tolist(), strict=True):
                tours[index] = tour
    return tours


def _two_opt(costs: Tensor) -> Tensor:
    """Reverses the stretch of each tour that saves most, until none saves. [tours, n, n] → orders, [tours, n]."""
    size = costs.shape[1]
    steps = torch.arange(size)
    orders, active = steps.repeat(len(costs), 1), torch.arange(len(costs))
    while len(active):
        order = orders[active]
        between = costs[active[:, None, None], order[:, :, None], order[:, None]]
        edges = between.roll(-1, 2).diagonal(dim1=1, dim2=2)  # from each stop to the next
        savings = edges[:, :, None] + edges[:, None] - between - between.roll((-1, -1), (1, 2))
        saving, best = savings.triu(2).flatten(1).max(1)
        first, last = (best // size + 1)[:, None], (best % size)[:, None]
        reversal = torch.where((first <= steps) & (steps <= last), first + last - steps, steps)
        improves = saving > 1e-9 * edges.sum(1)
        active = active[improves]
        orders[active] = order.gather(1, reversal)[improves]
    return orders
