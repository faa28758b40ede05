"""`find_matches` for a stream, as a loop in ONNX that takes one token at a time.

The state has, for each distance, the length of the match that lies so far back. A new token extends the matches that
go on with it and ends all others. So it costs one pass over the ids within reach, and the rest is done only for the
places that hold the same token. The plain form would hold all such pairs of a call at once, with 16 ids for each.
"""

from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

from modeling_tattention.models.t_attention.matches import COUNTED_LENGTHS, FARTHEST, LONGEST

DOMAIN = "tattention"

# `recent` has the latest id first, `owns` are the places of the new tokens in it, and a `gap` is a distance minus one.
# `span` counts the earlier tokens of the document that are within reach. A `rank` orders a follower's matches by length
# and then by nearness, and a `key` orders the followers. Empty matches are appended, so that there are always enough.
LOOP = f"""
<ir_version: 10, opset_import: ["" : 23, "{DOMAIN}" : 1]>
unused () => () {{}}
<domain: "{DOMAIN}", opset_import: ["" : 23]>
Matches (recent, owns, first_lengths, first_span, reach, separator, vocab_size, count)
    => (last_lengths, last_span, all_followers, all_keys, all_ranks, all_counts, all_totals) {{
  zero = Constant <value_int = 0> ()
  one = Constant <value_int = 1> ()
  longest = Constant <value_int = {LONGEST}> ()
  farthest = Constant <value_int = {FARTHEST}> ()
  nearest = Constant <value_int = {FARTHEST - 1}> ()
  second_axis = Constant <value_ints = [1]> ()
  shorter = Constant <value = int64[{COUNTED_LENGTHS}, 1] {{{", ".join(map(str, range(COUNTED_LENGTHS)))}}}> ()
  all_gaps_end = Squeeze (reach)
  all_gaps = Range (zero, all_gaps_end, one)
  no_lengths = ConstantOfShape <value = uint8[1] {{0}}> (reach)
  no_tallies = ConstantOfShape <value = int64[1] {{0}}> (vocab_size)
  empty = ConstantOfShape <value = int64[1] {{0}}> (count)
  last_lengths, last_span, all_followers, all_keys, all_ranks, all_counts, all_totals = Scan <
    num_scan_inputs = 1,
    body = token_step (uint8[?] old_lengths, int64[1] old_span, int64[1] own)
        => (uint8[?] new_lengths, int64[1] new_span, int64[?] followers, int64[?] keys, int64[?] ranks,
            float[?, ?] counts, float[?, ?] totals) {{
      token = Gather (recent, own)
      is_separator = Equal (token, separator)
      span = Where (is_separator, zero, old_span)
      longer_span = Add (span, one)
      new_span = Min (longer_span, reach)
      start = Add (own, one)
      stop = Add (start, span)
      earlier = Slice (recent, start, stop)
      is_same = Equal (earlier, token)
      gap = Compress (all_gaps, is_same)

      old_bytes = GatherElements (old_lengths, gap)
      old_length = Cast <to = 7> (old_bytes)
      longer = Add (old_length, one)
      real_length = Min (longer, longest)
      new_bytes = Cast <to = 2> (real_length)
      new_lengths = ScatterElements (no_lengths, gap, new_bytes)

      next_place = Add (gap, own)
      next_id = GatherElements (recent, next_place)
      real_follower = Cast <to = 7> (next_id)
      real_nearness = Sub (nearest, gap)
      follower = Concat <axis = 0> (real_follower, empty)
      length = Concat <axis = 0> (real_length, empty)
      nearness = Concat <axis = 0> (real_nearness, empty)

      square = Mul (length, length)
      cube = Mul (square, length)
      weights = ScatterElements <reduction = "add"> (no_tallies, follower, cube)
      scaled_length = Mul (length, farthest)
      rank = Add (scaled_length, nearness)
      best_ranks = ScatterElements <reduction = "max"> (no_tallies, follower, rank)
      best_rank = GatherElements (best_ranks, follower)
      is_best = Equal (rank, best_rank)
      weight = GatherElements (weights, follower)
      scaled_weight = Mul (weight, farthest)
      any_key = Add (scaled_weight, nearness)
      once = Cast <to = 7> (is_best)
      key = Mul (any_key, once)
      keys, chosen = TopK (key, count)
      followers = GatherElements (follower, chosen)
      ranks = GatherElements (rank, chosen)

      column = Unsqueeze (followers, second_axis)
      is_own = Equal (column, follower)
      is_long = Greater (length, shorter)
      own_matches = Cast <to = 1> (is_own)
      long_matches = Cast <to = 1> (is_long)
      counts = Gemm <transB = 1> (own_matches, long_matches)
      totals = ReduceSum (long_matches, second_axis)
    }}
  > (first_lengths, first_span, owns)
}}
"""


def stream_matches(ids: Tensor, before: Any, after: dict[str, Tensor], config: Any) -> tuple[Tensor, Tensor]:
    """Returns what `find_matches` does for `ids` [1, time], and writes the next state into `after`."""
    reach, count, time = config.match_reach, min(config.num_followers, config.vocab_size), ids.shape[1]
    document = before.get("document", torch.zeros(reach, dtype=torch.int32))
    lengths = before.get("match_lengths", torch.zeros(reach, dtype=torch.uint8))
    span = before.get("document_length", torch.zeros(1, dtype=torch.long))
    recent = torch.cat((ids[0].int().flip(0), document))
    separator = torch.tensor([-1 if config.separator_token_id is None else config.separator_token_id]).int()
    sizes = torch.tensor([reach]), separator, torch.tensor([config.vocab_size]), torch.tensor([count])
    after["document"] = recent[:reach]
    after["match_lengths"], after["document_length"], followers, keys, ranks, counts, totals = (
        torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Matches",
            [recent, torch.arange(time - 1, -1, -1)[:, None], lengths, span, *sizes],
            dtypes=[torch.uint8, *[torch.long] * 4, *[torch.float32] * 2],
            shapes=[[reach], [1], *[[time, count]] * 3, [time, count, COUNTED_LENGTHS], [time, COUNTED_LENGTHS, 1]],
            version=1,
        )
    )
    return (followers * (keys > 0))[None], evidence_of(keys, ranks, counts, totals)[None]


def evidence_of(keys: Tensor, ranks: Tensor, counts: Tensor, totals: Tensor) -> Tensor:
    """Turns the loop's outputs into the followers' evidence, [time, count, EVIDENCE]."""
    length, count = ranks[..., None] // FARTHEST, keys.shape[1]
    columns = [length, (length + 1) * FARTHEST - ranks[..., None], counts]
    columns += [totals.mT.expand(-1, count, -1), length[:, :1].expand(-1, count, -1)]
    return torch.cat([column.float() for column in columns], dim=-1) * (keys[..., None] > 0)


def write_out_loop(model: ir.Model) -> None:
    """Replaces the traced placeholder, if there is one. Its tables of zeros stay out of the file, as they come last."""
    if model.graph.opset_imports.pop(DOMAIN, None):
        model.functions.update(ir.from_onnx_text(LOOP).functions)
        InlinePass()(model)
