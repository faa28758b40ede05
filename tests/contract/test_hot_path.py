"""What keeps a model fast on any device: no waiting for the device in a loop, and no graph for each shape."""

import runpy
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.contract.models import MODELS, VARIANTS, build, every_model, gradients, shallow, tokens
from tests.support.jobs import ROOT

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


@pytest.fixture(scope="module")
def launches():
    """Counts on the meta device, where a shape that depends on the data fails."""
    script = runpy.run_path(str(ROOT / "scripts/benchmarks/launches.py"))
    return lambda model, **inputs: sum(script["count_step"](model, **inputs).values(), Counter()), script["models_of"]


@pytest.mark.parametrize("has_package", [True, False])
def test_the_plain_default_model_makes_at_most_half_as_many_calls_again_as_llama(has_package, launches, monkeypatch):
    if not has_package:
        monkeypatch.setattr("modeling_tattention.models.common.operations.fast_paths", None)
    count, models_of = launches
    ours, llama = map(count, models_of("quick"))
    assert ours.total() <= 1.5 * llama.total()
    assert not READ_BY_THE_HOST & set(ours)


@pytest.mark.parametrize("name", ["memory_hybrid", "additions_input_cache", "learned"])
def test_a_padded_and_packed_training_step_reads_no_value(name, launches):
    model, ids = build(shallow((MODELS | VARIANTS)[name])).to("meta"), torch.zeros(12, 128, dtype=torch.long).to("meta")
    packing = {} if name == "learned" else {"position_ids": ids}  # learned positions that are given are checked
    assert not READ_BY_THE_HOST & set(launches[0](model, attention_mask=ids, **packing))


def test_the_capture_of_a_cuda_graph_copies_no_constant_from_the_host(monkeypatch):
    model, ids = build(shallow(MODELS["memory"]), use_cache=False), tokens(2, 6)
    model(ids)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch, "tensor", copied := Mock(wraps=torch.tensor))
    model(ids)
    copied.assert_not_called()


@pytest.mark.parametrize("name", ["memory", "hybrid"])
@pytest.mark.parametrize("padding", [None, 0, 2])
def test_the_steps_that_a_device_takes_give_a_cpus_gradients(name, padding):
    model, ids = build(MODELS[name], dtype=torch.float64, use_cache=False).train(), tokens(2, 12) % 3 + 1
    inputs = {"labels": ids, "earlier_ids": torch.tensor([[-1, 1, 2], [2, -1, 1]])}
    if padding is not None:
        inputs["attention_mask"] = (torch.arange(12) >= torch.tensor([[0], [padding]])).long()
        inputs["labels"] = ids.masked_fill(inputs["attention_mask"] == 0, -100)
    expected = gradients(model, model(ids, **inputs).loss)
    with Waits() as waits:  # a dispatch mode is shown those steps
        actual = gradients(model, model(ids, **inputs).loss)
    torch.testing.assert_close(actual, expected)
    assert waits.count == 0
