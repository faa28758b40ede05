"""An exported folder against the checkpoint that it was made from. Tracing takes seconds, so most forms are slow."""

import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx_ir
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from onnxruntime import InferenceSession
from transformers import AutoFeatureExtractor, LlamaConfig

from modeling_tattention import TAttentionForSequenceClassification, TAttentionForTokenClassification
from modeling_tattention.models.mixers.t_attention import BASES
from modeling_tattention.models.t_attention.matches import find_matches
from modeling_tattention.tasks.export import int8, int8_cost, matches, stream_cache
from modeling_tattention.tasks.export.export import _put_in_place
from tattention_runtime import ExportedModel
from tattention_runtime.exported import graph, series
from tattention_runtime.exported.decoding import beam_search
from tattention_runtime.file_list import add_to_list
from tests.support.command import assert_refused, contents, run
from tests.support.exports import EXPORTS, GROUPED, export, language_model, reservoir, tokenizer, translation_model

MEMORY = {"sliding_window": 7, "match_reach": 30, "separator_token_id": 0}
ADDITIONS = {"ngram_length": 3, "gate_and_path": True}


def cases(quick, **slow):
    forms = [pytest.param(fields, id=name, marks=pytest.mark.slow) for name, fields in slow.items()]
    return pytest.mark.parametrize(
        "fields", [pytest.param(quick, id="default"), *forms] if quick is not None else forms
    )


def both(command, source, exported, *arguments, stdin=""):
    outputs = []
    for folder in (source, exported):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
            outcome = run(command, folder, *arguments)
        assert outcome.status == 0, outcome.err
        outputs.append(outcome.out)
    assert len(outputs[0]) > 2  # more than the ends of the lines
    return outputs


def assert_same_scores(outputs, tolerance=1e-5):
    expected, actual = (pd.json_normalize([json.loads(line) for line in text.splitlines()]) for text in outputs)
    pd.testing.assert_frame_equal(actual, expected, rtol=tolerance, atol=tolerance)


@cases(
    {"mixers": ["t_attention", "selective_ssm"], "num_hidden_layers": 2} | ADDITIONS | MEMORY,
    without_memory=ADDITIONS,
    matches_alone={"match_reach": 100, "num_followers": 1, "update": "time"},
    sliding_hybrid={"mixers": ["ssm", "wiener", "dot_product"], "num_hidden_layers": 3, "num_key_value_heads": 1}
    | MEMORY,
    sliding_narrow_heads={"num_attention_heads": 4, "t_attention_cache": "input", "sliding_window": 2},
    sliding_plain_wiener={"mixers": "wiener", "wiener_metric": "plain", "sliding_window": 5},
    sliding_no_attention={"t_attention_attends": False, "sliding_window": 5},
    sliding_learned={"position_embedding": "learned", "max_position_embeddings": 70, "sliding_window": 48},
    hybrid={"mixers": ["ssm", "wiener", "dot_product"], "num_hidden_layers": 3, "num_key_value_heads": 1},
    kernels={"mixers": ["dot_product", "wiener"], "num_hidden_layers": 2, "temporal_kernel": 2, "gate_and_path": True},
    narrow_heads={"mixers": ["t_attention", "dot_product"], "num_hidden_layers": 2, "num_attention_heads": 4},
    paper={"temporal_kernel": 1, "position_embedding": "sinusoidal", "t_attention_cache": "input"},
    upsampled={"projection_size": 48, "tie_word_embeddings": False},
    downsampled={"projection_size": 12},
    no_attention={"t_attention_attends": False, "position_embedding": "learned", "max_position_embeddings": 70},
    time_update={"update": "time"},
    few_harmonics={"update": "time", "num_harmonics": 2, "num_phases": 2},
    plain_wiener={"mixers": "wiener", "wiener_metric": "plain", "wiener_penalty": "cosine", "wiener_filter_scale": 2},
    learned_wiener={"mixers": "wiener", "wiener_penalty": "learned"},
    **{name: {"basis": name} for name in BASES if name != "polynomial"},
)
def test_a_language_model(fields, corpus, tmp_path, monkeypatch):
    source, output = tmp_path / "model", tmp_path / "exported"
    model = language_model(source, ngram_rows=64, **fields)
    assert export(source, output)["logit_error"] < 1e-4
    assert str(tmp_path).encode() not in (data := (output / "model.onnx").read_bytes())
    assert b"modeling_tattention" not in data

    monkeypatch.setattr(graph, "LONGEST_PIECE", 23)
    ids = torch.randint(model.config.vocab_size, (1, 70))
    ids[0, 20:60], ids[0, 55] = torch.randint(1, 4, (40,)), 0  # matches, and a separator
    assert_allclose(ExportedModel(output).logits(ids[0].numpy()), model.double()(ids).logits[0], atol=1e-4)
    greedy = "--temperature", 0, "--max-new-tokens", 40  # past the end of the context
    expected, actual = both("generate", source, output, "--prompt", "a café <|endoftext|>", *greedy)
    assert actual == expected
    options = "--prompt", "the ca", "--repetition-penalty", 1.5, "--stop", "e"
    expected, actual = both("generate", source, output, *options, *greedy)
    assert actual == expected
    expected, actual = both("chat", source, output, *greedy[:3], 6, stdin="a cat<|endoftext|>assistant\nthe mat\n")
    assert actual == expected
    (text := tmp_path / "text.txt").write_text(corpus.read_text(encoding="utf-8")[:300], encoding="utf-8")
    (chats := tmp_path / "chats.jsonl").write_text('{"prompt": "a cat?", "completion": "on the mat"}\n')
    for data in (text, chats):
        assert_same_scores(both("evaluate", source, output, "--data", data, "--json"))


@pytest.mark.parametrize(("symbols", "reach", "separator"), [(2, 200, None), (4, 25, 3), (40, 1, 0), (1, 30, None)])
def test_the_loop_finds_the_models_matches(symbols, reach, separator):
    ids, count, size = np.random.default_rng(0).integers(symbols, size=150, dtype=np.int32), 4, 40
    ids[100:130] = ids[77:107]
    given = {"recent": np.pad(ids[::-1], (0, reach)), "owns": np.arange(len(ids))[::-1, None].copy()}
    given |= {"lengths": np.zeros(reach, np.uint8), "span": np.array([0]), "reach": np.array([reach])}
    given |= {"separator": np.int32([-1 if separator is None else separator])}
    given |= {"size": np.array([size]), "count": np.array([count])}
    inputs = [onnx_ir.val(name, onnx_ir.tensor(x).dtype, x.shape) for name, x in given.items()]
    loop = onnx_ir.node("Matches", inputs, domain=matches.DOMAIN, num_outputs=7)
    body = onnx_ir.Graph(inputs, loop.outputs, nodes=[loop], opset_imports={"": 23, matches.DOMAIN: 1}, name="test")
    matches.write_out_loop(model := onnx_ir.Model(body, ir_version=10))
    *_, followers, keys, ranks, counts, totals = InferenceSession(onnx_ir.to_proto(model).SerializeToString()).run(
        None, given
    )
    tokens = torch.from_numpy(ids)[None] + 1
    firsts, mark = torch.zeros(tokens.shape, dtype=torch.long), int(given["separator"][0]) + 1
    expected = find_matches(tokens, firsts, reach, mark, size, count)
    assert expected[1].any()
    assert (followers * (keys > 0)).tolist() == expected[0][0].tolist()
    assert (
        matches.evidence_of(*map(torch.from_numpy, (keys, ranks, counts, totals))).tolist() == expected[1][0].tolist()
    )


@pytest.fixture(scope="module")
def in_int8(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    return folder, export(trained[0], folder, "--int8")


def test_the_state_of_the_default_model_stops_growing(in_int8):
    model = ExportedModel(in_int8[0])
    step, sizes = model._graphs["model"], []
    state = step.first_state()
    for position in range(0, 60, 10):
        inputs = {"input_ids": np.arange(10)[None], "position": np.array(position), "num_logits": np.array(1)}
        _, state = step.run(state, **inputs)
        sizes.append(sum(x.nbytes for x in state.values()))
    assert model.description["any_length"]
    default, mild, none = (model.generate("a", temperature=2, seed=1, repetition_penalty=x) for x in (None, 1.1, 1))
    assert default == mild != none
    assert sizes[0] < sizes[1] == sizes[-1]


def test_an_export_scores_each_document_and_reads_a_long_prompt(trained, in_int8, corpus, tmp_path):
    text, scores = corpus.read_text(encoding="utf-8"), []
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps(text[:size]) for size in (30, 900, 100)))
    for folder in (trained[0], in_int8[0]):
        assert run("evaluate", folder, "--data", data, "--per-document", tmp_path / "scores.jsonl").status == 0
        scores.append((tmp_path / "scores.jsonl").read_text(encoding="utf-8"))
    assert_same_scores(scores, tolerance=0.02)
    model, prompt = ExportedModel(in_int8[0]), text[: text.index("\n", 900)] + "\na caf"
    assert model.generate(prompt, temperature=0, stop=["\n"]) == "é sells 茶 by the cup."
    assert model.generate(prompt * 2, temperature=3, seed=0) == ExportedModel(in_int8[0]).generate(
        prompt * 2, temperature=3, seed=0
    )


def test_int8_holds_every_matrix_costs_under_one_percent_and_is_causal(trained, corpus, in_int8):
    folder, result = in_int8
    stored = [value.const_value.numpy() for value in onnx_ir.load(folder / "model.onnx").graph.initializers.values()]
    exact = [x.shape for x in stored if x.ndim > 1 and min(len(x), x[0].size) >= 32 and x.dtype != np.uint8]
    assert exact == [(32, 33)]  # the gate of the followers, which is too small to gain
    assert sum(x.shape == (262, 1, 32) for x in stored) == 1  # the embedding, which is also the head
    assert 0 < result["int8_loss_increase"] < 0.01
    expected, actual = (json.loads(text) for text in both("evaluate", trained[0], folder, "--data", corpus, "--json"))
    assert actual["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=0.01)
    model, ids = ExportedModel(folder), list(range(40, 56))
    assert_allclose(model.logits(ids[:5] + [0] * 11)[:5], model.logits(ids)[:5], atol=1e-6)


def test_an_outlier_spoils_only_its_own_block():
    rows = np.random.default_rng(0).normal(size=(3, 40)).astype(np.float32)
    rows[0, 0], rows[2] = 1e4, 0
    blocks, scales = int8._rounded(rows, 16)
    restored = ((blocks - 128.0) * scales[..., None]).reshape(3, -1)
    assert_allclose(restored[:, 16:40], rows[:, 16:], atol=abs(rows[:, 16:]).max() / 254)
    assert not restored[:, 40:].any()


def test_int8_is_judged_by_loss_and_causality(monkeypatch):
    monkeypatch.setattr(int8_cost, "REAL_TOKENS", 100)
    exact, rounded = (ExportedModel(EXPORTS / "v1-language") for _ in range(2))
    assert abs(int8_cost.loss_increase(exact, rounded)) < 1e-6
    rounded.logits = lambda ids: exact.logits(ids) + np.arange(264) % 2  # which costs about log cosh 0.5 nats
    assert int8_cost.loss_increase(exact, rounded) == pytest.approx(np.log(np.cosh(0.5)) / np.log(264), rel=0.5)
    rounded.logits = lambda ids: exact.logits(ids) + exact.logits(ids).mean(0) / 100
    with pytest.raises(ValueError, match="later tokens would move earlier logits"):
        int8_cost.loss_increase(exact, rounded)


@pytest.mark.slow
def test_int8_that_costs_too_much_is_refused(trained, tmp_path, monkeypatch):
    rounded = int8._rounded
    monkeypatch.setattr(int8, "_rounded", lambda *given: ((parts := rounded(*given))[0] & 0xC0, parts[1]))
    outcome = run("export", trained[0], "--output", tmp_path / "exported", "--int8")
    assert (outcome.status, list(tmp_path.iterdir())) == (1, [])
    assert "would raise this model's loss" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "translation", "single_label_classification", "regression"])
def test_int8_of_other_models_with_widths_that_end_within_a_block(kind, tmp_path):
    source, sizes = tmp_path / "model", {"hidden_size": 24, "intermediate_size": 40}
    if kind == "translation":
        translation_model(source, **sizes)
    elif kind == "hybrid":
        mixers = ["ssm", "selective_ssm", "wiener", "dot_product"]
        language_model(source, mixers=mixers, num_hidden_layers=4, ngram_length=3, ngram_rows=64, **sizes | MEMORY)
    else:
        language_model(source, TAttentionForSequenceClassification, problem_type=kind, pad_token_id=0, **sizes)
    assert 0 < export(source, tmp_path / "exported", "--int8")["int8_loss_increase"] < 0.01


@cases(
    {"tie_word_embeddings": False, "prefix": "to: "},
    control={"similarity": "dot_product", "decoder_layers": 2},
    as_published={
        "wiener_metric": "plain",
        "wiener_penalty": "gaussian",
        "wiener_filter_scale": 2,
        "objective": "wiener",
    },
)
def test_a_translation_model(fields, tmp_path):
    source, output = tmp_path / "model", tmp_path / "exported"
    model = translation_model(source, **fields)
    assert export(source, output)["logit_error"] < 1e-4
    expected, actual = both("translate", source, output, "--num-beams", 2, stdin="a cat. The mat\n\n茶\n")
    assert actual == expected
    assert ExportedModel(output).description["prefix"] == fields.get("prefix", "")
    (pairs := tmp_path / "pairs.tsv").write_text("source\ttarget\na cat\tthe mat\n")
    assert_same_scores(both("evaluate", source, output, "--data", pairs, "--json"))

    graphs, lengths = ExportedModel(output)._graphs.values(), set()
    for beams, penalty, early in [(1, 1, False), (3, 1, False), (4, 0.5, True), (2, 2, "never"), (3, 0, False)] * 2:
        ids, stops = torch.randint(model.config.vocab_size, (1, beams)), torch.randperm(250)[:25].tolist()
        options = {"length_penalty": float(penalty), "early_stopping": early}
        given = {"attention_mask": torch.ones_like(ids), "eos_token_id": stops, "max_new_tokens": 9}
        start, *expected = model.generate(ids, num_beams=beams, **given, **options)[0].tolist()
        assert (
            beam_search(*graphs, ids[0].tolist(), 9, beams, options | {"stop_ids": stops, "start_id": start})
            == expected
        )
        lengths.add(len(expected))
    assert len(lengths) > 1


@cases(
    GROUPED,
    poster={"working_memory": "block", "pooling": "last", "num_units": 4},
    ungrouped={
        "num_scales": 2,
        "pooling": "stats",
        "num_memory_only_units": 1,
        "num_memories": 2,
        "squash_features": True,
    },
    no_memory={"context_length": 1, "num_units": 2, "id2label": {0: "value"}},
    far_from_zero={"num_units": 2, "id2label": {0: "value"}, "problem_type": "regression", "target_mean": [1e7 + 0.3]},
)
def test_a_reservoir(fields, tmp_path, monkeypatch):
    source, output = tmp_path / "model", tmp_path / "exported"
    model, random = reservoir(source, **fields), np.random.default_rng(0)
    assert export(source, output)["logit_error"] < 1e-4
    monkeypatch.setattr(series, "CHUNK_STEPS", 31)
    monkeypatch.setattr(series, "BATCH", 3)
    inputs = [random.normal([1e9, -2], size=(length, 2)) for length in (5, 1, 100, 31, 62)]
    inputs[2][:3, 0] = inputs[2][28:40, 1] = inputs[4][-4:] = np.nan
    expected = model.double()(**AutoFeatureExtractor.from_pretrained(source)(inputs, return_tensors="pt")).logits
    results = ExportedModel(output).classify([pd.DataFrame(one[:, ::-1], columns=["y", "x"]) for one in inputs])
    actual = [result.get("values") or list(result["probabilities"].values()) for result in results]
    assert_allclose(actual, expected if model.num_labels == 1 else expected.softmax(-1), rtol=0, atol=1e-5)

    rows = "x,y\n" + "".join(f"{x},{y}\n" for x, y in inputs[3])
    assert_same_scores(both("classify", source, output, "-", "--window", 10, "--stride", 7, "--json", stdin=rows))
    labels = [0.5, 2] if model.num_labels == 1 else ["a", "c"]
    np.savez(tmp_path / "data.npz", x=np.stack([inputs[3], inputs[4][:31]]), y=labels)
    assert_same_scores(both("evaluate", source, output, "--data", tmp_path / "data.npz", "--json"))


@pytest.mark.parametrize("family", ["t_attention", pytest.param("reservoir", marks=pytest.mark.slow)])
def test_a_text_classifier(family, tmp_path):
    source, output, data = tmp_path / "model", tmp_path / "exported", tmp_path / "texts.csv"
    if family == "reservoir":
        reservoir(source, vocab_size=len(tokenizer()), input_size=4, num_units=2)
    else:
        fields = {"id2label": dict(enumerate("abc")), "pad_token_id": 0, "match_reach": 300}
        language_model(source, TAttentionForSequenceClassification, **fields)
    (shutil.copytree(EXPORTS / "v1-reservoir", output) / "confusion_matrix.png").touch()
    add_to_list(output, ["confusion_matrix.png"])
    (output / ".saving-killed").mkdir()
    assert export(source, output, "--overwrite")["logit_error"] < 1e-4
    assert {path.name for path in output.iterdir()} == {"export.json", "model.onnx", "tokenizer.json", "expected.json"}
    data.write_text(f"text,label\nthe cat sat,a\na mat <|endoftext|>,b\n{'too long, ' * 120!r},c\n".replace("'", '"'))
    assert_same_scores(both("classify", source, output, data, "--json"))
    assert_same_scores(both("evaluate", source, output, "--data", data, "--json"))


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    def refused(cause, *flags):
        assert_refused(run("export", source, "--output", tmp_path / "new" / "exported", *flags), cause)
        assert not (tmp_path / "new").exists()
        shutil.rmtree(source)

    source = tmp_path / "model"
    LlamaConfig().save_pretrained(source)
    refused("'llama'")
    language_model(source, TAttentionForTokenClassification)
    refused("token classification")
    language_model(source, is_causal=False)
    refused("is_causal")
    reservoir(source, output_per_step=True)
    refused("output_per_step")
    reservoir(source)
    refused("--int8", "--int8")
    language_model(source)
    (source / "generation_config.json").write_text('{"repetition_penalty": 1.2}')
    refused("repetition_penalty")
    shutil.copytree(EXPORTS / "v1-language", source)
    refused("an exported model")


@pytest.mark.slow
def test_a_graph_that_is_wrong_replaces_nothing(tmp_path, monkeypatch):
    source, output = tmp_path / "model", shutil.copytree(EXPORTS / "v1-translation", tmp_path / "exported")
    language_model(source)
    before, slide = contents(output), stream_cache.StreamCache.slide
    with monkeypatch.context() as patch:
        patch.setattr(stream_cache.StreamCache, "slide", lambda *arguments: 0 * slide(*arguments))
        outcome = run("export", source, "--output", output, "--overwrite")
    assert outcome.status == 1
    assert "logits are off by" in outcome.err
    assert contents(output) == before
    export(source, output, "--overwrite")
    assert {path.name for path in output.iterdir()} == {"export.json", "model.onnx", "tokenizer.json", "expected.json"}


@pytest.mark.parametrize("failing_move", range(7))
def test_an_overwrite_that_fails_at_any_file_leaves_the_old_export(failing_move, tmp_path, monkeypatch):
    output = shutil.copytree(EXPORTS / "v1-translation", tmp_path / "exported")
    draft = shutil.copytree(EXPORTS / "v1-language", tmp_path / "draft", ignore=shutil.ignore_patterns("expected.*"))
    before, moves, replace = contents(output), itertools.count(), Path.replace

    def move(source, target):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises(KeyboardInterrupt):
        _put_in_place(draft, output, {"export.json", "tokenizer.json", "encoder.onnx", "decoder.onnx"}, tmp_path)
    assert contents(output) == before


def test_no_file_is_replaced_unasked(tmp_path):
    source, output = tmp_path / "model", shutil.copytree(EXPORTS / "v1-language", tmp_path / "exported")
    language_model(source)
    before = contents(tmp_path)
    assert_refused(run("export", source, "--output", output), "--overwrite")
    assert_refused(run("export", source, "--output", source, "--overwrite"), "no part of an export")
    assert contents(tmp_path) == before
