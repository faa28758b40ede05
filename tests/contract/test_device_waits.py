"""Reading a tensor's value makes the host wait for a GPU, so no layer may do it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.contract.models import build, every_model, tokens

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket in READS
        return func(*args, **(kwargs or {}))


@every_model
def test_no_block_reads_a_value(settings):
    model, ids, reads, marks = build(settings), tokens(2, 7), Reads(), []
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda *_: marks.append(reads.count))
        block.register_forward_hook(lambda *_: marks.append(reads.count))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    with reads:
        model.generate(ids, attention_mask=mask, max_new_tokens=3)
        model.generate(ids[1:], max_new_tokens=3)
        loss = model(ids, mask, labels=ids).loss
        before_backward = reads.count
        loss.backward()
    assert marks[::2] == marks[1::2]
    assert reads.count == before_backward > 0
