"""What keeps a model fast on any device: no waiting for the device in a loop, and no graph for each shape."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.contract.models import MODELS, build, every_model, shallow, tokens

READ_BY_THE_HOST = {"_local_scalar_dense", "is_nonzero", "item", "equal", "nonzero", "masked_select", "_unique2"}


class Waits(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in READ_BY_THE_HOST
        return func(*args, **(kwargs or {}))


@every_model
@pytest.mark.parametrize("padding", [0, 2])
def test_waits_for_the_device_do_not_grow_with_depth_or_length(settings, padding):
    def waits(depth, length):
        model, ids = build(settings, num_hidden_layers=depth), tokens(2, length)
        mask = torch.ones(2, length + 1, dtype=torch.long)
        mask[1, :padding] = 0
        with Waits() as training:
            model.train()(ids, mask[:, :-1], labels=ids, use_cache=False).loss.backward()
        with torch.no_grad():
            cache = model.eval()(ids, mask[:, :-1]).cache
            with Waits() as decoding:
                model(ids[:, :1], mask, cache=cache)
        return training.count, decoding.count

    depth = shallow(settings)["num_hidden_layers"]
    assert waits(depth, 6) == waits(2 * depth, 40)
    assert 0 < max(waits(depth, 6)) <= 4


@pytest.mark.parametrize("name", ["t_attention", "dot_product", "wiener", "time_update"])  # the scans have their own
def test_new_batch_sizes_and_lengths_need_no_new_graph(name):
    torch.compiler.reset()
    model, graphs = build(shallow(MODELS[name]), use_cache=False).train(), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for shape in (2, 5), (3, 9), (4, 17), (2, 40), (7, 6):
        ids = tokens(*shape)
        torch.testing.assert_close(compiled(ids, labels=ids).loss, model(ids, labels=ids).loss)
    assert len(graphs) == 2  # the first shape, and then one for all
