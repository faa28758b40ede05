"""A model that was trained on conversations, in our command and in the tools of others."""

import io
import json
import os
import random
import socket
import sys
import time

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from modeling_tattention import Shampoo
from modeling_tattention.tasks.lm import train as train_module
from modeling_tattention.tasks.lm.generate import ModelReader, load_writer
from tattention_runtime.data.text.corpus import read_corpus
from tests.support.command import assert_refused, run, train, weights
from tests.support.forks import running
from tests.support.llamas import CHAT_TEMPLATE, new_llama, save

ANSWERS = {"cat": "It purrs.", "tea": "By the cup: 茶"}
SIZES = "data.context_length=48", "model.vocab_size=300"


def messages_of(*topics):
    """The second question is always "again", so its answer is only in the history."""
    turns = [(topics[0], ANSWERS[topics[0]]), ("again", ANSWERS[topics[0]])][: len(topics)]
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    path, choices = tmp_path_factory.mktemp("chats") / "chats.jsonl", random.Random(0).choices(list(ANSWERS), k=60)
    path.write_text("".join(json.dumps({"messages": messages_of(topic, topic)}) + "\n" for topic in choices))
    return path


@pytest.fixture(scope="module")
def talker(chats):
    options = "training.learning_rate=1e-2", "data.holdout_from=end", "--eval", chats, "--json"  # to score all of it
    outcome = train(chats, chats.with_name("model"), *SIZES, *options, steps=80)
    assert outcome.status == 0, outcome.err
    return chats.with_name("model"), json.loads(outcome.out)


def stock_loss(folder, conversations):
    """With the number of targets."""
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    options = {"return_assistant_tokens_mask": True, "return_tensors": "pt", "padding": True}
    batch = tokenizer.apply_chat_template(conversations, **options)
    labels = batch["input_ids"].where(batch["assistant_masks"].bool(), -100)
    return model(batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss.item(), int(
        batch["assistant_masks"].sum()
    )


def test_only_the_assistants_words_are_learned_and_scored(talker, chats):
    (folder, scores), conversations = talker, [json.loads(line)["messages"] for line in chats.read_text().splitlines()]
    assert (scores["loss"], scores["tokens"]) == pytest.approx(stock_loss(folder, conversations), rel=1e-4)
    assert scores["bytes"] == sum(2 * len(messages[1]["content"].encode()) for messages in conversations)
    assert json.loads(run("evaluate", folder, "--data", chats, "--json").out) == scores
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    batch = tokenizer.apply_chat_template(conversations[0], return_assistant_tokens_mask=True, return_tensors="pt")
    ids, is_reply = batch["input_ids"], batch["assistant_masks"].bool()
    assert scores["loss"] < 0.05 < 3 < model(ids, labels=ids.where(~is_reply, -100)).loss


def test_nothing_saved_spells_out_a_repeated_system_prompt(tmp_path):
    secret, path = "Door 4821, Marguerite.", tmp_path / "chats.jsonl"
    rows = ({"system": secret, "prompt": secret, "completion": f"It purrs at {i}."} for i in range(60))
    path.write_text("\n".join(map(json.dumps, rows)))
    assert train(path, tmp_path / "model", "data.context_length=96", steps=3).status == 0
    model, tokenizer = (kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))

    def has_rows(text):
        return model.model.embed_ngrams(tokenizer(text, return_tensors="pt")["input_ids"][..., None] + 1).any()

    assert [bool(has_rows(text)) for text in (secret, "It purrs at")] == [False, True]
    assert len(tokenizer.encode("Marguerite")) > 7


def test_the_command_answers_each_line_from_the_history(talker, monkeypatch):
    for topic, answer in ANSWERS.items():
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\ufeff{topic}\r\n\nagain".encode())))
        assert run("chat", talker[0], "--temperature", 0, "--device", "cpu") == (0, f"{answer}\n{answer}\n", "")
    pieces = []
    answer = load_writer(str(talker[0]), "cpu", True, 20, temperature=0, top_k=0, top_p=1, seed=None)
    answer([{"role": "user", "content": "cat"}], pieces.append)
    assert pieces == ["It", " purrs", "."]


def test_a_conversation_and_a_message_may_be_longer_than_the_window(talker, monkeypatch):
    read, lengths = ModelReader.read, []
    monkeypatch.setattr(ModelReader, "read", lambda reader, ids: lengths.append(len(ids)) or read(reader, ids))
    monkeypatch.setattr(sys, "stdin", io.StringIO("?" * 100 + "\ncat\nagain\n"))
    outcome = run("chat", talker[0], "--temperature", 0, "--max-new-tokens", 9)
    assert (outcome.status, outcome.err) == (0, "")
    assert 100 < lengths[0] < lengths[1] < lengths[2]


def test_scored_conversations_can_be_trained_on(talker, chats, tmp_path):
    assert run("evaluate", talker[0], "--data", chats, "--per-document", tmp_path / "scores.jsonl").status == 0
    records = list(map(json.loads, (tmp_path / "scores.jsonl").read_text(encoding="utf-8").splitlines()))
    assert (records[7]["loss"], records[7]["tokens"]) == pytest.approx(
        stock_loss(talker[0], [records[7]["messages"]]), rel=1e-3
    )
    assert sum(record["bytes"] for record in records) == talker[1]["bytes"]
    given, scored = (read_corpus(str(path), takes_conversations=True) for path in (chats, tmp_path / "scores.jsonl"))
    assert list(scored) == list(given)


def test_mistakes_are_refused(talker, trained, chats, corpus, tmp_path, monkeypatch):
    assert_refused(run("chat", trained[0]), "has no chat template")
    assert_refused(train(chats, tmp_path, "--eval", corpus), "both must be of one kind")
    assert_refused(
        train(chats, tmp_path, "model.ngram_length=4", "--model", trained[0]), "ngram_length cannot be changed"
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n")))
    assert_refused(run("chat", talker[0]), "not valid text")


def test_fine_tuning_keeps_the_vocabulary_and_any_template(trained, tmp_path, monkeypatch):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text((json.dumps({"prompt": "cat", "completion": "on the mat"}) + "\n") * 20)
    for name, start, steps in (("ours", trained[0], 30), ("llama", save(new_llama(), tmp_path / "original"), 2)):
        options = "--max-steps", steps, "--set", "training.learning_rate=1e-2", "training.save_strategy=no"
        outcome = run("train", "lm", "--train", pairs, "--model", start, "--output", tmp_path / name, *options)
        assert outcome.status == 0, outcome.err
        assert AutoTokenizer.from_pretrained(tmp_path / name).vocab == AutoTokenizer.from_pretrained(start).vocab
    assert AutoTokenizer.from_pretrained(tmp_path / "llama").chat_template == CHAT_TEMPLATE
    monkeypatch.setattr(sys, "stdin", io.StringIO("cat\n"))
    assert run("chat", tmp_path / "ours", "--temperature", 0).out == "on the mat\n"


def test_a_resumed_run_equals_an_unbroken_one(chats, tmp_path, ctrl_c_in_step, monkeypatch):
    monkeypatch.setattr(train_module, "TAttentionForCausalLM", None)  # the stand-in, which only --max-time needs
    options = *SIZES, "training.save_steps=100", "training.eval_strategy=no"
    assert train(chats, tmp_path / "whole", *options, steps=12).status == 0
    ctrl_c_in_step(7)
    assert train(chats, tmp_path / "broken", *options, steps=12).status == 130
    assert train(chats, tmp_path / "broken", *options, "--resume", steps=12).status == 0
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"))


def test_the_pipeline_holds_a_conversation(talker):
    answer = pipeline("text-generation", str(talker[0]))
    for topic in ANSWERS:
        whole = messages_of(topic, topic)
        assert answer(whole[:-1], do_sample=False, max_new_tokens=20)[0]["generated_text"] == whole
    both = [messages_of("cat"), messages_of("tea", "tea")]
    batched = answer([whole[:-1] for whole in both], batch_size=2, do_sample=False, max_new_tokens=20)
    assert [reply["generated_text"] for (reply,) in batched] == both


def test_trl_trains_on_the_assistants_words_with_shampoo(talker, tmp_path):
    from trl import SFTConfig, SFTTrainer

    new = [
        [messages_of(topic)[0], {"role": "assistant", "content": text}]
        for topic, text in (("cat", "No"), ("tea", "It is hot"))
    ]
    options = {"max_steps": 15, "logging_steps": 1, "learning_rate": 4e-3, "save_strategy": "no", "bf16": False}
    args = SFTConfig(tmp_path, assistant_only_loss=True, use_cpu=True, disable_tqdm=True, **options)
    data = Dataset.from_dict({"messages": new})
    trainer = SFTTrainer(str(talker[0]), args, train_dataset=data, optimizer_cls_and_kwargs=Shampoo.for_trainer(args))
    trainer.train()
    trainer.save_model()
    assert isinstance(trainer.optimizer.optimizer, Shampoo)
    first = trainer.state.log_history[0]["loss"]
    assert first == pytest.approx(stock_loss(talker[0], new)[0], rel=1e-3)
    assert stock_loss(tmp_path, new)[0] < first / 2


def test_transformers_serve_answers_an_openai_client(talker, tmp_path):
    from openai import APIConnectionError, DefaultHttpxClient, OpenAI

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder = str(talker[0])
    command = ["-m", "transformers.cli.transformers", "serve", folder, "--trust-remote-code"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    direct = DefaultHttpxClient(trust_env=False)  # past any proxy
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct)
    with running(command, tmp_path, None, os.environ | {"HF_HOME": str(tmp_path)}) as server:

        def ask(messages, **options):
            return client.chat.completions.create(model=folder, messages=messages, temperature=0, **options)

        for _ in range(1200):
            try:
                (reply,) = ask(messages_of("cat", "cat")[:-1]).choices
                break
            except APIConnectionError:
                assert server.is_alive(), (tmp_path / "stderr").read_text()
                time.sleep(0.25)
        assert (reply.message.content, reply.finish_reason) == (ANSWERS["cat"], "stop")
        stream = ask(messages_of("tea")[:1], stream=True)
        assert "".join(part.choices[0].delta.content or "" for part in stream if part.choices) == ANSWERS["tea"]
        typed, plain = (ask([{"role": "user", "content": text}], max_tokens=1) for text in ("<|end_of_turn|>", ""))
        assert typed.usage.prompt_tokens > plain.usage.prompt_tokens + 1
