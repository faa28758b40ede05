"""The memory of a document: the tokens that came next wherever its last few tokens stood before.

An earlier place *matches* a token by the number of last tokens, up to 16, in which the two agree. The token after that
place is its *follower*. This is attention with equality for a score, so it needs no keys and no training. Each token
takes the few followers f_k with the greatest sum of length³ over their places. With E the token embeddings:

    u_k = relu(W · log(1 + evidence_k) + b)            how long, how near and how frequent its matches are
    input   h ← h + P [Σ_k (a · u_k + a₀) / k · E[f_k], u_1]
    output  h ← h + Σ_k (Q h + c) · [u_k, 1] E[f_k]    after the last norm; a tied head then favours the followers
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from ..common.operations import at_least_fp32, constant, has_kernel, is_bare, is_on_host
from ..common.pretrained import init_if_standalone
from ..common.temporal import CHANNEL_SCALE, scaled

# Checkpoints depend on all of these.
LONGEST, COUNTED_LENGTHS = 16, 4
# A follower's evidence: the length and distance of its longest and latest match; how many of its matches have at least
# 1, 2, 3 and 4 tokens; the same counts over all followers; and the length of the first follower's match.
EVIDENCE = 3 + 2 * COUNTED_LENGTHS
EVIDENCE_SCALES = (1.5, 0.4, *[1.0] * COUNTED_LENGTHS, *[0.5] * COUNTED_LENGTHS, 1.0)
EVIDENCE_SHIFTS = (-1.5, -2.4, *[0.0] * 2 * COUNTED_LENGTHS, -1.0)
STATE_WIDTH, STATE_SCALE, SUMMARY_SCALE, QUERY_SCALE = 32, 0.4, 0.05, 0.1

FARTHEST = 1 << 24  # no reach is as long, so that a distance and a weight fit into one number
# So many pairs of a query and a place take about 1 GB, on a CPU if all tokens are equal. A tally counts as several.
PAIRS_ON_HOST, PAIRS_ON_DEVICE, PAIRS_PER_TALLY = 1 << 22, 1 << 26, 3
LARGE_VOCABULARY = 4096


@has_kernel("matches")
def find_matches(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[Tensor, Tensor]:
    """Returns the followers [batch, time, count] of the last tokens, and their evidence [batch, time, count, EVIDENCE].

    Where there are fewer followers, all of the evidence is zero.

    tokens: [batch, earlier + time], int32 ids plus one. Zeros stand for no token, and only at the start of a row.
    firsts: [batch, time], for each of the last tokens, the first place of its document.
    reach: how far back a match may lie.
    separator: a token, also plus one, that starts a document; or 0.
    """
    find = _matches_of_block if torch.compiler.is_exporting() else _matches_in_blocks  # a program takes any sizes
    return find(tokens, firsts, reach, separator, vocab_size, count)


def _matches_in_blocks(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[Tensor, Tensor]:
    """Halves the rows, and then the steps, until they fit. So a compiler needs one graph for each doubling."""
    (batch, length), settings = firsts.shape, (reach, separator, vocab_size, count)
    if (unread := tokens.shape[1] - length - reach - LONGEST) > 0:
        tokens, firsts = tokens[:, unread:], firsts - unread
    pairs = batch * ((length + LONGEST) * tokens.shape[1] + length * PAIRS_PER_TALLY * vocab_size)
    if pairs <= (PAIRS_ON_HOST if is_on_host(tokens) else PAIRS_ON_DEVICE) or batch * length <= 1:
        return _matches_of_block(tokens, firsts, *settings)
    if batch > 1:
        axis, half = 0, batch // 2
        halves = (tokens[:half], firsts[:half]), (tokens[half:], firsts[half:])
    else:
        axis, half = 1, length // 2
        halves = (tokens[:, : half - length], firsts[:, :half]), (tokens, firsts[:, half:])
    followers, evidence = zip(*(_matches_in_blocks(*part, *settings) for part in halves), strict=True)
    return torch.cat(followers, dim=axis), torch.cat(evidence, dim=axis)


def _matches_of_block(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[Tensor, Tensor]:
    (batch, length), slots = firsts.shape, vocab_size + 1

    # 1. The pairs of a query and a place. A token's code is its own in each document, and no zero's code comes twice.
    codes = tokens.add(((tokens == 0) | (tokens == separator)).cumsum(1), alpha=slots)
    is_listed = tokens.is_cpu and (torch.compiler.is_compiling() or is_on_host(tokens))
    cells, lengths, distances = (_equal_pairs if is_listed else _all_pairs)(codes, firsts, reach, slots)

    # 2. Tallies for each query and follower: its weight, its best match, and its matches of each counted length.
    def tally(index: Tensor, values: Tensor, reduce: str, columns: int = 1) -> Tensor:
        zeros = values.new_zeros(batch, length, slots * columns)
        into = zeros.flatten() if is_listed else zeros
        into = (
            into.scatter_add_(-1, index, values) if reduce == "sum" else into.scatter_reduce_(-1, index, values, reduce)
        )
        return into.view_as(zeros)

    cubes = (lengths if reach * LONGEST**3 < 2**31 else lengths.long()) ** 3
    weights, best = (
        tally(cells, cubes, "sum"),
        tally(cells, (FARTHEST - distances).add(lengths, alpha=FARTHEST), "amax"),
    )
    by_length = lengths.clamp(max=COUNTED_LENGTHS).add(cells, alpha=COUNTED_LENGTHS + 1)
    counts = tally(by_length, constant((1,), lengths).expand_as(lengths), "sum", COUNTED_LENGTHS + 1)
    counts = counts.unflatten(2, (slots, -1))[..., 1:]

    # 3. The heaviest followers, and among equals the one whose best match is nearer.
    keys, followers = (best % FARTHEST).add(weights.long(), alpha=FARTHEST).topk(count)
    best, is_found = best.gather(2, followers)[..., None], keys >= FARTHEST
    own = counts.gather(2, followers[..., None].expand(-1, -1, -1, COUNTED_LENGTHS))
    counts = torch.stack((own, counts.sum(2, keepdim=True, dtype=own.dtype).expand_as(own)), dim=3)
    at_least, longest = counts.flip(-1).cumsum(-1, dtype=own.dtype).flip(-1).flatten(3), best // FARTHEST
    columns = longest, FARTHEST - best % FARTHEST, at_least, longest[:, :, :1].expand_as(longest)
    return (followers - 1) * is_found, torch.cat(columns, dim=-1) * is_found[..., None]


def _all_pairs(codes: Tensor, firsts: Tensor, reach: int, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each pair's follower, length and distance, [batch, time, distances]. No shape depends on the data."""
    size, device = codes.shape[1], codes.device
    earlier, span = size - firsts.shape[1], torch.sym_min(reach, size)

    def windows(row: Tensor) -> Tensor:
        """Returns [batch, LONGEST - 1 + time, span + 1]: for the last steps, the places within reach, and itself."""
        if not torch.compiler.is_compiling():
            return row.unfold(1, span + 1, 1)  # which would fix the sizes of a traced program
        return row[:, torch.arange(row.shape[1] - span, device=device)[:, None] + torch.arange(span + 1, device=device)]

    # At a fixed distance, a match reaches back to the last step that differed, or to the start of the document.
    padded = F.pad(codes, (span + LONGEST - 1, 0), value=-slots)[:, earlier:]
    seen, distances = windows(padded), torch.arange(span, 0, -1, dtype=torch.int32, device=device)
    ends = torch.arange(earlier + 2 - LONGEST, size + 1, dtype=torch.int32, device=device)[:, None]
    starts = ((seen[..., :-1] != seen[..., -1:]) * ends).cummax(1).values[:, LONGEST - 1 :]
    lengths = ends[LONGEST - 1 :] - torch.maximum(starts, firsts.int()[..., None] + distances)
    return windows(padded % slots)[:, LONGEST - 1 :, 1:], lengths.clamp(0, LONGEST), distances


def _equal_pairs(codes: Tensor, firsts: Tensor, reach: int, slots: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lists just the few pairs that end in the same token, as suits a CPU. Each query has its own `slots` of cells."""
    length, size = firsts.shape[1], codes.shape[1]
    row, query, place = (codes[:, size - length :, None] == codes[:, None]).nonzero().unbind(1)
    own, slot = query + (size - length), row * length + query
    lags, flat = torch.arange(LONGEST, device=codes.device), F.pad(codes, (LONGEST, 1), value=-slots).flatten()
    origin = row * (size + LONGEST + 1) + LONGEST
    differs = flat[(origin + place)[:, None] - lags] != flat[(origin + own)[:, None] - lags]
    lengths = torch.minimum(torch.where(differs, lags, LONGEST).amin(1), place + 1 - firsts.flatten()[slot])
    lengths = torch.where((place < own) & (own - place <= reach), lengths.clamp(min=0), 0)
    return slot * slots + flat[origin + place + 1] % slots, lengths.int(), (own - place).clamp(min=1).int()


def matches_in_batch(
    tokens: Tensor, is_real: Tensor | None, in_document: Tensor | None, length: int, config: Any
) -> tuple[Tensor, Tensor]:
    """Calls `find_matches` for a model's batch, whose `length` tokens are the last of `tokens`.

    The padding has been moved to the start of `tokens`, and `is_real` [batch, length] tells where it stood.
    `in_document` [batch, length] is how many earlier tokens belong to each token's document; None for all.
    """
    order = None if is_real is None else is_real.int().argsort(dim=1, stable=True)
    firsts = tokens.new_zeros(tokens.shape[0], length, dtype=torch.long)
    if in_document is not None:
        places = torch.arange(tokens.shape[1] - length, tokens.shape[1], device=tokens.device)
        firsts = (places - (in_document if order is None else in_document.gather(1, order))).clamp(min=0)
    separator = 0 if config.separator_token_id is None else config.separator_token_id + 1
    count = min(config.num_followers, config.vocab_size)
    is_large = config.vocab_size > LARGE_VOCABULARY and is_on_host(tokens)
    find = _find_among_present if is_large else find_matches
    followers, evidence = find(tokens, firsts, config.match_reach, separator, config.vocab_size, count)
    if order is None:
        return followers, evidence
    back = torch.arange(tokens.shape[0], device=tokens.device)[:, None], order.argsort(dim=1)
    return followers[back], evidence[back]


def _find_among_present(
    tokens: Tensor, firsts: Tensor, reach: int, separator: int, vocab_size: int, count: int
) -> tuple[Tensor, Tensor]:
    """Calls `find_matches` on a vocabulary of just the tokens that occur, since it keeps a tally for each."""
    is_present = (torch.arange(vocab_size + 1, device=tokens.device) <= count).index_fill(
        0, tokens.flatten().long(), True
    )
    present, numbers = is_present.nonzero()[:, 0], (is_present.cumsum(0) - 1).int()
    separator = int(numbers[separator]) if separator <= vocab_size and is_present[separator] else 0
    followers, evidence = find_matches(numbers[tokens], firsts, reach, separator, len(present) - 1, count)
    return present[followers + 1] - 1, evidence


class Followers(NamedTuple):
    ids: Tensor  # [batch, time, count]
    states: Tensor  # [batch, time, count, STATE_WIDTH + 1]: [u, 1], or zeros where there is no follower


class Matches(nn.Module):
    """The learned part of the memory. Its two methods are the input and the output of the equations above."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.evidence = EvidenceLayer()
        self.projection = nn.Linear(width + STATE_WIDTH, width, bias=False)
        self.gate = CopyGate(width)

    def read(self, embedding: nn.Module, ids: Tensor, evidence: Tensor, dtype: torch.dtype) -> tuple[Tensor, Followers]:
        states, weights = self.evidence(evidence)
        parts = weighted_embeddings(embedding, ids, weights), SUMMARY_SCALE * states.flatten(2)[..., :STATE_WIDTH]
        return self.projection(torch.cat(parts, dim=-1).to(dtype)), Followers(ids, states)

    def copy(self, embedding: nn.Module, followers: Followers, hidden_states: Tensor) -> Tensor:
        weights = self.gate(hidden_states, followers.states)
        return hidden_states + weighted_embeddings(embedding, followers.ids, weights).to(hidden_states)


class EvidenceLayer(nn.Module):
    """Turns each follower's evidence into its state, and its weight in the input. Both are in at least fp32."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(EVIDENCE, STATE_WIDTH))
        self.bias = nn.Parameter(torch.empty(STATE_WIDTH))
        self.readout = nn.Parameter(torch.empty(STATE_WIDTH + 1))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        init.normal_(self.weight, std=0.06)
        init.normal_(self.bias, std=0.06)
        init.copy_(self.readout, F.pad(0.02 * torch.randn(STATE_WIDTH, device=self.readout.device), (0, 1), value=0.06))

    def forward(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias, readout = (at_least_fp32(stored) for stored in (self.weight, self.bias, self.readout))
        logs = evidence.to(weight).log1p()
        features = torch.addcmul(constant(EVIDENCE_SHIFTS, logs), logs, constant(EVIDENCE_SCALES, logs))
        # The weights are used as they are stored, and their scale joins products that are needed anyway.
        scale, ranks = STATE_SCALE * CHANNEL_SCALE, range(1, evidence.shape[2] + 1)
        states = F.pad(F.linear(features, weight.T, bias).relu(), (0, 1), value=1 / scale)
        states = states * (constant((scale,), logs) * (evidence[..., :1] > 0))
        return states, (states @ readout) * constant(tuple(CHANNEL_SCALE / k for k in ranks), logs)


class CopyGate(nn.Module):
    """Gives each follower its weight in the output, from its state and the last hidden state. It starts at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(STATE_WIDTH + 1, width))
        self.bias = nn.Parameter(torch.empty(STATE_WIDTH + 1))
        init_if_standalone(self)

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        init.zeros_(self.bias)

    def forward(self, hidden_states: Tensor, states: Tensor) -> Tensor:
        query = scaled(self.bias).add(F.linear(hidden_states, self.weight), alpha=QUERY_SCALE)
        return (states * query[:, :, None]).sum(-1)


def weighted_embeddings(embedding: Any, ids: Tensor, weights: Tensor) -> Tensor:
    """Σ_k weights_k · embedding(ids_k), for ids and weights [batch, time, count]."""
    if is_bare(embedding, nn.Embedding) and embedding.padding_idx is None:
        return weighted_rows(embedding.weight, weights, ids)
    rows = embedding(ids.flatten(1)).unflatten(1, ids.shape[1:])  # hooks, such as NEFTune's, expect ids of two axes
    return (weights[..., None] * rows.to(weights.device)).sum(-2)


@has_kernel("rows")
def weighted_rows(table: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return (weights[..., None] * F.embedding(ids, table)).sum(-2)
