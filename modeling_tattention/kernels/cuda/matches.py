"""A document's matches. A program has one query, and walks back through its document a block of places at a time.

The first launch adds each match to its follower's tally. The second takes the heaviest followers, and walks back again
to count their matches, which spares the tallies four more columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling_tattention.kernels.cuda.launch import launch, power_of_two
from modeling_tattention.models.t_attention import matches as plain

LONGEST, COUNTED, EVIDENCE = (tl.constexpr(x) for x in (plain.LONGEST, plain.COUNTED_LENGTHS, plain.EVIDENCE))
FARTHEST = tl.constexpr(plain.FARTHEST)
BLOCK = 512  # places, or followers; a block's four counts share one number, with 16 bits each
TALLIES_AT_ONCE, MOST_FOLLOWERS = 1 << 25, 16  # the tallies take 256 MB


def takes(tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int) -> bool:
    is_shaped = tokens.ndim == firsts.ndim == 2 and len(tokens) == len(firsts) and tokens.shape[1] >= firsts.shape[1]
    is_typed = (tokens.dtype, firsts.dtype) == (torch.int32, torch.int64)
    return is_shaped and is_typed and firsts.numel() > 0 and tokens.numel() < 1 << 30 and 0 < count <= MOST_FOLLOWERS


def variant(tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int) -> Any:
    return reach, vocab_size, count


def sample(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[tuple[Any, ...], None]:
    """The rows have so few letters that many matches meet in one tally, a long copy, zeros and a separator."""
    generator, size, length = torch.Generator().manual_seed(0), BLOCK + 90, 4
    ids = torch.randint(min(6, vocab_size), (3, size), generator=generator, dtype=torch.int32, device="cpu")
    ids = (vocab_size - ids).clamp(min=min(2, vocab_size))
    ids[0, -20:], ids[1, :300], ids[2, 400] = ids[0, 30:50].clone(), 0, 1
    starts = torch.tensor([0, 0, 450, size - 1], device="cpu").repeat(3, 1)[:, :length]
    return (ids.to(tokens.device), starts.to(tokens.device), reach, 1, vocab_size, count), None


def forward(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[tuple[Tensor, Tensor], tuple[()]]:
    (batch, length), at_once = firsts.shape, max(1, TALLIES_AT_ONCE // vocab_size)
    followers, evidence = firsts.new_empty(batch, length, count), tokens.new_empty(batch, length, count, plain.EVIDENCE)
    dtype = torch.int32 if reach * plain.LONGEST**3 < 2**31 else torch.int64
    given = tokens.contiguous(), firsts.contiguous(), tokens.shape[1], length, reach, separator, vocab_size
    for start in range(0, batch * length, at_once):
        queries = min(at_once, batch * length - start)
        tallies = tokens.new_zeros(queries, 2, vocab_size, dtype=dtype)  # each follower's weight, and its best match
        launch(_tally, queries, *given, start, tallies, BLOCK=BLOCK)
        sizes = {"COUNT": count, "KEPT": power_of_two(count), "BLOCK": BLOCK}
        launch(_choose, queries, *given, start, tallies, followers, evidence, **sizes)
    return (followers, evidence), ()


@triton.jit
def _query(tokens, firsts, size, length, reach, separator, query):
    """Returns the query's row, its own place, the first place of its document, and the first that may match."""
    row, own = tokens + query // length * size, size - length + query % length
    first, token = tl.maximum(tl.load(firsts + query), 0).to(tl.int32), tl.load(row + own)
    return row, own, first, tl.where((token == 0) | (token == separator), own, tl.maximum(first, own - reach))


@triton.jit
def _block(row, own, first, lowest, end, separator, vocab_size, MOST: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the places before `end`, their followers' ids, their lengths up to MOST, and `lowest` past any break."""
    places = end - BLOCK + tl.arange(0, BLOCK)
    seen = tl.load(row + places, mask=places >= lowest, other=-1)
    lowest = tl.maximum(lowest, tl.max(tl.where((seen == 0) | (seen == separator), places + 1, 0), 0))
    agrees = (places >= lowest) & (seen == tl.load(row + own))
    ids = tl.load(row + places + 1, mask=agrees, other=0) - 1
    agrees = agrees & (ids >= 0) & (ids < vocab_size)  # a wrong id must not write beyond the tallies
    lengths = agrees.to(tl.int32)
    for lag in tl.static_range(1, MOST):  # few places get far, and the others load nothing
        agrees = agrees & (places - lag >= first)
        wanted = tl.load(row + tl.maximum(own - lag, 0))
        agrees = agrees & (tl.load(row + places - lag, mask=agrees, other=0) == wanted)
        lengths += agrees.to(tl.int32)
    return places, ids, lengths, lowest


@triton.jit(do_not_specialize=["size", "length", "reach", "separator", "vocab_size", "start"])
def _tally(tokens, firsts, size, length, reach, separator, vocab_size, start, tallies, BLOCK: tl.constexpr):
    row, own, first, lowest = _query(tokens, firsts, size, length, reach, separator, start + tl.program_id(0))
    weights = tallies + tl.program_id(0).to(tl.int64) * 2 * vocab_size
    end = own
    while end > lowest:
        places, ids, lengths, lowest = _block(row, own, first, lowest, end, separator, vocab_size, LONGEST, BLOCK)
        cubes, ranks = lengths * lengths * lengths, (lengths + 1) * FARTHEST - (own - places)
        tl.atomic_add(weights + ids, cubes.to(tallies.dtype.element_ty), mask=lengths > 0, sem="relaxed")
        tl.atomic_max(weights + vocab_size + ids, ranks.to(tallies.dtype.element_ty), mask=lengths > 0, sem="relaxed")
        end -= BLOCK


@triton.jit
def _heaviest(weights, vocab_size, KEPT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the greatest keys, in no order. A key is a weight and a nearness, so all differ. Below 1 is none."""
    top = -tl.arange(0, KEPT).to(tl.int64)
    done = vocab_size * 0
    while done < vocab_size:
        ids = done + tl.arange(0, BLOCK)
        weight = tl.load(weights + ids, mask=ids < vocab_size, other=0).to(tl.int64)
        nearness = tl.load(weights + vocab_size + ids, mask=weight > 0, other=0) % FARTHEST
        keys = tl.where(weight > 0, weight * FARTHEST + nearness, -KEPT)
        peak, low = tl.max(keys, 0), tl.min(top, 0)
        while peak > low:
            top, keys = tl.where(top == low, peak, top), tl.where(keys == peak, -KEPT, keys)
            peak, low = tl.max(keys, 0), tl.min(top, 0)
        done += BLOCK
    return top


@triton.jit(do_not_specialize=["size", "length", "reach", "separator", "vocab_size", "start"])
def _choose(
    tokens, firsts, size, length, reach, separator, vocab_size, start, tallies, followers, evidence,
    COUNT: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    query = start + tl.program_id(0)
    row, own, first, lowest = _query(tokens, firsts, size, length, reach, separator, query)
    weights = tallies + tl.program_id(0).to(tl.int64) * 2 * vocab_size
    top = _heaviest(weights, vocab_size, KEPT, BLOCK)
    is_found, rank = top > 0, tl.sum((top[None, :] > top[:, None]).to(tl.int32), 1)
    distances = tl.where(is_found, FARTHEST - top % FARTHEST, 0).to(tl.int32)
    chosen = tl.load(row + own + 1 - distances, mask=is_found, other=1) - 1
    longest = (tl.load(weights + vocab_size + chosen, mask=is_found, other=0) // FARTHEST).to(tl.int32)

    shorter = tl.arange(0, COUNTED)
    counts, totals = tl.zeros((KEPT, COUNTED), tl.int32), tl.zeros((COUNTED,), tl.int32)
    end = own
    while end > lowest:
        _, ids, lengths, lowest = _block(row, own, first, lowest, end, separator, vocab_size, COUNTED, BLOCK)
        packed = tl.zeros((BLOCK,), tl.int64)
        for n in tl.static_range(COUNTED):
            packed += (lengths > n).to(tl.int64) << (16 * n)
        for k in tl.static_range(COUNT):
            follower = tl.sum(tl.where(rank == k, chosen, 0), 0)
            each = ((tl.sum(tl.where(ids == follower, packed, 0), 0) >> (16 * shorter)) & 0xFFFF).to(tl.int32)
            counts += tl.where(rank[:, None] == k, each[None, :], 0)
        totals += ((tl.sum(packed, 0) >> (16 * shorter)) & 0xFFFF).to(tl.int32)
        end -= BLOCK

    slots, is_wanted = query.to(tl.int64) * COUNT + rank, rank < COUNT
    tl.store(followers + slots, chosen.to(tl.int64), mask=is_wanted)
    columns = evidence + slots * EVIDENCE
    tl.store(columns, longest, mask=is_wanted)
    tl.store(columns + 1, distances, mask=is_wanted)
    counted = columns[:, None] + 2 + shorter[None, :]
    tl.store(counted, tl.where(is_found[:, None], counts, 0), mask=is_wanted[:, None])
    tl.store(counted + COUNTED, tl.where(is_found[:, None], totals[None, :], 0), mask=is_wanted[:, None])
    leading = tl.sum(tl.where(rank == 0, longest, 0), 0)
    tl.store(columns + (EVIDENCE - 1), tl.where(is_found, leading, 0), mask=is_wanted)
