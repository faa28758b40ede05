import io
import json
import logging
import math
import shutil
import warnings
from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from modeling_tattention import TAttentionForCausalLM
from modeling_tattention.tasks.lm.generate import PIECE, load_writer
from tattention_runtime.data.text.corpus import read_corpus
from tattention_runtime.generation.continuation import Continuation
from tests.support.command import assert_refused, contents, run
from tests.support.llamas import edited, new_tokenizer

GREEDY = "--temperature", 0
HOT = "--temperature", 2, "--max-new-tokens", 60
LINES = "the cat sat on the mat.", "a café sells 茶 by the cup."


@pytest.fixture
def folder(trained):
    return trained[0]


@pytest.mark.parametrize("context", [None, 5])
def test_perplexity_and_bits_per_byte_by_hand(folder, tmp_path, context):
    text = "a café sat on the 茶.\nthe cat sells <|endoftext|> by the cup."
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text, split_special_tokens=True)])
    nats, start, first = 0.0, 0, 1
    while first < len(ids):  # windows of 5 share 3 tokens
        window = ids[start : start + (context or len(ids))]
        nats += (
            F.cross_entropy(model(window[None]).logits[0, :-1], window[1:], reduction="none")[first - start - 1 :]
            .sum()
            .item()
        )
        start, first = start + len(window) - 3, start + len(window)

    options = ["--context-length", context] if context else []
    metrics = json.loads(run("evaluate", folder, "--data", tmp_path / "text.txt", "--json", *options).out)
    assert metrics["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
    assert metrics["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(text.encode()), rel=1e-4)


@pytest.fixture(scope="module")
def forms(trained, tmp_path_factory):
    """The model as it is, with a setting that only `generate` has, and without its sliding window."""
    root = tmp_path_factory.mktemp("forms")
    return {
        "plain": trained[0],
        "with settings": edited(trained[0], root / "settings", "generation_config.json", suppress_tokens=[1]),
        "limited": edited(trained[0], root / "limited", sliding_window=None, max_position_embeddings=16),
    }


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each call of the model found in its cache, and how many it was given."""
    forward, seen = TAttentionForCausalLM.forward, []

    @wraps(forward)
    def watched(self, input_ids=None, **inputs):
        seen.append((0 if inputs.get("cache") is None else inputs["cache"].get_seq_length(), input_ids.shape[1]))
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(TAttentionForCausalLM, "forward", watched)
    return seen


@pytest.mark.parametrize("form", ["plain", "with settings", "limited"])
def test_generation_streams_whole_characters_far_beyond_the_context(forms, form, calls):
    pieces, prompt = [], "a café"
    answer = load_writer(str(forms[form]), "cpu", False, 120, temperature=0, top_k=0, top_p=1.0, seed=0, heal=False)
    answer(prompt, lambda piece: pieces.append((piece, len(calls))))
    lines = "".join([prompt, *(piece for piece, _ in pieces)]).splitlines()
    assert lines[0] == LINES[1]
    assert set(lines[:-1]) <= set(LINES)
    start = len(AutoTokenizer.from_pretrained(forms[form]).encode(prompt))
    assert max(map(sum, calls)) == (16 if form == "limited" else start + 119)
    assert pieces[5][1] < 10, "text must be written while the model is still generating"


@pytest.mark.parametrize("form", ["plain", "with settings", "limited"])
def test_healing_stops_and_the_penalty(forms, form):
    def text(prompt, *options):
        return run("generate", forms[form], "--prompt", prompt, *GREEDY, "--max-new-tokens", 60, *options).out

    for cut in (5, 7, 9):
        assert text(LINES[1][:cut], "--stop", "xyz", "--stop", r"\n") == LINES[1] + "\n"
    assert text("a café", "--stop", "by the", "--stop", "cup") == "a café sells 茶 \n"
    assert text("a café", "--stop", "sa!", "--max-new-tokens", 2) == text("a café", "--max-new-tokens", 2)
    penalised = text("a café", "--repetition-penalty", 50)
    assert text("a café") == text("a café", "--repetition-penalty", 1) != penalised
    if form == "with settings":
        form = "plain"
        assert text("a café", "--repetition-penalty", 50) == penalised


def test_a_stray_byte_after_a_character_of_byte_tokens_is_replaced():
    tokenizer = new_tokenizer(starts_with_bos=False)
    text, stray = (
        Continuation(tokenizer, [], tokenizer.encode("a"), 99, 99, ()),
        tokenizer.convert_tokens_to_ids("<0xFF>"),
    )
    assert "".join(map(text.add, [*tokenizer.encode("é"), stray, *tokenizer.encode(". é!")])) == "é\ufffd. é!"


def test_a_sample_of_a_model_with_matches_is_penalised_by_default(folder):
    choices = [], ["--repetition-penalty", 1.1], ["--repetition-penalty", 1]
    default, mild, none = (run("generate", folder, *HOT, "--seed", 1, *flags).out for flags in choices)
    assert default == mild != none


def test_a_seed_repeats_a_sample(folder):
    first, again, other = (run("generate", folder, *HOT, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_a_prompt_longer_than_the_context_is_printed_whole_with_a_warning(forms):
    prompt = "the cat sat on the mat.\n" * 5 + "the cat"
    outcome = run("generate", forms["limited"], "--prompt", prompt, *GREEDY, "--max-new-tokens", 8)
    assert outcome.out.startswith(prompt + " sat")
    assert "sees only the last 16" in outcome.err


@pytest.mark.parametrize("form", ["plain", "with settings"])
def test_a_model_of_any_length_reads_all_of_a_prompt_in_pieces(forms, form, calls):
    prompt = "the cat sat on the mat.\n" * 200 + "the cat"
    outcome = run("generate", forms[form], "--prompt", prompt, *GREEDY, "--stop", ".")
    assert outcome == (0, prompt + " sat on the mat\n", "")
    length = len(AutoTokenizer.from_pretrained(forms[form]).encode(outcome.out[:-1]))
    assert sum(calls[-1]) == length + (form == "with settings")  # `generate` streams a token after it has asked to stop
    assert max(count for _, count in calls) == PIECE


def test_stock_tools_take_a_long_prompt_without_a_warning(folder, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    prompt, writer = "the cat sat on the mat.\n" * 200 + "the cat", pipeline("text-generation", str(folder))
    with warnings.catch_warnings(action="error"):
        ids = writer.tokenizer(prompt, return_tensors="pt")
        assert writer.tokenizer.decode(writer.model.generate(**ids, max_new_tokens=9)[0]).startswith(prompt + " sat")
        assert writer(prompt, do_sample=False, max_new_tokens=9)[0]["generated_text"].startswith(prompt + " sat")
    assert [message for message in caplog.messages if "maximum" in message or "exceed" in message] == []


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("prompts.txt", "\ufeffa café \r\n\r\nthe cat s", []),
        ("-", "a café \nthe cat s\n", []),
        ("prompts.jsonl", '{"text": "x", "prompt": "a café "}\n{"text": "y", "prompt": "the cat s"}', []),
        ("prompts.csv", "id;Prompt\n1;a café \n;\n2;the cat s\n", []),
        ("prompts.csv", "start,end\na café ,x\nthe cat s,y\n", ["--column", "start"]),
    ],
)
def test_a_file_of_prompts(folder, tmp_path, monkeypatch, name, content, options):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    (tmp_path / name).write_bytes(content.encode())
    outcome = run("generate", folder, "--prompts", name, *GREEDY, "--stop", "\n", *options)
    assert list(map(json.loads, outcome.out.splitlines())) == [
        {"prompt": "a café ", "completion": "sells 茶 by the cup."},
        {"prompt": "the cat s", "completion": "at on the mat."},
    ]


@pytest.mark.parametrize("form", ["plain", "limited"])
def test_each_document_has_the_scores_that_it_has_alone(forms, form, tmp_path):
    texts = ["the cat", f"{LINES[1]}\n" * 3, "zq\u2028<|endoftext|> ", LINES[0] * 2]
    data, scores = tmp_path / "data.jsonl", tmp_path / "new" / "scores.jsonl"

    def evaluate(texts, *options):
        data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
        return json.loads(run("evaluate", forms[form], "--data", data, "--json", *options).out)

    evaluate(texts[:1], "--per-document", scores)
    assert evaluate(texts, "--per-document", scores) == evaluate(texts)
    records = list(map(json.loads, scores.read_text(encoding="utf-8").splitlines()))
    for number, (text, record) in enumerate(zip(texts, records, strict=True), 1):
        alone = {name: pytest.approx(x, rel=1e-4) for name, x in evaluate([text]).items() if name != "perplexity"}
        assert record == {"document": number, "text": text} | alone
    assert list(read_corpus(str(scores)).documents()) == texts


def test_the_scores_replace_neither_the_data_nor_any_other_file(folder, tmp_path):
    (data := tmp_path / "data").mkdir()
    (own := tmp_path / "scores.jsonl").write_text('{"document": 1, "loss": 2.0, "text": "the cat"}')
    (other := tmp_path / "notes.txt").write_text("mine")
    (data / "link.jsonl").symlink_to(own)
    before = contents(tmp_path)
    for source, output, cause in [
        (own, own, "within the data"),
        (own, data / "link.jsonl", "within the data"),
        (data, own, "within the data"),
        (data, data / "new.jsonl", "within the data"),
        (own, other, "name a new file"),
        (own, data, "name a new file"),
        (own, other / "new.jsonl", "cannot be written"),
    ]:
        assert_refused(run("evaluate", folder, "--data", source, "--per-document", output), cause)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--temperature", "-1"], "at least 0"),
        (["--top-p", "2"], "between 0 and 1"),
        (["--prompt", "\udcff"], "text"),
        (["--stop", ""], "empty"),
        (["--repetition-penalty", "0"], "between"),
        (["--prompt", "a", "--prompts", "b"], "not allowed"),
        (["--column", "a"], "needs --prompts"),
        (["--prompts", "absent.txt"], "no such file"),
    ],
)
def test_bad_generation_options(folder, options, cause):
    assert_refused(run("generate", folder, *options), cause)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", lambda data: data.replace(b'"format_version": 3', b'"format_version": 9'), "format version 9"),
        ("config.json", lambda data: data[:40], "not a valid JSON"),
        ("config.json", lambda data: data.replace(b'"num_hidden_layers": 1', b'"num_hidden_layers": 2'), "do not fit"),
        ("config.json", None, "no config.json"),
        ("model.safetensors", lambda data: data[:-100], "cannot load the model"),
        ("model.safetensors", None, "model.safetensors"),
    ],
)
def test_a_damaged_model_gets_one_line(folder, corpus, tmp_path, name, damage, cause):
    path = shutil.copytree(folder, tmp_path / "model") / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert_refused(run("evaluate", path.parent, "--data", corpus), cause)
    assert_refused(run("generate", path.parent), cause)
