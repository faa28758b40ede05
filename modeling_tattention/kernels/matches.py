"""A document's matches. An item of work is a block of one row's tokens.

Each place is linked to the last one before it with the same token, so a token visits only the places that match it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from modeling_tattention.kernels.launch import Loop, part
from modeling_tattention.models.t_attention.matches import COUNTED_LENGTHS, EVIDENCE, FARTHEST, LONGEST

BLOCK = 2048  # tokens, for which the links are made anew
WEIGHT, LENGTH, DISTANCE, COUNTS = range(4)  # the columns of a follower's tally


def takes(tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int) -> bool:
    is_shaped = tokens.ndim == firsts.ndim == 2 and len(tokens) == len(firsts) and tokens.shape[1] >= firsts.shape[1]
    if not (is_shaped and firsts.numel() and (tokens.dtype, firsts.dtype) == (torch.int32, torch.int64)):
        return False
    lowest, highest = tokens.aminmax()
    return 0 <= int(lowest) <= int(highest) <= vocab_size


def forward(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
    batch, length = firsts.shape
    items, linked = batch * math.ceil(length / BLOCK), min(reach + min(BLOCK, length), tokens.shape[1])
    followers, evidence = firsts.new_zeros(batch, length, count), tokens.new_zeros(batch, length, count, EVIDENCE)
    latest, links, found = (tokens.new_empty(items, size) for size in (vocab_size + 1, linked, vocab_size))
    tallies = firsts.new_empty(items, vocab_size + 1, COUNTS + COUNTED_LENGTHS)
    _find(items, linked, tokens, firsts, int(reach), int(separator), latest, links, found, tallies, followers, evidence)
    return (followers, evidence), ()


@part
def _tally(tokens: Any, own: int, first: int, begin: int, reach: int, links: Any, found: Any, tallies: Any) -> int:
    """Tallies the followers of all places that match `own`, lists them in `found`, and returns their number."""
    place, size = links[own - begin], 0
    while place >= first and own - place <= reach:
        length, most = 1, min(LONGEST, place + 1 - first)
        while length < most and tokens[place - length] == tokens[own - length]:
            length += 1
        follower = tokens[place + 1]
        if tallies[follower, WEIGHT] == 0:
            found[size] = follower
            size += 1
            for column in range(COUNTS + COUNTED_LENGTHS):
                tallies[follower, column] = 0
        tallies[follower, WEIGHT] += length * length * length
        if length > tallies[follower, LENGTH]:
            tallies[follower, LENGTH], tallies[follower, DISTANCE] = length, own - place
        tallies[follower, COUNTS + min(length, COUNTED_LENGTHS) - 1] += 1
        place = links[place - begin]
    return size


@part
def _choose(found: Any, size: int, tallies: Any, followers: Any, evidence: Any) -> None:
    """Writes the heaviest followers and their evidence, and clears the weights for the next token."""
    chosen, totals = min(size, len(followers)), 2 + COUNTED_LENGTHS
    for follower in found[:size]:
        tallies[follower, WEIGHT] = (tallies[follower, WEIGHT] + 1) * FARTHEST - tallies[follower, DISTANCE]
        at_least = 0
        for n in range(COUNTED_LENGTHS - 1, -1, -1):
            at_least += tallies[follower, COUNTS + n]
            tallies[follower, COUNTS + n] = at_least
            evidence[0, totals + n] += at_least
    for k in range(chosen):
        best, heaviest = 0, 0
        for follower in found[:size]:
            if tallies[follower, WEIGHT] > heaviest:
                best, heaviest = follower, tallies[follower, WEIGHT]
        tallies[best, WEIGHT], followers[k] = 0, best - 1
        evidence[k, 0], evidence[k, 1] = tallies[best, LENGTH], tallies[best, DISTANCE]
        evidence[k, EVIDENCE - 1] = evidence[0, 0]
        for n in range(COUNTED_LENGTHS):
            evidence[k, 2 + n], evidence[k, totals + n] = tallies[best, COUNTS + n], evidence[0, totals + n]
    for follower in found[:size]:
        tallies[follower, WEIGHT] = 0


@Loop
def _find(start: int, stop: int, tokens: Any, firsts: Any, reach: int, separator: int, *arrays: Any) -> None:
    latest, links, found, tallies, followers, evidence = arrays
    length, earlier = firsts.shape[1], tokens.shape[1] - firsts.shape[1]
    blocks = (length + BLOCK - 1) // BLOCK
    for item in range(start, stop):
        row, first_query = item // blocks, earlier + item % blocks * BLOCK
        begin, document = max(0, first_query - reach), 0
        for token in range(latest.shape[1]):
            latest[item, token], tallies[item, token, WEIGHT] = -1, 0
        for own in range(begin, min(first_query + BLOCK, tokens.shape[1])):
            token = tokens[row, own]
            if token == 0 or token == separator:
                document = own + 1
                continue
            links[item, own - begin], latest[item, token] = latest[item, token], own
            if own >= first_query:
                query = own - earlier
                first = max(document, firsts[row, query])
                size = _tally(tokens[row], own, first, begin, reach, links[item], found[item], tallies[item])
                _choose(found[item], size, tallies[item], followers[row, query], evidence[row, query])
