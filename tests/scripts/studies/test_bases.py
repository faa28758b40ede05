import json
import math
import random
from collections import Counter

import bases
import pytest
import torch
import torch.nn.functional as F
from baselines import BASELINES, registered
from bases_costs import costs

from modeling_tattention import TAttentionConfig, TAttentionForCausalLM
from modeling_tattention.models.common.mixing import MixerContext
from modeling_tattention.models.common.operations import position_table
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.configuration import MIXERS
from tests.models.t_attention.reference import rotate_reference

NAMES = [mixer.name for mixer in BASELINES]
SHAPE = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}


@pytest.fixture(autouse=True)
def study_mixers():
    torch.manual_seed(0)
    with registered(*BASELINES, bases.NoBasis):
        yield


def roughened(module):
    """In float64, with weights large enough that every branch and score matters."""
    for weight in module.double().parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return module


def language_model(**fields):
    return TAttentionForCausalLM(TAttentionConfig(**SHAPE | fields))


def attended(query, keys, values):
    return (keys @ query).softmax(0) @ values


def native_sparse_token(mixer, query, keys, values, gates):
    local = gates[2] * attended(query, keys[-mixer.window :], values[-mixer.window :])
    size = mixer.block
    blocks = [list(range(start, start + size)) for start in range(0, len(keys) - size + 1, size)]
    if not blocks:
        return local
    key_summaries, value_summaries = (
        torch.stack([rows[block].mean(0) + pool.weight[0] @ rows[block] for block in blocks])
        for rows, pool in ((keys, mixer.key_pool), (values, mixer.value_pool))
    )
    ranking = (key_summaries @ query).argsort(descending=True)
    seen = [token for index in ranking[: mixer.num_selected] for token in blocks[index]]
    compressed, selected = attended(query, key_summaries, value_summaries), attended(query, keys[seen], values[seen])
    return gates[0] * compressed + gates[1] * selected + local


def reference(mixer, inputs):
    """One sequence [time, hidden], a head and a token at a time; retention in its recurrent form."""
    width, positions = mixer.head_width, torch.arange(len(inputs))
    query, key, value = (getattr(mixer, f"{role}_proj")(inputs).unflatten(-1, (-1, width)) for role in "qkv")
    query, key = (rotate_reference(heads, positions, mixer.config.rope_theta) for heads in (query, key))
    heads = []
    for head in range(query.shape[1]):
        tokens, state = [], 0
        for now in range(len(inputs)):
            own, keys, values = query[now, head] / math.sqrt(width), key[: now + 1, head], value[: now + 1, head]
            if mixer.name == "retention":
                state = (1 - 2 ** (-5 - head)) * state + torch.outer(keys[-1], values[-1])
                gate = F.silu(mixer.gate_proj(inputs[now])).view(-1, width)[head]
                tokens.append(gate * F.layer_norm(own @ state, (width,), eps=mixer.config.rms_norm_eps))
            elif mixer.name == "native_sparse":
                gates = mixer.gates(inputs[now]).sigmoid().view(3, -1)[:, head]
                tokens.append(native_sparse_token(mixer, own, keys, values, gates))
            else:
                seen = [now - back for back in range(now + 1) if sees(mixer, back)]
                tokens.append(attended(own, keys[seen], values[seen]))
        heads.append(torch.stack(tokens))
    return mixer.o_proj(torch.cat(heads, dim=-1))


def sees(mixer, back):
    if mixer.name == "strided":
        return back < mixer.stride or back % mixer.stride == 0
    return mixer.name != "local" or back < mixer.window


@pytest.mark.parametrize("length", [1, 8, 37])
@pytest.mark.parametrize("name", NAMES)
def test_baseline_and_its_gradients_match_the_reference(name, length):
    config = TAttentionConfig(**SHAPE, mixers=name)
    mixer = roughened(MIXERS[name](config, 0))
    inputs = torch.randn(2, length, 8, dtype=torch.float64, requires_grad=True)
    positions = torch.arange(length)[None]
    context = MixerContext(positions, rotations={4: position_table(positions, 4, config.rope_theta, torch.float64)})
    results, upstream = [], torch.randn_like(inputs)
    for output in (mixer(inputs, context)[0], torch.stack([reference(mixer, row) for row in inputs])):
        gradients = torch.autograd.grad(output, [inputs, *mixer.parameters()], upstream, materialize_grads=True)
        results.append([output, *gradients])
    torch.testing.assert_close(*results, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("name", [*NAMES, "no_basis"])
def test_no_token_sees_a_later_one(name, kernel):
    """By values, not gradients, which would miss a leak through the choice of blocks. Row t changes from token t on."""
    model, length = roughened(language_model(mixers=name, temporal_kernel=kernel)), 37
    is_changed = torch.arange(length) >= torch.arange(length + 1)[:, None]
    ids = (torch.randint(32, (length,)) + is_changed * torch.randint(1, 32, is_changed.shape)) % 32
    with torch.no_grad():
        logits = model(ids).logits
    assert torch.equal((logits - logits[-1]).abs().amax(-1) > 1e-12, is_changed)


@pytest.mark.parametrize("name", ["eager", "fused"])
def test_full_attention_is_the_package_s_dot_product(name):
    ours, stock, ids = roughened(language_model(mixers=name)), language_model(mixers="dot_product"), torch.arange(20)
    stock.double().load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(ids[None]).logits, stock(ids[None]).logits)


def test_every_basis_starts_as_the_control_without_one():
    logits = {}
    for name, row in bases.ROWS.items():
        if row.group == "basis" or name == bases.NO_BASIS:
            torch.manual_seed(1)
            model = language_model(temporal_kernel=1, **row.fields).double()  # or each would compile a kernel
            logits[name] = model(torch.arange(20)[None]).logits
    torch.testing.assert_close(logits, dict.fromkeys(logits, logits[bases.NO_BASIS]), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_cache": True}, "keeps no cache"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1]])}, "neither padding"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "nor packed"),
        ({"output_attentions": True}, "attention weights"),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_baseline_refuses_a_call_that_it_cannot_honour(name, arguments, message):
    with pytest.raises(ValueError, match=f"the {name} baseline .*{message}"):
        language_model(mixers=name)(torch.arange(4)[None], **arguments)


@pytest.mark.parametrize("field", [{"attention_dropout": 0.1}, {"num_key_value_heads": 1}])
def test_baseline_refuses_a_field_that_it_would_ignore(field):
    with pytest.raises(Exception, match="the local baseline supports neither"):
        language_model(mixers="local", **field)


def test_registration_ends_with_its_block():
    class Mine(BASELINES[0]):
        name = "mine"

    before = dict(MIXERS)
    with registered(Mine):
        assert type(language_model(mixers="mine").model.layers[0].mixer) is Mine
    assert before == MIXERS


def test_the_rows_cover_the_paper_s_table():
    groups = Counter(row.group for row in bases.ROWS.values())
    assert (groups["basis"], groups["baseline"]) == (18, 6)
    assert {row.fields["basis"] for row in bases.ROWS.values() if row.group == "basis"} == set(BASES)


def test_costs_match_a_count_by_formula():
    short, long = (
        {name: costs(TAttentionConfig(**SHAPE, mixers=name), length) for name in NAMES} for length in (32, 64)
    )
    growth = {name: long[name]["mixer_flops"] - short[name]["mixer_flops"] for name in NAMES}
    products = 2 * 2 * 2 * 8 * 32  # layers × (scores, mixing) × (multiply, add) × width × added keys
    softmax = 2 * 2 * 6 * 32  # layers × heads × (mask, and five operations) × added keys
    assert growth["eager"] == products + softmax + 2 * 2 * 32  # each layer also makes its mask, in two operations
    assert products + softmax <= growth["fused"] <= growth["eager"]
    assert growth["local"] == 0 < growth["strided"] < growth["native_sparse"] < products / 2
    assert short["fused"]["mixer_weights"] == 2 * 4 * 8 * 8
    outside = 2 * (2 * 3 * 8 * 24 + 8 * 32)  # the products of the MLPs and the head
    assert outside < short["fused"]["flops"] - short["fused"]["mixer_flops"] < 1.25 * outside


def test_the_command_tunes_on_validation_text_and_resumes(tmp_path, trials_run, monkeypatch, capsys):
    words = random.Random(0).choices(["the", "cat", "sat", "on", "a", "mat", ".\n"], k=1200)
    for index, split in enumerate(("train", "valid", "test")):
        (tmp_path / f"{split}.txt").write_text(" ".join(words[400 * index : 400 * (index + 1)]))
    options = "--layers 1 --width 8 --batch 2 --length 16 --vocab-size 300 --steps 3 --rates 1e-7 1e-2 --seeds 2"
    options += f" --rounds 2 --json {tmp_path / 'out.json'} --rows Haar"
    monkeypatch.setattr("sys.argv", ["bases.py", str(tmp_path), *options.split(), bases.FUSED])
    bases.main()
    printed = capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())["runs"]
    rows = {name: [(run["rate"], run["seed"]) for run in own] for name, own in bases.by_row(saved).items()}
    assert rows == {bases.FUSED: [(1e-2, 1), (1e-2, 2)], bases.DEFAULT: [(1e-2, 1)], "Haar": [(1e-2, 1)]}
    assert printed == bases.results_table(saved) + "\n"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert len(trials_run) == 4 + 4 + 1  # the searches, the rows and the timing
    bases.main()
    assert (len(trials_run), capsys.readouterr().out) == (9, printed)
